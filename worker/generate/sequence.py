"""A job's tokens and how far the engine has read them. Plain data: it knows no cache, sampler or engine."""

import enum
from dataclasses import dataclass


class Phase(enum.Enum):
    # Its sampler and constraint are being built.
    PREPARING = enum.auto()
    # The engine reads its prompt, and any reply from an earlier attempt.
    PREFILL = enum.auto()
    DECODE = enum.auto()


@dataclass
class TokenSequence:
    # The prompt, then the reply. Drafts enter only once they are accepted.
    tokens: list[int]
    # The engine has read tokens[:computed]. While decoding, that is all but the last.
    computed: int = 0
    phase: Phase = Phase.PREPARING
