"""Some texts to be turned into vectors or scores. Each result depends on its text and the model alone."""

from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from bonsaiq.protocol.job import Cost, Job
from bonsaiq.protocol.record import Record
from bonsaiq.protocol.sampling import Token

MAX_JOB_TEXTS = 1024


class Text(Record):
    # With their frame.
    tokens: tuple[Token, ...] = Field(min_length=1)
    # Where a pair's document begins, or what follows a prompt.
    body_start: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.body_start >= len(self.tokens):
            raise ValueError("body_start: should lie inside the text")
        return self


class Encoding(Job):
    kind: ClassVar[str] = "encode"

    texts: tuple[Text, ...] = Field(min_length=1, max_length=MAX_JOB_TEXTS)
    # Only the first so many values of a vector are wanted. It is cut before it is normalised.
    dimensions: PositiveInt
    normalize: bool

    def cost(self) -> Cost:
        lengths = [len(text.tokens) for text in self.texts]
        return Cost(sum(lengths), max(lengths))
