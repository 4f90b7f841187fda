"""Brings a stored prefix into a job's own pages and state, a few objects at a time, between steps."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.entry import Entry, pages_for
from bonsaiq.worker.cache.store.addresses import PAGE, Chain
from bonsaiq.worker.cache.store.layout import StatePart
from bonsaiq.worker.cache.store.link import Link
from bonsaiq.worker.cache.store.store import Found

# A fetch is given up once it is this far behind what computing would have done, plus a share of all the computing.
PATIENCE_S, HEAD_START = 2.0, 0.05
# Guesses at times below this are mostly noise, and a read so short is made in any case.
_NEGLIGIBLE_S = 0.25
# Each damaged or missing object makes it look for an earlier entry.
_MOST_SEARCHES = 4


class _Piece(NamedTuple):
    end: int
    size: int
    # None for the page.
    part: StatePart | None = None


class Fetch:
    """It leaves `entry.computed` at 0, so nothing reads the pages or the state until the caller accepts them."""

    def __init__(self, link: Link, chain: Chain, entry: Entry, state: int, floor: int) -> None:
        """The entry's pages so far are whole and right. Memory alone would give `floor` tokens."""
        self.done = False
        # Once it is done: the pages and the state stand for this many tokens. With 0 they stand for nothing.
        self.position = 0
        self.pages_end = 0
        self._link, self._chain, self._entry, self._state, self._floor = link, chain, entry, state, floor
        self._whole_pages = len(entry.pages)
        self._began = time.monotonic()
        self._searches = self._target = self._arrived = 0
        self._waiting: deque[_Piece] = deque()
        self._reading: deque[tuple[_Piece, Future[bytes | None]]] = deque()
        self._search: Future[Found | None] | None = None
        # The last token is always computed, for its logits.
        self._look(len(entry.tokens) - 1)

    @property
    def awaited(self) -> Future[Any] | None:
        return self._search or (self._reading[0][1] if self._reading else None)

    def advance(self) -> None:
        has_news = False
        while not self.done and (awaited := self.awaited) and awaited.done():
            has_news = True
            if awaited.result() is None:
                self._give_up()
            elif self._search:
                self._plan(awaited.result())
            else:
                self._take(awaited.result())
        if self.done:
            return
        self._ask()
        if not self.awaited and not self._waiting:
            self._finish(self._target)
        elif self.awaited and not has_news and self._is_late():
            self._give_up()
            if not self._link.reading_bytes:  # or it has only waited behind another fetch, which should go on
                waited_s = time.monotonic() - self._began
                self._link.store.health.fail("read", "slow", f"after {waited_s:.1f} s, computing is quicker")

    def cancel(self) -> None:
        self._drop_reads()
        self.done = True

    def _look(self, limit: int) -> None:
        self._drop_reads()
        self._searches += 1
        self._target = limit
        link = self._link
        self._search = link.store.find(self._chain, link.layout.last_part, self._whole_pages, self._floor, limit)

    def _plan(self, found: Found) -> None:
        link, end = self._link, found.position
        self._search, self._target, self.pages_end = None, end, found.pages_end
        first = min(self._whole_pages, end // PAGE_TOKENS)
        read_s = link.store.read_s(link.layout.size(pages_for(end) - first))
        if not end or read_s > max(self._computing_s(end), _NEGLIGIBLE_S):
            self._give_up()
            return
        # The page that the job goes on writing must be its own.
        link.memory.pages.give_back(self._entry.pages[first:])
        del self._entry.pages[first:]
        self._whole_pages = first
        ends = (min(end, (page + 1) * PAGE_TOKENS) for page in range(first, pages_for(end)))
        if link.layout.page_bytes:
            self._waiting += (_Piece(page_end, link.layout.page_bytes) for page_end in ends)
        else:  # Every layer slides. The store's pages are then empty, and only show how far a prompt goes.
            self._entry.pages += [link.memory.take_page() for _ in ends]
            self._whole_pages = end // PAGE_TOKENS
        self._waiting += (_Piece(end, part.size, part) for part in link.layout.state_parts)

    def _ask(self) -> None:
        link = self._link
        while self._waiting and link.may_read(self._waiting[0].size):
            end, size, part = piece = self._waiting.popleft()
            name, last = (part.name, link.layout.last_part) if part else (PAGE, PAGE)
            self._reading.append((piece, link.store.read(self._chain.address(end), name, size, last)))
            link.reading_bytes += size

    def _take(self, data: bytes) -> None:
        link, (piece, _) = self._link, self._reading.popleft()
        link.reading_bytes -= piece.size
        self._arrived += 1
        if not data:
            if self._searches < _MOST_SEARCHES:
                self._look(piece.end - 1)
            else:
                self._give_up()
        elif piece.part:
            link.engine.import_state(self._state, piece.part.layers, piece.end, data)
        else:
            self._entry.pages.append(link.memory.take_page())
            link.engine.import_page(self._entry.pages[-1], link.layout.layers, data)
            self._whole_pages = piece.end // PAGE_TOKENS

    def _computing_s(self, position: int) -> float:
        return (position - self._floor) * self._link.token_s

    def _is_late(self) -> bool:
        share = self._arrived / max(1, self._arrived + len(self._reading) + len(self._waiting))
        return time.monotonic() - self._began > PATIENCE_S + (HEAD_START + share) * self._computing_s(self._target)

    def _give_up(self) -> None:
        """A dense model still has the pages that came."""
        self._finish(0 if self._link.layout.state_parts else self._whole_pages * PAGE_TOKENS)

    def _finish(self, position: int) -> None:
        self.cancel()
        if position > self._floor:
            self.position, health = position, self._link.store.health
            health.add("saved_s", max(0, self._computing_s(position) - (time.monotonic() - self._began)))

    def _drop_reads(self) -> None:
        for piece, future in self._reading:
            future.cancel()
            self._link.reading_bytes -= piece.size
        if self._search:
            self._search.cancel()
        self._search = None
        self._reading.clear()
        self._waiting.clear()
