"""How often each kind of guess comes true in one reply."""

from bisect import bisect_right
from typing import Literal, NamedTuple

Source = Literal["ngram", "constraint", "mtp"]

# The first estimates count as this many observations, and the average forgets what is older than about the second.
PRIOR_WEIGHT = 4
MEMORY = 24


class Kind(NamedTuple):
    source: Source
    # What the source knew of the guess beforehand.
    evidence: str
    first_estimate: float


_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10)
_MATCHES = [
    Kind("ngram", f"match of {length} or more", chance)
    for length, chance in zip(_MATCH_LENGTHS, (0.15, 0.3, 0.45, 0.6, 0.75, 0.9), strict=True)
]
_CONFIDENCES = (0, 0.3, 0.6, 0.9)
_HEAD_GUESSES = [
    Kind("mtp", f"probability of {confidence} or more", chance)
    for confidence, chance in zip(_CONFIDENCES, (0.3, 0.5, 0.7, 0.9), strict=True)
]
FORCED_TEXT = Kind("constraint", "forced text", 0.8)
FEW_CHOICES = Kind("constraint", "few choices", 0.3)
# Any guess of the head, which is all there is to go by before it has been run.
UNSEEN_HEAD_GUESS = Kind("mtp", "none", 0.7)


def match_kind(length: int) -> Kind:
    return _MATCHES[bisect_right(_MATCH_LENGTHS, length) - 1]


def head_kind(probability: float) -> Kind:
    return _HEAD_GUESSES[bisect_right(_CONFIDENCES, probability) - 1]


class Odds:
    def __init__(self) -> None:
        self._chances: dict[Kind, float] = {}
        self._weights: dict[Kind, int] = {}

    def chance(self, kind: Kind) -> float:
        """That such a guess is right, if those before it are."""
        return self._chances.get(kind, kind.first_estimate)

    def observe(self, kind: Kind, right: bool) -> None:
        weight = self._weights[kind] = min(self._weights.get(kind, PRIOR_WEIGHT) + 1, MEMORY)
        self._chances[kind] = self.chance(kind) + (right - self.chance(kind)) / weight
