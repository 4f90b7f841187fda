"""Constraints on the native matcher: a plain grammar, and a lazy one."""

import copy
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Self

from bonsaiq.grammar.gbnf.triggers import Triggers
from bonsaiq.native.grammar import Matcher
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.reply.constraints.base import ConstraintError, Mask


class GbnfConstraint:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher

    def mask(self) -> Mask | None:
        try:
            return self._matcher.mask()
        except NativeError as error:
            raise ConstraintError(str(error)) from None

    def accept(self, token: int) -> None:
        try:
            self._matcher.accept(token)
        except NativeError as error:
            raise ConstraintError(str(error)) from None

    def roll_back(self, count: int) -> None:
        self._matcher.roll_back(count)

    def reset(self) -> None:
        self._matcher.reset()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.copy()
        return twin

    def is_complete(self) -> bool:
        return self._matcher.is_complete()

    def close(self) -> None:
        self._matcher.close()


class LazyConstraint(GbnfConstraint):
    """Masks nothing until a trigger fires, and then takes over from where the trigger began."""

    def __init__(
        self, matcher: Matcher, triggers: Triggers, pieces: Sequence[bytes], end_tokens: Collection[int]
    ) -> None:
        super().__init__(matcher)
        self._triggers = triggers
        self._pieces = pieces
        self._end_tokens = end_tokens
        # The tokens up to the one that fired, their text, and where each starts in it.
        self._tokens: list[int] = []
        self._text = bytearray()
        self._starts: list[int] = []
        self._replayed_steps: int | None = None  # None until a trigger fires

    def mask(self) -> Mask | None:
        return None if self._replayed_steps is None else super().mask()

    def accept(self, token: int) -> None:
        if self._replayed_steps is None:
            self._watch(token)
        else:
            super().accept(token)

    def roll_back(self, count: int) -> None:
        constrained = 0 if self._replayed_steps is None else self._matcher.steps - self._replayed_steps
        if count <= constrained:
            self._matcher.roll_back(count)
        elif count - constrained <= len(self._tokens):
            self._sleep(len(self._tokens) - (count - constrained))
        else:
            raise ValueError(f"cannot roll back {count} tokens")

    def reset(self) -> None:
        self._sleep(0)

    def copy(self) -> Self:
        twin = super().copy()
        twin._tokens, twin._text, twin._starts = self._tokens[:], self._text[:], self._starts[:]
        return twin

    def is_complete(self) -> bool:
        return self._replayed_steps is None or self._matcher.is_complete()

    def _watch(self, token: int) -> None:
        searched = len(self._text)
        self._tokens.append(token)
        self._starts.append(searched)
        if token in self._end_tokens:
            return
        self._text += self._pieces[token]
        start = searched if token in self._triggers.tokens else self._triggers.find(bytes(self._text), searched)
        if start is None:
            return
        try:
            self._replay(start)
        except (ConstraintError, NativeError) as error:
            self._sleep(len(self._tokens) - 1)
            raise ConstraintError(str(error)) from None
        self._replayed_steps = self._matcher.steps

    def _replay(self, start: int) -> None:
        first = bisect_right(self._starts, start) - 1
        for token, offset in zip(self._tokens[first:], self._starts[first:], strict=True):
            if token in self._end_tokens or (offset >= start and self._takes_whole(token)):
                continue
            # Nothing masked these tokens, so even a control token may stand for its spelling here.
            rest = self._pieces[token][max(0, start - offset) :]
            if (fitting := self._matcher.accept_text(rest)) < len(rest):
                raise ConstraintError(
                    f"a trigger fired at byte {start} of the reply, but the lazy grammar does not allow "
                    f"byte {max(start, offset) + fitting}; its root must match from the start of the trigger"
                )

    def _takes_whole(self, token: int) -> bool:
        try:
            self._matcher.accept(token)
        except NativeError:
            return False
        return True

    def _sleep(self, tokens: int) -> None:
        """Go back to when only this many tokens were seen and nothing had fired."""
        if tokens < len(self._tokens):
            del self._text[self._starts[tokens] :], self._starts[tokens:], self._tokens[tokens:]
        self._replayed_steps = None
        self._matcher.reset()
