"""What every kind of job has. The queue knows a job by this alone."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

from bonsaiq.protocol.record import Record


class Cost(NamedTuple):
    prompt_tokens: int
    # The tokens of context in which the job runs as it was asked for.
    context: int
    # Whether it may run in a smaller context, if no worker has that much.
    flexible: bool = False
    # Tokens that a worker may have in its cache, which draws the job to that worker.
    cacheable: tuple[int, ...] = ()


class Job(Record):
    # The tag under which the job is stored.
    kind: ClassVar[str]

    @abstractmethod
    def cost(self) -> Cost: ...

    def within(self, context: int) -> Self:
        """The job as it runs in so many tokens of context. Only a flexible one changes."""
        return self
