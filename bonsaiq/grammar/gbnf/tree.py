"""A parsed grammar. An `offset` is the index in the grammar's text where an error about that item points."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Literal:
    text: str  # never empty


@dataclass(frozen=True, slots=True)
class CharSet:
    """One code point. The ranges are inclusive, sorted and apart; negation is already applied."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class RuleRef:
    name: str
    offset: int


@dataclass(frozen=True, slots=True)
class TokenRef:
    """One whole token, by id or by spelling, or any token but that one."""

    token: int | str
    negated: bool
    offset: int


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Item"
    least: int
    most: int | None
    offset: int


@dataclass(frozen=True, slots=True)
class Choice:
    """A rule's body or a group. Each alternative is a sequence, which may be empty."""

    alternatives: tuple[tuple["Item", ...], ...]


Item: TypeAlias = Literal | CharSet | RuleRef | TokenRef | Repeat | Choice


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    rules: dict[str, Choice]
    root: str
    tokens: tuple[TokenRef, ...]  # every token terminal in the rules
