"""Sets of JSON values, one level deep. A schema is a union of shapes, whose children are terms that are read later.

Shapes are exact, so they can be negated. Where we cannot be exact, what is certainly valid is a shape as usual, and
what may be valid is a shape with a `doubt`: never written, and never assumed to be invalid.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from bonsaiq.grammar.schema.document import Place
from bonsaiq.grammar.schema.limits import Budget
from bonsaiq.grammar.schema.numbers import NumberSet
from bonsaiq.grammar.schema.regex import Regex

Scalar = None | bool | int | float | str


class Source(NamedTuple):
    """A schema, or with `literal` a value from `const` or `enum` that stands for itself."""

    place: Place
    literal: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """The values that satisfy all of `sources` and none of `excluded`. Equal terms are one object."""

    serial: int
    sources: tuple[Source, ...]
    excluded: tuple["Term", ...]


ANY = Term(0, (), ())
NEVER = Term(1, (), (ANY,))


class Terms:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._known = {(term.sources, term.excluded): term for term in (ANY, NEVER)}

    def _term(self, sources: tuple[Source, ...], excluded: tuple[Term, ...]) -> Term:
        self._budget.spend(2 + len(sources) + len(excluded))
        return self._known.setdefault((sources, excluded), Term(len(self._known), sources, excluded))

    def of(self, source: Source) -> Term:
        return self._term((source,), ())

    def negate(self, term: Term) -> Term:
        return term.excluded[0] if not term.sources and len(term.excluded) == 1 else self._term((), (term,))

    def both(self, a: Term, b: Term) -> Term:
        if a is b or a is NEVER or b is ANY:
            return a
        if a is ANY or b is NEVER:
            return b
        self._budget.spend(4)
        sources, excluded = {*a.sources, *b.sources}, {*a.excluded, *b.excluded}
        if any(sources.issuperset(term.sources) and excluded.issuperset(term.excluded) for term in excluded):
            return NEVER
        return self._term(
            tuple(sorted(sources, key=lambda source: (source.place.serial, source.literal))),
            tuple(sorted(excluded, key=lambda term: term.serial)),
        )


class Doubt(NamedTuple):
    keyword: Place
    reason: str


@dataclass(frozen=True, kw_only=True)
class _Shape:
    doubt: Doubt | None = None


def scalar_key(value: Scalar) -> Hashable:
    """Equal for scalars that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    return (value,) if isinstance(value, bool) else value


@dataclass(frozen=True)
class Choice(_Shape):
    values: dict[Hashable, Scalar]  # by `scalar_key`


def choice(*values: Scalar) -> Choice:
    return Choice({scalar_key(value): value for value in values})


@dataclass(frozen=True)
class Number(_Shape):
    members: NumberSet = field(default_factory=NumberSet)


@dataclass(frozen=True)
class Text(_Shape):
    language: Regex
    low: int = 0
    high: int | None = None
    # For the names of rules and for messages.
    keyword: Place | None = field(default=None, compare=False)


class Count(NamedTuple):
    """From index `start` on, between `low` and `high` items satisfy `term`."""

    keyword: Place
    start: int
    term: Term
    low: int
    high: int | None


@dataclass(frozen=True)
class Array(_Shape):
    prefix: tuple[Term, ...] = ()
    rest: Term = ANY
    low: int = 0
    high: int | None = None
    counts: tuple[Count, ...] = ()
    unique: Place | None = None

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Keyed(NamedTuple):
    keys: Regex
    term: Term


class Witness(NamedTuple):
    """Some key in `keys` and not in `outside` is present, with a value that satisfies `term`."""

    keys: Regex
    outside: tuple[str, ...]
    term: Term


class Declared(NamedTuple):
    """The keys that a schema speaks of, if only to allow them. They do not change which values are valid."""

    names: frozenset[str] = frozenset()
    patterns: tuple[Regex, ...] = ()

    def plus(self, other: "Declared") -> "Declared":
        return Declared(self.names | other.names, tuple(dict.fromkeys(self.patterns + other.patterns)))


@dataclass(frozen=True)
class Object(_Shape):
    # All that is asked of a named key is in its term. Every required key, and every key outside a witness, is named.
    named: dict[str, Term] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    # Each applies to the keys that it matches and that are not named.
    others: tuple[Keyed, ...] = ()
    low: int = 0
    high: int | None = None
    witnesses: tuple[Witness, ...] = ()
    declared: Declared = field(default_factory=Declared)

    def __hash__(self) -> int:
        return hash((frozenset(self.named.items()), self.required, self.others, self.low, self.high, self.witnesses))


Shape = Choice | Number | Text | Array | Object


def least(*bounds: int | None) -> int | None:
    """The tightest of some upper bounds, where None is no bound."""
    return min((bound for bound in bounds if bound is not None), default=None)
