"""Closes a thought that has used up its budget, so that the answer can come."""

from bonsaiq.protocol.generation import Reasoning


class ThoughtBudget:
    def __init__(self, reasoning: Reasoning, budget: int) -> None:
        self._reasoning = reasoning
        self._budget = budget
        self._closing = (*reasoning.closing, reasoning.end_token)
        self._is_undecided = reasoning.start_token is not None
        # Tokens of thought so far. None outside a thought.
        self._spent: int | None = None if self._is_undecided else 0

    def due_token(self) -> int | None:
        """The token that must come next, if the model has no say."""
        if self._spent is None or self._spent < self._budget:
            return None
        return self._closing[self._spent - self._budget]

    def accept(self, token: int) -> None:
        if self._is_undecided:
            self._is_undecided = False
            self._spent = 0 if token == self._reasoning.start_token else None
        elif self._spent is not None:
            self._spent = None if token == self._reasoning.end_token else self._spent + 1
