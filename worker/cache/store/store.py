"""A store's entries, found, read and written on threads of its own. Nothing here touches the engine."""

import contextlib
import math
import random
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cryptography.exceptions import InvalidTag

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.store.addresses import PAGE, SEAL_BYTES, Address, Chain
from bonsaiq.worker.cache.store.eviction import Quota
from bonsaiq.worker.cache.store.health import STORE_ERRORS, Health, Use, cause_of, fault_of
from bonsaiq.worker.cache.store.objects import Objects

T = TypeVar("T")

READERS, _WRITERS, _PROBES = 4, 2, 8
# Uses of one entry overwrite each other at random, so they take bounded room and still tell few from many.
_USE_SLOTS = 16
_SWEEP_EVERY_S, _LOOK_EVERY_S = 600.0, 5.0
# A store that seemed too slow to read from is tried again after this.
_SPEED_HOLDS_S = 300.0
_TRIAL = f"{'0' * 32}/0/{'0' * 32}.use-0-0"


class Found(NamedTuple):
    # Where a job can go on from, or 0.
    position: int
    # How far whole pages reach, which on a hybrid may be past the last state.
    pages_end: int


def use_part(seconds_per_byte: float) -> str:
    return f"use-{random.randrange(_USE_SLOTS)}-{round(math.log2(max(1, seconds_per_byte * 1e6 * 2**30)))}"


