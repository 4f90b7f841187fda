"""Makes a constraint bind only its part of a reply: the answer after a thought, or only the calls after free text."""

import copy
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.generation import Generation
from bonsaiq.text.phases import UNDECIDED, Awaited, Phase, PhaseTracker, Piece
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.constraints.base import Constraint, ConstraintError, Mask, allows


def mask_without(tokenizer: Tokenizer, tokens: Iterable[int], mask: Mask | None = None) -> Mask:
    mask = np.full((tokenizer.vocab_size + 31) // 32, 2**32 - 1, np.uint32) if mask is None else mask.copy()
    for token in tokens:
        mask[token // 32] &= ~np.uint32(1 << token % 32)
    return mask


def _bound_phases(generation: Generation, tokenizer: Tokenizer) -> frozenset[Phase]:
    if generation.answer.text_is_free:
        return frozenset({Phase.CALL})
    # A lazy grammar's trigger may name a tag of the thought. Behind the gate, it could never fire.
    if (reasoning := generation.reasoning) and isinstance(generation.constraint, GbnfSource):
        for marker in (*reasoning.starts, reasoning.end):
            tag = "".join(part if isinstance(part, str) else tokenizer.decode([part]) for part in marker)
            for trigger in generation.constraint.triggers:
                # A pattern may escape the tag's signs, as in <\/think>.
                if trigger.value in marker or tag in str(trigger.value).replace("\\", ""):
                    return frozenset(Phase)
    return frozenset({Phase.ANSWER, Phase.CALL})


class AnswerGate:
    """Stands in front of a constraint, which it owns, and advances the tracker that it is given."""

    def __init__(
        self, constraint: Constraint, generation: Generation, phases: PhaseTracker, tokenizer: Tokenizer
    ) -> None:
        self._constraint = constraint
        self._phases = phases
        self._tokenizer = tokenizer
        self._bound = _bound_phases(generation, tokenizer)
        self._fed = 0
        # While tokens may yet turn out to be markup, the constraint takes them on trial, until it refuses one.
        self._on_trial: tuple[int, ...] = ()
        self._has_refused = False
        is_lazy = isinstance(generation.constraint, GbnfSource) and generation.constraint.triggers
        if generation.answer.prefill and Phase.ANSWER in self._bound and not is_lazy:
            try:
                self._feed([generation.answer.prefill])
            except ConstraintError:
                self._roll_back(self._fed)
        self.mark()

    def mask(self) -> Mask | None:
        if self._phases.phase in self._bound:
            return self._constraint.mask()
        if not self._is_undecided:
            refused = [token for awaited in self._phases.awaited() for token in self._bad_overruns(awaited)]
            return mask_without(self._tokenizer, refused) if refused else None

        mask = mask_without(self._tokenizer, (), None if self._has_refused else self._constraint.mask())
        if self._has_refused:
            mask[:] = 0
        # A call's marker is the constraint's to allow.
        detours = [awaited for awaited in self._phases.awaited() if awaited.leads_to is not Phase.CALL]
        for token in self._detour_tokens(detours):
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask_without(self._tokenizer, (token for one in detours for token in self._bad_overruns(one)), mask)

    def accept(self, token: int) -> list[Piece]:
        phases = self._phases
        was_bound, was_undecided = phases.phase in self._bound, self._is_undecided
        pieces = phases.accept(token)
        if was_bound or (was_undecided and phases.phase in self._bound):
            self._on_trial = ()
            self._feed([token])
        elif phases.phase is Phase.CALL:
            _, *overrun = (piece.text for piece in pieces if piece.phase is Phase.CALL)
            self._feed([*phases.call_start, *overrun])
        elif was_undecided and pieces:
            self._roll_back(len(self._on_trial))
            self._on_trial, self._has_refused = (), False
        elif was_undecided and not self._has_refused:
            self._has_refused = not allows(self._constraint.mask(), token)
            if not self._has_refused:
                self._feed([token])
                self._on_trial += (token,)
        return pieces

    def mark(self) -> None:
        self._marked = (self._phases.copy(), self._fed - len(self._on_trial), self._on_trial, self._has_refused)

    def rewind(self) -> None:
        """Forget the tokens accepted since `mark`. Only for a copy, since the gate then follows another tracker."""
        phases, settled, self._on_trial, self._has_refused = self._marked
        self._phases = phases.copy()
        self._roll_back(self._fed - settled)
        self._feed(self._on_trial)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._constraint, twin._phases = self._constraint.copy(), self._phases.copy()
        return twin

    def close(self) -> None:
        self._constraint.close()

    @property
    def _is_undecided(self) -> bool:
        """Whether the next token may be the first that the constraint binds, or markup that puts the answer off."""
        return self._phases.phase in UNDECIDED and Phase.ANSWER in self._bound

    def _detour_tokens(self, detours: Iterable[Awaited]) -> Iterator[int]:
        if not self._phases.held:
            yield from self._tokenizer.tokens_within("\n" * self._phases.gap_left)
        for _, _, part, is_last in detours:
            yield from [part] if isinstance(part, int) else self._tokenizer.tokens_within(part)
            if is_last and isinstance(part, str):
                yield from self._tokenizer.tokens_beyond(part)

    def _bad_overruns(self, awaited: Awaited) -> list[int]:
        """Tokens that complete a marker and go on with text that the constraint has had no say in."""
        marker, target, part, is_last = awaited
        if isinstance(part, int) or not is_last:
            return []
        if target is not Phase.CALL:
            if target is Phase.THOUGHT or Phase.ANSWER not in self._bound:
                return []
            return [token for token in self._tokenizer.tokens_beyond(part) if not self._ends_in_gap(token)]
        if not (tokens := self._tokenizer.tokens_beyond(part)):
            return []
        self._feed(marker)
        mask = self._constraint.mask()

        def fits(token: int) -> bool:
            rest = self._tokenizer.pieces[token][len(part.encode()) :]
            rest_token = self._tokenizer.token_id(rest.decode()) if rest.isascii() else None
            return rest_token is not None and allows(mask, rest_token)

        refused = [token for token in tokens if not fits(token)]
        self._roll_back(self._fed)
        return refused

    def _ends_in_gap(self, token: int) -> bool:
        trial = self._phases.copy()
        trial.accept(token)
        return trial.phase is Phase.GAP and not trial.held and self._tokenizer.pieces[token].endswith(b"\n")

    def _feed(self, parts: Iterable[int | str]) -> None:
        for part in parts:
            for token in [part] if isinstance(part, int) else self._tokenizer.byte_by_byte(part.encode()):
                self._constraint.accept(token)
                self._fed += 1

    def _roll_back(self, count: int) -> None:
        if count:
            self._constraint.roll_back(count)
            self._fed -= count
