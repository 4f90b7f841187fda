"""Copies what one job computes into the store: each page once it is whole, and entries to go on from.

It pins nothing. While the store lags, or a state would take too much of the steps' time, what is still to be written
waits in the memory tier, and may be evicted there.
"""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.entry import Entry, pages_for
from bonsaiq.worker.cache.states import CHANCE_OF_AN_EDIT
from bonsaiq.worker.cache.store.addresses import PAGE, Chain
from bonsaiq.worker.cache.store.link import Link
from bonsaiq.worker.cache.store.store import Found, use_part

# A successor loses at most this many tokens, and the step during which the last entry was being written.
PROGRESS_TOKENS = 768
# A state is large, so one that lies closer than this behind another is not written.
LEAST_GAIN_TOKENS = 8


class _Stop(NamedTuple):
    position: int
    # That a later prompt goes on from here, beside the chance of a prompt's or a reply's end.
    chance: float = 1.0


class _Write(NamedTuple):
    future: Future[bool | None]
    size: int
    # The end of a whole page, which is tried again, since all that follows is useless without it.
    page_end: int | None


class Recording:
    def __init__(self, link: Link, chain: Chain, entry: Entry, state: int, wanted: set[int]) -> None:
        """The job begins at `entry.computed`. Later prompts are likely to part from it at the `wanted` positions.

        The caller may add to those, and this takes out the ones that the job has passed.
        """
        self.ended = False
        self._link, self._chain, self._entry, self._state = link, chain, entry, state
        self._tokens = entry.tokens
        self._start = self._last_stop = entry.computed
        self._wanted = wanted
        self._next_page = self._start // PAGE_TOKENS
        self._pages: deque[int] = deque()
        self._stops: deque[_Stop] = deque()
        self._put_off: deque[_Stop] = deque()
        self._stored: set[int] = set()
        self._writes: list[_Write] = []
        # No sequence may push all others out, or its own start.
        layout = link.layout
        self._longest = (link.store.quota.size // 2 - layout.state_bytes) // max(1, layout.page_bytes) * PAGE_TOKENS
        # What it began with may have come from memory, and have left the store or never reached it.
        self._survey: Future[Found | None] | None = None
        if PAGE_TOKENS <= self._start <= self._longest:
            self._survey = link.store.find(chain, layout.last_part, 0, self._start - 1, self._start)

    @property
    def pauses(self) -> list[int]:
        """Where a step should end, since a state can be had only there."""
        due = self._last_stop + PROGRESS_TOKENS
        return [due] if self._link.layout.state_parts and self._entry.computed < due <= self._longest else []

    @property
    def awaited(self) -> list[Future[Found | None] | Future[bool | None]]:
        return [future for future in (self._survey, *(write.future for write in self._writes)) if future]

    @property
    def is_idle(self) -> bool:
        return not (self._pages or self._stops or self._put_off or self._writes or self._survey)

    def note(self, *, stopping: bool = False) -> None:
        """Queues what the job has computed since the last call. `stopping` says that it may go no further here."""
        reached = min(self._entry.exact, self._longest)
        while (self._next_page + 1) * PAGE_TOKENS <= reached:
            self._next_page += 1
            self._pages.append(self._next_page * PAGE_TOKENS)
        if stopping:
            self._wanted.add(reached)
        passed = sorted(position for position in self._wanted if position <= reached)
        self._wanted.difference_update(passed)
        self._stops += (_Stop(position) for position in passed if position >= max(PAGE_TOKENS, self._start + 1))
        if reached - self._last_stop >= PROGRESS_TOKENS and not self._stops and self._may_stop():
            self._stops.append(_Stop(reached, CHANCE_OF_AN_EDIT))

    def advance(self, *, between_steps: bool = False) -> None:
        """With `between_steps` the job's own state stands at `entry.computed`, and has no drafts to settle."""
        if self.is_idle:
            return
        link = self._link
        if link.store.health.rests("write"):
            if self.ended:
                self.abandon()
            return
        while self._stops and self._may_stop():
            self._write_stop(self._stops.popleft(), between_steps)
        while self._pages and link.may_write(link.layout.page_bytes):
            end = self._pages.popleft()
            if holder := next(iter(self._holders(end)), None):
                self._write(end, [self._page(holder, end)], page_end=end)

    def catch_up(self) -> None:
        """Writes the states that were put off, as far as the steps have paid for them."""
        while self._put_off and self._link.affords_a_state and self._may_stop():
            self._write_stop(self._put_off.popleft(), between_steps=False)

    def abandon(self) -> None:
        self._pages.clear()
        self._stops.clear()
        self._put_off.clear()

    def _may_stop(self) -> bool:
        return not self._link.store.health.rests("write") and self._link.may_write(self._link.layout.size(1))

    def collect(self) -> None:
        """Takes the results of what has finished, which frees its memory for all recordings."""
        for write in [write for write in self._writes if write.future.done()]:
            self._writes.remove(write)
            self._link.writing_bytes -= write.size
            if not write.future.result() and write.page_end and not self.ended:
                self._pages.appendleft(write.page_end)
        if self._survey and self._survey.done():
            found, self._survey = self._survey.result(), None
            if found:
                self._pages.extendleft(range(self._start // PAGE_TOKENS * PAGE_TOKENS, found.pages_end, -PAGE_TOKENS))
                self._stored.add(found.position)
                self._stops.append(_Stop(self._start))

    def _write_stop(self, stop: _Stop, between_steps: bool) -> None:
        link, position = self._link, stop.position
        use = (use_part(stop.chance * position * link.token_s / link.layout.size(pages_for(position))), b"")
        reach = LEAST_GAIN_TOKENS if link.layout.state_parts else 1
        if near := [stored for stored in self._stored if 0 <= position - stored < reach]:
            self._write(max(near), [use])
            return
        holders = self._holders(position)
        states = [holder.checkpoints[position].state for holder in holders if position in holder.checkpoints]
        if states and not link.affords_a_state and position - self._last_stop < PROGRESS_TOKENS:
            self._put_off.append(stop)
            return
        if between_steps and self._entry.computed == position:
            states.append(self._state)
        if not holders or (link.layout.state_parts and not states):
            return
        parts = [self._page(holders[0], position)] if position % PAGE_TOKENS else []
        parts += [
            (name, link.engine.export_state(states[0], layers, position)) for name, layers, _ in link.layout.state_parts
        ]
        self._write(position, [*parts, use])
        link.pay_for_a_state()
        self._stored.add(position)
        self._last_stop = max(self._last_stop, position)

    def _holders(self, position: int) -> list[Entry]:
        """Its own entry, or those that the memory tier has merged it into."""
        if self._entry.exact >= position:
            return [self._entry]
        matches = self._link.memory.matches(self._entry, np.asarray(self._tokens[:position], np.int64))
        return [entry for entry, common in matches if min(common, entry.exact) >= position]

    def _page(self, holder: Entry, end: int) -> tuple[str, bytes]:
        page, last = divmod(end - 1, PAGE_TOKENS)
        return PAGE, self._link.engine.export_page(holder.pages[page], self._link.layout.layers, last + 1)

    def _write(self, position: int, parts: list[tuple[str, bytes]], page_end: int | None = None) -> None:
        size = sum(len(data) for _, data in parts)
        self._link.writing_bytes += size
        self._writes.append(_Write(self._link.store.write(self._chain.address(position), deque(parts)), size, page_end))