class Store:
    """Its futures give None where the store failed or rests, which `health` then knows."""

    def __init__(self, objects: Objects, secret: str, health: Health, *, size: int, ttl_s: float) -> None:
        self.kind, self.secret, self.health = objects.kind, secret, health
        self.quota = Quota(objects, health, size, ttl_s)
        self._objects = objects
        self._readers = ThreadPoolExecutor(READERS, "store-read")
        self._writers = ThreadPoolExecutor(_WRITERS, "store-write")
        # Apart from the readers, or a miss would wait behind another job's whole fetch.
        self._finders = ThreadPoolExecutor(READERS, "store-find")
        self._probes = ThreadPoolExecutor(_PROBES, "store-probe")
        # The seconds and bytes of recent reads, and when the last one was.
        self._speed = (0.0, 0.0, -math.inf)
        # For each entry that is being read: set once it is written again, which a slow read must then not undo.
        self._renewed: WeakValueDictionary[str, threading.Event] = WeakValueDictionary()
        self._renewing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_up, name="store-sweep", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for pool in (self._readers, self._writers, self._finders, self._probes):
            pool.shutdown(wait=False, cancel_futures=True)

    def keep_within(self, spare_memory_bytes: int) -> None:
        """A folder on tmpfs could otherwise grow until the worker is killed. Redis and the API need memory too."""
        if self._objects.is_in_memory:
            self.quota.size = min(self.quota.size, spare_memory_bytes // 2)

    def read_s(self, size: int) -> float:
        """How long reading this much would take, by recent reads."""
        seconds, read, at = self._speed
        return size * seconds / read / READERS if time.monotonic() - at < _SPEED_HOLDS_S else 0

    def find(self, chain: Chain, last_part: str, held: int, floor: int, limit: int) -> Future[Found | None]:
        """The last entry past `floor` and up to `limit`, for a job that has its first `held` pages.

        `last_part` is the part of an entry that is written last.
        """
        return self._finders.submit(self._guarded, "read", lambda: self._find(chain, last_part, held, floor, limit))

    def read(self, address: Address, part: str, size: int, last_part: str) -> Future[bytes | None]:
        """Empty if it is damaged or missing. Then its `last_part` is deleted, so that nobody finds it again."""
        return self._readers.submit(self._guarded, "read", lambda: self._read(address, part, size, last_part))

    def write(self, address: Address, parts: deque[tuple[str, bytes]]) -> Future[bool | None]:
        """In order. It empties `parts`, to free each as soon as it can."""
        return self._writers.submit(self._guarded, "write", lambda: self._write(address, parts))

    def _guarded(self, use: Use, work: Callable[[], T]) -> T | None:
        if self.health.rests(use) or self._closed.is_set():
            return None
        try:
            result = work()
        except BaseException as error:  # even a panic in the client must cost no more than time
            if not self._closed.is_set():
                self.health.fail(use, fault_of(error), cause_of(error))
            return None
        self.health.succeed(use)
        return result

    def _find(self, chain: Chain, last_part: str, held: int, floor: int, limit: int) -> Found:
        def has(position: int, part: str = last_part) -> bool:
            return self._objects.has(chain.address(position).path(part))

        def ends_in(page: int) -> list[int]:
            names = self._objects.subfolders(chain.folder(page))
            ends = (page * PAGE_TOKENS + offset for offset in range(PAGE_TOKENS, 0, -1) if str(offset) in names)
            return [end for end in ends if floor < end <= limit]

        # Pages come and go from a sequence's end. Most often none is there, or all are.
        ends = range((held + 1) * PAGE_TOKENS, limit + 1, PAGE_TOKENS)
        if ends and has(ends[0], PAGE):
            held += len(ends) if has(ends[-1], PAGE) else bisect_left(ends, True, 1, key=lambda end: not has(end, PAGE))
        last = min(held, (limit - 1) // PAGE_TOKENS)
        pages_end = min(held, limit // PAGE_TOKENS) * PAGE_TOKENS
        # A dense model goes on from any page. A hybrid looks further back for a state.
        sure = pages_end if last_part == PAGE and pages_end > floor else 0
        pages = range(last, max(floor, sure, PAGE_TOKENS - 1) // PAGE_TOKENS - 1, -1)
        for batch in _in_batches(pages):
            for places in _in_batches([end for ends in self._probes.map(ends_in, batch) for end in ends]):
                for position, is_there in zip(places, self._probes.map(has, places), strict=True):
                    if is_there:
                        return Found(position, pages_end)
        return Found(sure, pages_end)

    def _read(self, address: Address, part: str, size: int, last_part: str) -> bytes:
        began, path, last = time.monotonic(), address.path(part), address.path(last_part)
        renewed = self._renewed.setdefault(last, threading.Event())
        try:
            with contextlib.suppress(InvalidTag):
                if sealed := self._objects.get(path, size + SEAL_BYTES):
                    data = address.unseal(part, sealed)
                    seconds, read, _ = self._speed
                    self._speed = (0.9 * seconds + time.monotonic() - began, 0.9 * read + size, began)
                    self.health.add("read_bytes", size)
                    return data
            self.health.lose("damaged", path)
        except FileNotFoundError:
            self.health.lose("missing", path)
        with self._renewing, contextlib.suppress(*STORE_ERRORS):  # a store that takes no changes is still read
            if not renewed.is_set():
                self._objects.delete([last])
        return b""

    def _write(self, address: Address, parts: deque[tuple[str, bytes]]) -> bool:
        began = time.perf_counter()
        while parts:
            part, data = parts.popleft()
            self.quota.claim(len(data))
            if renewed := self._renewed.pop(address.path(part), None):
                with self._renewing:
                    renewed.set()
            self._objects.put(address.path(part), address.seal(part, data) if data else b"")
            self.health.add("written_bytes", len(data))
        self.health.add("write_s", time.perf_counter() - began)
        return True

    def _keep_up(self) -> None:
        """Ages entries out, and notices that a fault is over, even while no job comes."""
        every_s = min(_SWEEP_EVERY_S, self.quota.ttl_s / 4)
        while True:
            if time.monotonic() - self.quota.swept_at >= every_s or "sweep" in self.health.failing:
                self._guarded("sweep", self.quota.sweep)
            if "read" in self.health.failing:
                self._guarded("read", lambda: self._objects.has(_TRIAL))
            if "write" in self.health.failing:
                self._guarded("write", self._try_writing)
            if self._closed.wait(min(every_s, _LOOK_EVERY_S)):
                return

    def _try_writing(self) -> None:
        self.quota.claim(0)
        self._objects.put(_TRIAL, b"trial")
        self._objects.delete([_TRIAL])


def _in_batches(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[start : start + _PROBES] for start in range(0, len(items), _PROBES)]
