"""Closes a thought that has used up its budget, or in which the model ends its turn, so that the answer can come."""

from bonsaiq.protocol.markup import Reasoning
from bonsaiq.text.phases import Phase, PhaseTracker


class ThoughtCloser:
    def __init__(self, reasoning: Reasoning | None, phases: PhaseTracker) -> None:
        self._phases = phases
        self._budget = None if reasoning is None else reasoning.budget
        self._closing = () if reasoning is None else reasoning.closing
        self._was_cut = False

    @property
    def owes_answer(self) -> bool:
        """Whether the model has tried to end the reply inside its thought, and not yet begun an answer."""
        return self._was_cut and self._phases.phase is Phase.GAP

    def cut(self, thought_tokens: int) -> None:
        self._budget, self._was_cut = thought_tokens, True

    def due_token(self) -> int | None:
        """The token that must come next, if the model has no say."""
        phases = self._phases
        if phases.is_closing:
            return phases.closing_token()
        if phases.phase is not Phase.THOUGHT or self._budget is None or phases.thought_tokens < self._budget:
            return None
        given = phases.thought_tokens - self._budget
        return self._closing[given] if given < len(self._closing) else phases.closing_token()
