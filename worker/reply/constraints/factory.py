"""Turns the constraint source of a job into a live constraint."""

from collections.abc import Collection

from bonsaiq.protocol.constraint import ConstraintSource, GbnfSource
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.constraints.base import Constraint
from bonsaiq.worker.reply.constraints.gbnf import GbnfCompiler
from bonsaiq.worker.reply.constraints.guidance import GuidanceCompiler


class ConstraintFactory:
    """One per model. It may be called from any thread."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._guidance = GuidanceCompiler(tokenizer, end_tokens)
        self._gbnf = GbnfCompiler(tokenizer, end_tokens)

    def create(self, source: ConstraintSource, tenant: str = "") -> Constraint:
        """Raises ConstraintError. The caller closes the result."""
        if isinstance(source, GbnfSource):
            return self._gbnf.create(source, tenant)
        return self._guidance.create(source)

    def warm_up(self) -> None:
        self._guidance.vocabulary()

    def close(self) -> None:
        self._gbnf.close()
