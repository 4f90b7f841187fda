"""A run of tokens whose KV is in the pool, and what it is worth keeping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bonsaiq.native.engine import PAGE_TOKENS, Cells

TokenArray = NDArray[np.int64]

# A conversation that has gone on is likelier to go on again than a one-off request. A much larger weight would let
# finished conversations push out new ones before their second turn.
CONTINUED_WEIGHT = 2


class Memory(Protocol):
    """The engine's calls on pages and states."""

    def copy_page(self, to: int, source: int) -> None: ...

    def copy_state(self, to: int, source: int, position: int) -> None: ...

    def move_cells(self, to: Cells, source: Cells, count: int) -> None: ...

    def move_state(self, state: int, position: int) -> None: ...


@dataclass(eq=False)
class Checkpoint:
    """A recurrent state after `position` tokens. All entries that hold it agree on those tokens."""

    state: int
    position: int
    # The checkpoints' clock at its last use.
    used_at: float
    holders: set["Entry"] = field(default_factory=set)


@dataclass(eq=False)
class Entry:
    tenant: str
    # With keys in place of an image's tokens. A list while a job adds to it, and an array once it is only cached.
    tokens: list[int] | TokenArray
    prompt_length: int
    # The engine has read tokens[:computed].
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    # Where the first moved cell lies. From there on, nothing equals a cold run.
    first_moved: int | None = None
    # Whether it goes on from an earlier request.
    continues: bool = False
    # The pages' clock at its last use.
    used_at: float = 0

    @property
    def exact(self) -> int:
        """How many tokens may serve an exact hit."""
        return self.computed if self.first_moved is None else min(self.computed, self.first_moved)

    @property
    def weight(self) -> int:
        return CONTINUED_WEIGHT if self.continues else 1

    def checkpoint_before(self, limit: int) -> int:
        """The position of its last checkpoint at or before `limit`, or 0."""
        return max((position for position in self.checkpoints if position <= limit), default=0)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def common_prefix(a: Sequence[int] | TokenArray, b: Sequence[int] | TokenArray) -> int:
    length = min(len(a), len(b))
    differs = np.not_equal(a[:length], b[:length])
    first = int(differs.argmax()) if length else 0
    return first if length and differs[first] else length
