"""A share in reading another job's prompt. The job's worker says which layers, once it knows who has come."""

from typing import ClassVar

from bonsaiq.protocol.job import Cost, Job


class Part(Job):
    kind: ClassVar[str] = "part"

    # Names one worker's attempt to have one prompt read by several.
    line: str
    # That worker's address on the wire.
    owner: str
    # The prompt's length.
    context: int

    def cost(self) -> Cost:
        return Cost(0, self.context)
