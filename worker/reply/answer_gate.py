"""Makes a constraint bind only the answer of a reply that may think first."""

import copy
import enum
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from bonsaiq.protocol.constraint import ConstraintSource, GbnfSource
from bonsaiq.protocol.generation import MAX_GAP_NEWLINES, Reasoning
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.constraints.base import Constraint, Mask


class GateTokens:
    """What every gate needs to know of a vocabulary."""

    def __init__(self, pieces: Sequence[bytes], end_tokens: Collection[int]) -> None:
        self.all_but_end: Mask = np.full((len(pieces) + 31) // 32, 2**32 - 1, np.uint32)
        for token in end_tokens:
            self.all_but_end[token // 32] &= ~np.uint32(1 << token % 32)
        # The tokens that are only newlines, and how many.
        self.newlines = {token: len(piece) for token, piece in enumerate(pieces) if piece and not piece.strip(b"\n")}


def wakes_on_thought(source: ConstraintSource, reasoning: Reasoning, tokenizer: Tokenizer) -> bool:
    """Whether a lazy grammar's trigger names a tag of the thought. Behind a gate, it could never fire."""
    if not isinstance(source, GbnfSource):
        return False
    tags = [token for token in (reasoning.start_token, reasoning.end_token) if token is not None]
    for trigger in source.triggers:
        if isinstance(trigger.value, int):
            if trigger.value in tags:
                return True
        # A pattern may escape the tag's signs, as in <\/think>.
        elif any(tokenizer.decode((tag,)) in trigger.value.replace("\\", "") for tag in tags):
            return True
    return False


class _Phase(enum.Enum):
    # Before the first token, which either opens a thought or begins the answer.
    UNDECIDED = enum.auto()
    THOUGHT = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class AnswerGate:
    """Stands in front of a constraint, which it owns, and lets it see the answer's tokens only."""

    def __init__(self, constraint: Constraint, reasoning: Reasoning | None, tokens: GateTokens) -> None:
        self._constraint = constraint
        self._tokens = tokens
        self._gap_left = MAX_GAP_NEWLINES
        self._start_token = self._end_token = None
        self._phase = _Phase.ANSWER
        if reasoning is not None:
            self._start_token, self._end_token = reasoning.start_token, reasoning.end_token
            self._phase = _Phase.THOUGHT if reasoning.start_token is None else _Phase.UNDECIDED
        self._answer_length = 0
        self.mark()

    def mask(self) -> Mask | None:
        if self._phase is _Phase.THOUGHT:
            # A reply that ended here would have no answer at all.
            return self._tokens.all_but_end
        mask = self._constraint.mask()
        if self._phase is _Phase.ANSWER or mask is None:
            return mask
        mask = mask.copy()
        for token in self._detours():
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    def accept(self, token: int) -> bool:
        """Whether the token is part of the answer."""
        if self._phase is _Phase.THOUGHT:
            if token == self._end_token:
                self._phase = _Phase.GAP
        elif self._phase is _Phase.ANSWER or token not in self._detours():
            self._phase = _Phase.ANSWER
            self._constraint.accept(token)
            self._answer_length += 1
        elif self._phase is _Phase.UNDECIDED:
            self._phase = _Phase.THOUGHT
        else:
            self._gap_left -= self._tokens.newlines[token]
        return self._phase is _Phase.ANSWER

    def mark(self) -> None:
        self._marked = (self._phase, self._gap_left, self._answer_length)

    def rewind(self) -> None:
        """Forget the tokens accepted since `mark`."""
        length = self._answer_length
        self._phase, self._gap_left, self._answer_length = self._marked
        if length > self._answer_length:
            self._constraint.roll_back(length - self._answer_length)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._constraint = self._constraint.copy()
        return twin

    def close(self) -> None:
        self._constraint.close()

    def _detours(self) -> list[int]:
        """The tokens that put the answer off, where it could also begin."""
        if self._phase is _Phase.UNDECIDED and self._start_token is not None:
            return [self._start_token]
        return [token for token, count in self._tokens.newlines.items() if count <= self._gap_left]
