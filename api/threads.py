"""The threads on which requests are parsed and prepared, off the event loop."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from bonsaiq.api.access.auth import Caller

_THREADS = 8
_THREADS_PER_TENANT = 2
# For a front end's users together.
_THREADS_PER_ACCOUNT = 4
# A full collection scans all that the requests in preparation have built, and stops every stream for up to 60 ms. So it
# waits until there are none, or for this many collections of the middle generation.
_FULL_COLLECTION_WHILE_BUSY = 500

T = TypeVar("T")


class Threads:
    """One tenant's flood of slow work leaves threads for the others."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="prepare")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._account_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._calls = 0
        self._idle_thresholds = gc.get_threshold()

    async def run(self, caller: Caller, function: Callable[[], T]) -> T:
        turn = self._turns.setdefault(caller.tenant, asyncio.Semaphore(_THREADS_PER_TENANT))
        self._count_calls(+1)
        try:
            async with turn, self._account_turns.setdefault(caller.account, asyncio.Semaphore(_THREADS_PER_ACCOUNT)):
                return await asyncio.get_running_loop().run_in_executor(self._pool, function)
        finally:
            self._count_calls(-1)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _count_calls(self, change: int) -> None:
        self._calls += change
        young, middle, full = self._idle_thresholds
        gc.set_threshold(young, middle, _FULL_COLLECTION_WHILE_BUSY if self._calls else full)
