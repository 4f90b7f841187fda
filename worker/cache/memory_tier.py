"""The cache's tier in memory, the engine's pages and states: running jobs, and what ended jobs left behind.

Eviction is GreedyDual. A thing's worth is the clock at its last use plus what losing it would cost, in tokens. The
least worthy goes, and the clock moves up to its worth, so that even costly things age.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.entry import Entry, Memory, TokenArray, common_prefix, pages_for
from bonsaiq.worker.cache.pages import PagePool
from bonsaiq.worker.cache.states import StatePool

# A look-up compares the prompt with each of its tenant's entries, so their number is bounded.
MAX_ENTRIES = 512


@dataclass
class CacheStats:
    """Running totals."""

    queried_tokens: int = 0
    memory_hit_tokens: int = 0
    fetched_tokens: int = 0
    moved_tokens: int = 0
    evicted_pages: int = 0

    @property
    def hit_tokens(self) -> int:
        return self.memory_hit_tokens + self.fetched_tokens


class Match(NamedTuple):
    entry: Entry
    # How many leading tokens agree, whether or not they are computed yet.
    common: int


class MemoryTier:
    def __init__(self, memory: Memory, *, pages: int, job_states: int, extra_states: int, recurrent: bool) -> None:
        self.memory = memory
        self.recurrent = recurrent
        self.pages = PagePool(pages)
        self.states = StatePool(memory, job_states, extra_states)
        self.stats = CacheStats()
        # Oldest first. A dictionary is an ordered set.
        self.running: dict[Entry, None] = {}
        self.cached: dict[Entry, None] = {}
        self._shared: defaultdict[str, dict[Entry, None]] = defaultdict(dict)
        self._clock = 0.0

    @property
    def pages_of_jobs(self) -> int:
        return len({page for entry in list(self.running) for page in list(entry.pages)})

    def open(self, entry: Entry, *, shared: bool) -> None:
        self.running[entry] = None
        if shared:
            self._shared[entry.tenant][entry] = None

    def matches(self, asker: Entry, tokens: TokenArray) -> list[Match]:
        """The other entries of the asker's tenant that begin as `tokens` do, newest first."""
        others = (entry for entry in reversed(self._shared.get(asker.tenant, {})) if entry is not asker)
        return [Match(entry, common_prefix(entry.tokens, tokens)) for entry in others if entry.tokens[0] == tokens[0]]

    def touch(self, entry: Entry) -> None:
        entry.used_at = self._clock

    def make_room(self, pages: int, *, sparing: Entry | None = None) -> bool:
        while self.pages.free < pages:
            if not self._evict_page(sparing):
                return False
        return True

    def take_page(self) -> int:
        self.make_room(1)
        return self.pages.take()

    def unshare(self, page: int) -> int:
        """A page that the caller alone owns, with the same contents, in exchange for its share of `page`."""
        while self.pages.owners[page] > 1 and not self.pages.free and self._evict_page():
            pass
        if self.pages.owners[page] == 1:
            return page
        copy = self.pages.take()
        self.memory.copy_page(copy, page)
        self.pages.give_back([page])
        return copy

    def close(self, entry: Entry, state: int) -> None:
        """The job has ended, however it did. What it computed stays, if it may be shared."""
        del self.running[entry]
        keeps = entry in self._shared[entry.tenant] and entry.computed > 0
        if keeps and self.recurrent:
            self.states.retire(entry, state)
        else:
            self.states.give_back(state)
        self.cached[entry] = None
        self._truncate(entry, entry.computed if keeps else 0)
        if keeps:
            self.touch(entry)
            self._merge_repeats(entry)
        if len(self.cached) > MAX_ENTRIES:
            self._truncate(self._least_worthy(list(self.cached)), 0)

    def _truncate(self, entry: Entry, length: int) -> None:
        self.pages.give_back(entry.pages[pages_for(length) :])
        del entry.pages[pages_for(length) :]
        self.states.release_after(entry, length)
        entry.tokens, entry.computed = np.asarray(entry.tokens[:length], np.int64), length
        if not length:
            del self.cached[entry]
            self._shared[entry.tenant].pop(entry, None)
            if not self._shared[entry.tenant]:
                del self._shared[entry.tenant]

    def _merge_repeats(self, entry: Entry) -> None:
        """Of two entries where one only repeats the start of the other, the longer stays and takes the checkpoints."""
        for other, common in self.matches(entry, np.asarray(entry.tokens, np.int64)):
            shorter, longer = (other, entry) if other.computed <= entry.computed else (entry, other)
            if other in self.cached and shorter.computed == min(common, shorter.exact, longer.exact):
                self.states.share(longer, shorter.checkpoints.values())
                longer.continues |= shorter.continues
                self.touch(longer)
                self._truncate(shorter, 0)
                if shorter is entry:
                    return

    def _evict_page(self, sparing: Entry | None = None) -> bool:
        """Takes one page off an entry's end, so that what remains is still a prefix. It may have had other owners."""
        candidates = [entry for entry in self.cached if entry is not sparing]
        if not candidates:
            return False
        victim, free_before = self._least_worthy(candidates), self.pages.free
        length = (len(victim.pages) - 1) * PAGE_TOKENS
        # Shared pages are a prefix. If the last is one, the entry adds nothing to what others hold.
        self._truncate(victim, length if self.pages.owners[victim.pages[-1]] == 1 else 0)
        self.stats.evicted_pages += self.pages.free - free_before
        return True

    def _least_worthy(self, entries: list[Entry]) -> Entry:
        victim = min(entries, key=self._worth)
        self._clock = max(self._clock, self._worth(victim))
        return victim

    def _worth(self, entry: Entry) -> float:
        shared = len(entry.pages)
        while shared and self.pages.owners[entry.pages[shared - 1]] == 1:
            shared -= 1
        return entry.used_at + max(0, entry.computed - shared * PAGE_TOKENS) * entry.weight
