"""Hashes of a prompt's prefixes, by which a job finds the worker that has read most of it."""

import hashlib
import struct
from collections.abc import Sequence

# lua/policy/placement.lua and lua/lib/affinity.lua have the same numbers.
BLOCK_TOKENS = 16
HASH_BYTES = 8
# How many hashes one script notes for a worker.
SLICE_BLOCKS = 256


def prefix_hashes(tenant: str, prompt: Sequence[int]) -> bytes:
    """One hash for each whole block, covering the tenant and all tokens up to the block's end."""
    tokens = struct.pack(f"<{len(prompt)}Q", *prompt)
    running = hashlib.blake2b(f"{tenant}\0".encode(), digest_size=HASH_BYTES)
    block_bytes = 8 * BLOCK_TOKENS
    hashes = []
    for end in range(block_bytes, len(tokens) + 1, block_bytes):
        running.update(tokens[end - block_bytes : end])
        hashes.append(running.digest())
    return b"".join(hashes)
