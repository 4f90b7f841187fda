"""Hands out handles, and decides what each begins with: a cached prefix, moved suffixes, or a wait for another job."""

from collections.abc import Sequence

import numpy as np

from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.checkpoints import END_SLACK_TOKENS, checkpoint_positions
from bonsaiq.worker.cache.entry import Entry
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.cache.memory_tier import Match, MemoryTier
from bonsaiq.worker.cache.suffix import best_reuse

# A job waits for another to compute their common prefix, if that saves at least this many tokens.
WORTH_WAITING_TOKENS = 32


class PrefixCache:
    def __init__(self, tier: MemoryTier) -> None:
        self.tier = tier

    def open(self, tenant: str, generation: Generation, tokens: Sequence[int], boundaries: list[int]) -> CacheHandle:
        """`tokens` are the prompt and any reply so far. `boundaries` are where the prompt's messages begin."""
        entry, shared = Entry(tenant, list(tokens), len(generation.prompt)), generation.cache_prompt
        checkpoints = checkpoint_positions(entry.prompt_length, boundaries) if self.tier.recurrent and shared else ()
        return CacheHandle(self.tier, entry, checkpoints, shared=shared, reuses_suffix=generation.suffix_reuse)

    def prepare(self, handles: Sequence[CacheHandle]) -> None:
        """Before each step, for the jobs that may be in it: does the checkpoints, splices and look-ups that are due."""
        for handle in handles:
            handle.do_what_is_due()
        for handle in handles:
            if not handle.looked_up:
                self._look_up(handle, handles)

    def _look_up(self, handle: CacheHandle, in_step: Sequence[CacheHandle]) -> None:
        tier, entry = self.tier, handle.entry
        # The last token is always computed, since the cache holds no logits.
        wanted = np.asarray(entry.tokens[:-1], np.int32)
        matches = tier.matches(entry, wanted) if len(wanted) else []
        best = max(matches, key=self._usable, default=None)
        hit = self._usable(best) if best else 0
        if self._follows_a_leader(handle, matches, hit, in_step):
            return
        handle.looked_up = True
        tier.stats.queried_tokens += entry.prompt_length
        parting = max((min(common, other.exact) for other, common in matches), default=0)
        continued = [other for other, common in matches if common >= other.prompt_length - END_SLACK_TOKENS > 0]
        entry.continues = bool(continued)
        if best and hit:
            handle.adopt(best.entry, hit)
        for other in continued:
            if other in tier.cached and not handle.reuses_suffix:  # a donor needs its checkpoints
                tier.states.hand_over(other, entry)
        # Where one prompt has left a cached one, the next is likely to.
        if parting - hit > END_SLACK_TOKENS:
            handle.checkpoint_near(parting)
        prompt = wanted[: entry.prompt_length]
        if handle.reuses_suffix and (reuse := best_reuse(matches, prompt, parting, recurrent=tier.recurrent)):
            handle.move_from(*reuse)
        handle.do_what_is_due()

    def _usable(self, match: Match) -> int:
        length = min(match.common, match.entry.exact)
        return match.entry.checkpoint_before(length) if self.tier.recurrent else length

    def _follows_a_leader(
        self, handle: CacheHandle, matches: Sequence[Match], hit: int, in_step: Sequence[CacheHandle]
    ) -> bool:
        """A leader has done its own look-up, so two jobs never wait for each other."""
        leaders = {other.entry: other for other in in_step if other.looked_up}
        for entry, common in sorted(matches, key=lambda match: -match.common):
            is_ahead = common - hit >= WORTH_WAITING_TOKENS and entry.computed < common <= entry.prompt_length
            if is_ahead and (leader := leaders.get(entry)) and (leader.is_exact or handle.reuses_suffix):
                leader.checkpoint_near(common)
                return True
        return False
