import asyncio
import gc
from types import SimpleNamespace

import pytest

from bonsaiq.api.threads import Threads

CALLER = SimpleNamespace(tenant="a", account="a")


def test_full_collections_wait_for_the_last_request_in_preparation():
    idle, threads = gc.get_threshold(), Threads()

    async def calls():
        both = await asyncio.gather(*(threads.run(CALLER, gc.get_threshold) for _ in range(2)))
        with pytest.raises(ZeroDivisionError):
            await threads.run(CALLER, lambda: 1 / 0)
        return both

    assert [full > 10 * idle[2] for *_, full in asyncio.run(calls())] == [True, True]
    assert gc.get_threshold() == idle
    threads.close()
