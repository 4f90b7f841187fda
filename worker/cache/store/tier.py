"""The store as the prefix cache sees it: the fetches and recordings under way, which move on between steps."""

import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.checkpoints import END_SLACK_TOKENS
from bonsaiq.worker.cache.entry import Entry
from bonsaiq.worker.cache.store.addresses import Chain, root_hash
from bonsaiq.worker.cache.store.fetch import Fetch
from bonsaiq.worker.cache.store.link import Link
from bonsaiq.worker.cache.store.recording import Recording

# Past this many ended jobs that the store has not caught up with, the oldest are not written.
MOST_BACKLOG = 64


class StoreTier:
    def __init__(self, link: Link, identity: str) -> None:
        """`identity` names the weights and the arithmetic."""
        self.link = link
        layout = link.layout
        # An engine without the MTP head has other pages than one with it.
        self._root = root_hash(link.store.secret, f"{identity} {layout.page_bytes} {layout.state_bytes}")
        self._fetches: list[Fetch] = []
        self._recordings: list[Recording] = []

    @property
    def is_fetching(self) -> bool:
        return any(not fetch.done for fetch in self._fetches)

    @property
    def is_writing(self) -> bool:
        return any(recording.awaited for recording in self._recordings)

    def may_have_more(self, entry: Entry, hit: int) -> bool:
        worth_asking = len(entry.tokens) > max(PAGE_TOKENS, hit + END_SLACK_TOKENS + 1)
        return worth_asking and not self.link.store.health.rests("read")

    def fetch(self, entry: Entry, state: int, floor: int) -> Fetch:
        self._fetches.append(Fetch(self.link, self._chain(entry), entry, state, floor))
        return self._fetches[-1]

    def record(self, entry: Entry, state: int, wanted: set[int]) -> Recording:
        for recording in [recording for recording in self._recordings if recording.ended][:-MOST_BACKLOG]:
            recording.abandon()
        self._recordings.append(Recording(self.link, self._chain(entry), entry, state, wanted))
        return self._recordings[-1]

    def advance(self, between_steps: Collection[Recording] = (), *, stopping: bool = False) -> None:
        for recording in self._recordings:
            recording.collect()
        for recording in between_steps:
            recording.note(stopping=stopping)
        for fetch in self._fetches:
            fetch.advance()
        for recording in self._recordings:
            recording.advance(between_steps=recording in between_steps)
        for recording in self._recordings:  # last, since these states can wait and a running job's own cannot
            recording.catch_up()
        self._fetches = [fetch for fetch in self._fetches if not fetch.done]
        self._recordings = [each for each in self._recordings if not (each.ended and each.is_idle)]

    def wait(self, until: float) -> bool:
        """For anything that `advance` could act on. False once the monotonic clock has reached `until`."""
        futures: list[Future[Any]] = [fetch.awaited for fetch in self._fetches if fetch.awaited]
        futures += [future for recording in self._recordings for future in recording.awaited]
        wait(futures, max(0, until - time.monotonic()), FIRST_COMPLETED)
        return time.monotonic() < until

    def _chain(self, entry: Entry) -> Chain:
        assert isinstance(entry.tokens, list)
        return Chain(self._root, entry.tenant, entry.tokens)
