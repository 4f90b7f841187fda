"""Hands out handles, and decides what each begins with: a cached or stored prefix, moved suffixes, or a wait."""

import time
from collections.abc import Sequence

import numpy as np

from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.images import prefix_keys
from bonsaiq.worker.cache.checkpoints import END_SLACK_TOKENS, checkpoint_positions
from bonsaiq.worker.cache.entry import Entry
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.cache.memory_tier import Match, MemoryTier
from bonsaiq.worker.cache.store.tier import StoreTier
from bonsaiq.worker.cache.suffix import best_reuse

# A job waits for another to compute their common prefix, if that saves at least this many tokens.
WORTH_WAITING_TOKENS = 32
# A folder says within this time that it has nothing, and then the job need not miss a step.
_QUICK_ANSWER_S = 0.003
# A step with fewer rows says little about how fast prompts are read.
_TIMED_ROWS = 32


class PrefixCache:
    def __init__(self, tier: MemoryTier, store: StoreTier | None = None) -> None:
        self.tier = tier
        self.store = store
        # What the step's thread has spent on the store, waits left out.
        self.store_s = 0.0

    def open(self, tenant: str, generation: Generation, tokens: Sequence[int], boundaries: list[int]) -> CacheHandle:
        """`tokens` are the prompt and any reply so far. `boundaries` are where the prompt's messages begin."""
        entry = Entry(tenant, prefix_keys(tokens, generation.tiles), len(generation.prompt))
        shared, reuses_suffix = generation.cache_prompt, generation.suffix_reuse and not generation.tiles
        positions = checkpoint_positions(entry.prompt_length, boundaries) if shared else []
        checkpoints, partings = positions if self.tier.recurrent else (), [*boundaries[:1], *positions[-1:]]
        if self.tier.recurrent and shared:  # the job's own state must not take the place of the one it will begin with
            best = max(self._matches(entry), key=self._usable, default=None)
            self.tier.states.wanted = best.entry.checkpoints.get(self._usable(best)) if best else None
        return CacheHandle(self.tier, entry, checkpoints, partings, shared=shared, reuses_suffix=reuses_suffix)

    def prepare(self, handles: Sequence[CacheHandle]) -> None:
        """Before each step, for the jobs that may be in it: does the checkpoints, splices and look-ups that are due."""
        if self.store:
            self.store.link.is_idle = False
        for handle in handles:
            handle.do_what_is_due()
        self._advance_store(handles)
        for handle in handles:
            if not handle.looked_up:
                self._look_up(handle, handles)

    def wait_for_fetches(self, timeout_s: float) -> bool:
        """For a step with nothing to compute. False if no job waits for the store."""
        if not (self.store and self.store.is_fetching):
            return False
        until, in_time = time.monotonic() + timeout_s, True
        while self.store.is_fetching and in_time:
            in_time = self.store.wait(until)
            self._advance_store()
        return True

    def write_out(self, timeout_s: float, stopping: Sequence[CacheHandle] = ()) -> bool:
        """Lets the store catch up, also with where the `stopping` jobs stand. False if the time did not suffice."""
        if not self.store:
            return True
        until, self.store.link.is_idle = time.monotonic() + timeout_s, True
        self._advance_store(stopping, stopping=True)
        while self.store.is_writing:
            if not self.store.wait(until):
                return False
            self._advance_store(stopping)
        return True

    def note_step(self, rows: int, engine_s: float) -> None:
        """A fetch, a write and an entry's place in the store are weighed against what computing takes."""
        if self.store:
            link = self.store.link
            link.earn(engine_s)
            if rows >= _TIMED_ROWS:
                link.token_s += (engine_s / rows - link.token_s) / 4

    def _advance_store(self, between_steps: Sequence[CacheHandle] = (), *, stopping: bool = False) -> None:
        if self.store:
            began = time.perf_counter()
            self.store.advance([handle.recording for handle in between_steps if handle.recording], stopping=stopping)
            self.store_s += time.perf_counter() - began

    def _matches(self, entry: Entry) -> list[Match]:
        # The last token is always computed, since the cache holds no logits.
        return self.tier.matches(entry, np.asarray(entry.tokens[:-1], np.int64)) if len(entry.tokens) > 1 else []

    def _look_up(self, handle: CacheHandle, in_step: Sequence[CacheHandle]) -> None:
        tier, entry = self.tier, handle.entry
        if handle.fetch and not handle.fetch.done:
            return
        matches = self._matches(entry)
        best = max(matches, key=self._usable, default=None)
        hit = self._usable(best) if best else 0
        if not handle.fetch:
            if self._follows_a_leader(handle, matches, hit, in_step):
                return
            if self._asks_the_store(handle, matches, hit):
                self._look_up(handle, in_step)
                return
        handle.looked_up = True
        tier.stats.queried_tokens += entry.prompt_length
        parting = max((min(common, other.exact) for other, common in matches), default=0)
        continued = [other for other, common in matches if common >= other.prompt_length - END_SLACK_TOKENS > 0]
        entry.continues = bool(continued)
        if fetch := handle.fetch:
            handle.keep_fetched(fetch.position if fetch.position > hit else 0)
            parting = max(parting, fetch.position, fetch.pages_end)
        if best and hit > entry.computed:
            handle.adopt(best.entry, hit)
        from_memory = min(hit, handle.cached)
        tier.stats.memory_hit_tokens += from_memory
        tier.stats.fetched_tokens += handle.cached - from_memory
        for other in continued:
            if other in tier.cached and not handle.reuses_suffix:  # a donor needs its checkpoints
                tier.states.hand_over(other, entry)
        # Where one prompt has left a cached one, the next is likely to.
        if parting - entry.computed > END_SLACK_TOKENS:
            handle.checkpoint_near(parting)
        if self.store:
            handle.recording = self.store.record(entry, handle.state, handle.partings)
        prompt = np.asarray(entry.tokens[:-1][: entry.prompt_length], np.int64)
        if handle.reuses_suffix and (reuse := best_reuse(matches, prompt, parting, recurrent=tier.recurrent)):
            handle.move_from(*reuse)
        handle.do_what_is_due()

    def _asks_the_store(self, handle: CacheHandle, matches: Sequence[Match], hit: int) -> bool:
        if not (self.store and self.store.may_have_more(handle.entry, hit)):
            return False
        if matches:
            source, common = max(matches, key=lambda match: min(match.common, match.entry.exact))
            handle.borrow_pages(source, min(common, source.exact))
        handle.fetch = self.store.fetch(handle.entry, handle.state, hit)
        self.wait_for_fetches(_QUICK_ANSWER_S)
        return True

    def _usable(self, match: Match) -> int:
        length = min(match.common, match.entry.exact)
        return match.entry.checkpoint_before(length) if self.tier.recurrent else length

    def _follows_a_leader(
        self, handle: CacheHandle, matches: Sequence[Match], hit: int, in_step: Sequence[CacheHandle]
    ) -> bool:
        """A leader has done its own look-up or waits only for the store, so two jobs never wait for each other."""
        leaders = {other.entry: other for other in in_step if other.looked_up or other.fetch}
        for entry, common in sorted(matches, key=lambda match: -match.common):
            is_ahead = common - hit >= WORTH_WAITING_TOKENS and entry.computed < common <= entry.prompt_length
            if is_ahead and (leader := leaders.get(entry)) and (leader.is_exact or handle.reuses_suffix):
                leader.checkpoint_near(common)
                return True
        return False
