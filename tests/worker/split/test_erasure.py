"""A partner keeps nothing of the prompt that it has helped to read."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from bonsaiq.native._native import ffi
from tests.worker.split.crowd import LAYER_S, request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/mem")


def peek(address, size):
    """Empty where nothing is mapped."""
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""


def address_of(engine, state, state_bytes):
    """An export shows only the window, and a ring holds more. So this finds a mark through the engine's pointers."""
    mark = np.random.default_rng(0).bytes(engine.part_sizes(range(1)).state_bytes)
    engine.import_state(state, range(1), 0, mark)
    words = np.frombuffer(peek(int(ffi.cast("uintptr_t", engine.pointer)), 2**15), np.uint64).tolist()
    (address,) = {at for word in set(words) if peek(at := word + state * state_bytes, 64) == mark[:64]}
    return address


@pytest.mark.parametrize(
    ("crowd", "ending"), [("hybrid", "done"), ("windows", "done"), ("windows", "drained")], indirect=["crowd"]
)
def test_a_partner_leaves_only_zeros_in_its_pages_and_its_state(crowd, ending):
    _, partner = crowd.add(), crowd.add(layer_s=LAYER_S / 4)
    engine, pages = partner.loaded.engine, range(partner.loaded.plan.pages)
    sizes = partner.loaded.plan.sizes
    address = address_of(engine, partner.kit.state, sizes.state_bytes)
    engine.export_state(partner.kit.state, engine.all_layers, 0)  # clears the mark, and what timing itself has left
    for page in pages:
        engine.import_page(page, engine.all_layers, bytes(sizes.page_bytes))

    def written():
        in_pages = b"".join(engine.export_page(page, engine.all_layers) for page in pages)
        return [bool(data.strip(b"\0")) for data in (in_pages, peek(address, sizes.state_bytes))]

    job_id = crowd.submit(request(1100))
    crowd.read_to(job_id, 400)
    assert partner.is_helping and written() == [True, True]
    if ending == "done":
        crowd.finish(job_id)
    else:
        partner.member.register(draining=True)
    crowd.until(lambda: not partner.is_helping)
    assert written() == [False, False] and not partner.runner.cache.tier.cached
