"""The n-gram drafter: what followed the last tokens when they occurred before."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

# A longer match is no surer, so none is searched for.
LONGEST_SEARCH = 12


def _spell(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))


class Lookup(NamedTuple):
    """Immutable, so a guess needs no undoing."""

    # One character per token, which lets `str.rfind` do the searching.
    text: str
    # The last `length` tokens also stand just before `follower`.
    follower: int
    length: int

    @staticmethod
    def of(tokens: Iterable[int]) -> "Lookup":
        return _search("".join(map(_spell, tokens)))

    @property
    def guess(self) -> int | None:
        return ord(self.text[self.follower]) if self.length else None

    def after(self, token: int) -> "Lookup":
        text = self.text + _spell(token)
        return Lookup(text, self.follower + 1, self.length + 1) if token == self.guess else _search(text)


def _search(text: str) -> Lookup:
    """The latest of the longest matches. Each search starts where the last one hit, so all make one pass together."""
    follower, length = len(text) - 1, 0
    while length < LONGEST_SEARCH and (start := text.rfind(text[-length - 1 :], 0, follower)) >= 0:
        length += 1
        follower = start + length
    return Lookup(text, follower, length)
