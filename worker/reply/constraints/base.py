"""What the step loop asks of a constraint."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from bonsaiq.protocol.errors import BonsaiqError

# One bit per token of the output layer: bit t % 32 of word t // 32 is set if token t is allowed.
Mask = NDArray[np.uint32]


def allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask[token // 32] >> token % 32 & 1)


class ConstraintError(BonsaiqError):
    """The constraint cannot be compiled or cannot go on. This fails its job and no other."""


class Constraint(Protocol):
    def mask(self) -> Mask | None:
        """The tokens that may come next, or None for all. Valid until the next call; never empty.

        End tokens are allowed exactly when the text so far is complete.
        """

    def accept(self, token: int) -> None: ...

    def roll_back(self, count: int) -> None:
        """Forget the last `count` accepted tokens."""

    def reset(self) -> None: ...

    def copy(self) -> Self: ...

    def is_complete(self) -> bool: ...

    def close(self) -> None: ...
