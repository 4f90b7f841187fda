"""A job's tokens, where the engine keeps what it has computed from them, and how much of that it need not compute."""

from collections.abc import Iterable, Sequence

import numpy as np

from bonsaiq.native.engine import PAGE_TOKENS, Cells, Span
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.entry import Checkpoint, Entry, TokenArray, pages_for
from bonsaiq.worker.cache.stops import END_SLACK_TOKENS, checkpoint_positions
from bonsaiq.worker.cache.store import CacheStore, Match
from bonsaiq.worker.cache.suffix import Move, best_reuse

# A job waits for another to compute their common prefix, if that saves at least this many tokens.
WORTH_WAITING_TOKENS = 32


class TokenSequence(Entry):
    tokens: list[int]

    def __init__(
        self, store: CacheStore, tenant: str, generation: Generation, tokens: Iterable[int], boundaries: Sequence[int]
    ) -> None:
        """`tokens` are the prompt and any reply so far. `boundaries` are where the prompt's messages begin."""
        super().__init__(tenant, list(tokens), len(generation.prompt))
        # Tokens of the prompt that it did not compute, and how many of those were moved.
        self.cached = self.moved = 0
        self._store = store
        self._state = store.states.take()
        self._looked_up = not generation.cache_prompt
        self._reuses_suffix = generation.suffix_reuse
        wants_checkpoints = store.recurrent and generation.cache_prompt
        self._stops = set(checkpoint_positions(self.prompt_length, boundaries) if wants_checkpoints else ())
        self._moves: list[Move] = []
        # For each move, the donor's checkpoint at its end.
        self._states_after: dict[Move, Checkpoint] = {}
        store.open(self, shared=generation.cache_prompt)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @staticmethod
    def readable_tokens(in_slots: Sequence["TokenSequence"]) -> list[int]:
        """How many tokens each may feed to the next step: up to its next stop, or none while it waits for another.

        Call it before each step. It does the look-ups, checkpoints and splices that are due.
        """
        for sequence in in_slots:
            if sequence._looked_up:
                sequence._pass_stops()
        for sequence in in_slots:
            if not sequence._looked_up:
                sequence._look_up(in_slots)
        return [sequence._readable() for sequence in in_slots]

    def next_span(self, rows: int, *, wants_logits: bool, drafts: Sequence[int] = ()) -> Span:
        """The next `rows` tokens, with pages to hold them. Only the last token of all gives logits.

        `drafts` follow that one and give logits too. They enter `tokens` and `computed` only once they are accepted.
        """
        end = self.computed + rows
        self._cover(end + len(drafts))
        logit_rows = int(wants_logits and end == len(self.tokens)) + len(drafts)
        tokens = [*self.tokens[self.computed : end], *drafts]
        return Span(tokens, self.computed, self.pages, self._state, logit_rows, len(drafts))

    def head_span(self, drafts: Sequence[int]) -> Span:
        """What the MTP head reads to guess the token after `drafts`. One token must be pending."""
        position = self.computed + len(drafts)
        self._cover(position + 1)
        return Span([drafts[-1] if drafts else self.tokens[-1]], position, self.pages, self._state, 1)

    def close(self) -> None:
        self._store.close(self, self._state)

    def _cover(self, length: int) -> None:
        while len(self.pages) * PAGE_TOKENS < length:
            self.pages.append(self._store.take_page())

    def _readable(self) -> int:
        if not self._looked_up:
            return 0
        return min([len(self.tokens), *self._stops, *(move.to for move in self._moves)]) - self.computed

    def _pass_stops(self) -> None:
        """Leaves a checkpoint if one is due here, and skips over moved cells if they begin here."""
        if self.computed in self._stops:
            self._stops.remove(self.computed)
            self._store.states.save(self, self._state)
        if self._moves and self._moves[0].to == self.computed:
            self._splice()
            self._stops = {stop for stop in self._stops if stop >= self.computed}
            self._pass_stops()

    def _look_up(self, in_slots: Sequence["TokenSequence"]) -> None:
        # The last token is always computed, since the cache holds no logits.
        wanted = np.asarray(self.tokens[:-1], np.int32)
        matches = self._store.matches(self, wanted) if len(wanted) else []
        best = max(matches, key=self._usable, default=None)
        hit = self._usable(best) if best else 0
        if self._follows_a_leader(matches, hit, in_slots):
            return
        self._looked_up = True
        self._store.stats.queried_tokens += self.prompt_length
        parting = max((min(common, entry.exact) for entry, common in matches), default=0)
        continued = [entry for entry, common in matches if common >= entry.prompt_length - END_SLACK_TOKENS > 0]
        self.continues = bool(continued)
        if best and hit:
            self._adopt(best.entry, hit)
        for entry in continued:
            if entry in self._store.cached and not self._reuses_suffix:  # a donor needs its checkpoints
                self._store.states.hand_over(entry, self)
        self._stops = {stop for stop in self._stops if stop > hit}
        # Where one prompt has left a cached one, the next is likely to.
        nearest = max((stop for stop in self._stops if stop <= parting), default=hit)
        if self._store.recurrent and parting - nearest > END_SLACK_TOKENS:
            self._stops.add(parting)
        if self._reuses_suffix:
            self._move_suffixes(matches, wanted[: self.prompt_length], parting)
        self._pass_stops()

    def _usable(self, match: Match) -> int:
        length = min(match.common, match.entry.exact)
        return match.entry.checkpoint_before(length) if self._store.recurrent else length

    def _follows_a_leader(self, matches: Sequence[Match], hit: int, in_slots: Sequence["TokenSequence"]) -> bool:
        """A leader has done its own look-up, so two jobs never wait for each other."""
        for leader, common in sorted(matches, key=lambda match: -match.common):
            if common - hit < WORTH_WAITING_TOKENS:
                break
            if isinstance(leader, TokenSequence) and leader in in_slots:
                is_exact = not leader._moves and leader.first_moved is None
                if (is_exact or self._reuses_suffix) and leader._will_reach(common):
                    return True
        return False

    def _will_reach(self, position: int) -> bool:
        """Whether it is on its way to computing up to `position`. If so, it will checkpoint near there."""
        if not self._looked_up or position > self.prompt_length:
            return False
        if self._store.recurrent:
            near = [stop for stop in self._stops if position - END_SLACK_TOKENS <= stop <= position]
            if not near and self.computed < position:
                self._stops.add(position)
        return self.computed < position

    def _adopt(self, source: Entry, length: int) -> None:
        store = self._store
        store.touch(source)
        if store.recurrent:
            store.states.share(self, [held for held in source.checkpoints.values() if held.position <= length])
            store.states.touch(self.checkpoints[length])
            store.memory.copy_state(self._state, self.checkpoints[length].state, length)
        self.pages = source.pages[: pages_for(length)]
        store.pages.share(self.pages)
        if length % PAGE_TOKENS:
            self.pages[-1] = store.unshare(self.pages[-1])
        self.computed = length
        self.cached = min(length, self.prompt_length)
        store.stats.hit_tokens += self.cached

    def _move_suffixes(self, matches: Sequence[Match], prompt: TokenArray, start: int) -> None:
        """Copies the cells now, while the donor is there. They lie past `computed`, where nothing reads them yet."""
        store = self._store
        if (reuse := best_reuse(matches, prompt, start, recurrent=store.recurrent)) is None:
            return
        donor, moves = reuse
        if not store.make_room(pages_for(moves[-1].end) - len(self.pages), sparing=donor):
            return
        store.touch(donor)
        self.continues = True
        self._cover(moves[-1].end)
        for move in moves:
            store.memory.move_cells(Cells(self.pages, move.to), Cells(donor.pages, move.source), move.length)
        self._moves = moves
        for move in moves if store.recurrent else ():
            self._states_after[move] = donor.checkpoints[move.source + move.length]
            store.states.touch(self._states_after[move])

    def _splice(self) -> None:
        """Each splice loads a state. One kept from the first would end on the last edit, and not on this text."""
        store, move = self._store, self._moves.pop(0)
        if checkpoint := self._states_after.pop(move, None):
            if not checkpoint.holders:  # evicted meanwhile, so these tokens are computed after all
                return
            store.memory.copy_state(self._state, checkpoint.state, checkpoint.position)
        store.memory.move_state(self._state, move.end)
        if self.first_moved is None:
            self.first_moved = move.to
        self.computed = move.end
        self.cached += move.length
        self.moved += move.length
        store.stats.moved_tokens += move.length
