"""The normal form of a schema: a graph of rules that says only what a grammar can, and in which every path can end."""

from dataclasses import dataclass, field

from bonsaiq.grammar.schema.document import Place
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.grammar.schema.shapes import Declared


@dataclass(eq=False, repr=False)
class Rule:
    name: str  # a hint: neither unique nor safe to print
    place: Place
    options: list["Option"] = field(default_factory=list)


@dataclass(frozen=True)
class Literals:
    texts: tuple[str, ...]  # as JSON


@dataclass(frozen=True)
class Numeral:
    spelling: Regex


@dataclass(frozen=True)
class String:
    language: Regex  # of the value, before it is quoted and escaped
    keyword: Place | None


@dataclass(frozen=True)
class Items:
    """An array of `low` to `high` items: first those of `prefix`, then any number of `rest`."""

    prefix: tuple[Rule, ...]
    rest: Rule | None
    low: int
    high: int | None


@dataclass(frozen=True)
class Containing:
    """An array of `low` to `high` items of `hit`, among any number of `miss`."""

    hit: Rule
    miss: Rule | None
    low: int
    high: int | None


@dataclass(frozen=True)
class Member:
    """One key, or with a Regex any number of keys that are not among the object's `names`."""

    key: str | Regex
    value: Rule
    required: bool


@dataclass(frozen=True)
class Members:
    """An object of `low` to `high` members. No two members have a key in common."""

    members: tuple[Member, ...]
    names: tuple[str, ...]  # also those that must be absent
    low: int
    high: int | None
    declared: Declared


@dataclass(frozen=True)
class Subset:
    """An array of `low` to `high` of these literals, each at most once."""

    texts: tuple[str, ...]
    low: int
    high: int | None


Option = Literals | Numeral | String | Items | Containing | Members | Subset


@dataclass(frozen=True)
class Form:
    root: Rule
    regexes: Regexes
    # Keys keep the schema's order.
    strict: bool = False
