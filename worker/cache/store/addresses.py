"""An entry's name and key, which only its prompt and the secret give.

    PARENT/OFFSET/NAME.kv            a KV page, whole or cut where the entry ends
    PARENT/OFFSET/NAME.state-I-N     part I of N of the recurrent state there
    PARENT/OFFSET/NAME.use-SLOT-V    empty: a job wrote or used the entry, which saves 2**V microseconds a GiB

NAME stands for the tokens up to the entry's end, PARENT for those up to its page's start, and OFFSET counts the
tokens between. So a folder has at most a page's worth of subfolders, and a listing shows what rests on what.
"""

import os
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.protocol.images import FIRST_IMAGE_KEY

# The folder that holds all entries of this format.
FORMAT = "prompts-v1"
PAGE = "kv"
PATH = re.compile(
    r"(?P<parent>[0-9a-f]{32})/\d\d?/(?P<name>[0-9a-f]{32})\."
    r"(?:(?P<page>kv)|state-\d+-(?P<parts>\d{1,4})|use-\d+-(?P<value>\d\d?))"
)
_NONCE_BYTES, _TAG_BYTES = 12, 16
SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES


class Address(NamedTuple):
    stem: str
    key: bytes

    def path(self, part: str) -> str:
        return f"{self.stem}.{part}"

    def seal(self, part: str, data: bytes) -> bytearray:
        sealed = bytearray(len(data) + SEAL_BYTES)
        sealed[:_NONCE_BYTES] = nonce = os.urandom(_NONCE_BYTES)
        AESGCM(self.key).encrypt_into(nonce, data, part.encode(), memoryview(sealed)[_NONCE_BYTES:])
        return sealed

    def unseal(self, part: str, sealed: memoryview) -> bytes:
        """Raises InvalidTag for anything but what was sealed for this very address and part."""
        return AESGCM(self.key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], part.encode())


def root_hash(secret: str, identity: str) -> bytes:
    """`identity` names all but tenant and tokens that the bytes of an entry depend on."""
    key = blake3(os.fsencode(secret), derive_key_context=f"bonsaiq {FORMAT} secret").digest()
    return blake3(identity.encode(), key=key).digest()


class Chain:
    """The prefix hashes of one sequence, whose `tokens` may grow. Any thread may ask."""

    def __init__(self, root: bytes, tenant: str, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        # By the number of whole pages. Two threads that fill in the same link write the same value.
        self._links = {0: blake3(tenant.encode(), key=root).digest()}

    def folder(self, page: int) -> str:
        """Of the entries that end in this page."""
        return _name(self._link(page))

    def address(self, position: int) -> Address:
        page = (position - 1) // PAGE_TOKENS
        digest = self._hash(self._link(page), page * PAGE_TOKENS, position)
        key = blake3(digest, derive_key_context=f"bonsaiq {FORMAT} key").digest()
        return Address(f"{self.folder(page)}/{position - page * PAGE_TOKENS}/{_name(digest)}", key)

    def _link(self, pages: int) -> bytes:
        for page in range(len(self._links), pages + 1):
            self._links[page] = self._hash(self._links[page - 1], (page - 1) * PAGE_TOKENS, page * PAGE_TOKENS)
        return self._links[pages]

    def _hash(self, link: bytes, start: int, end: int) -> bytes:
        # An image's key takes two words, of which the second is larger than any token.
        tokens = self._tokens[start:end]
        word = "Q" if max(tokens) >= FIRST_IMAGE_KEY else "I"
        return blake3(struct.pack(f"<{len(tokens)}{word}", *tokens), key=link).digest()


def _name(digest: bytes) -> str:
    return blake3(digest, derive_key_context=f"bonsaiq {FORMAT} name").hexdigest(16)
