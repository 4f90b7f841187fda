"""The keywords that speak of one type of value, checked and read into shapes."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from bonsaiq.grammar.schema.algebra import Algebra, Shapes
from bonsaiq.grammar.schema.document import Place
from bonsaiq.grammar.schema.formats import FORMATS
from bonsaiq.grammar.schema.limits import TooComplex
from bonsaiq.grammar.schema.numbers import Bound, NumberSet, exact
from bonsaiq.grammar.schema.pattern import PatternError, parse_pattern
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.grammar.schema.shapes import (
    ANY,
    NEVER,
    Array,
    Choice,
    Count,
    Declared,
    Doubt,
    Keyed,
    Number,
    Object,
    Shape,
    Term,
    Text,
    choice,
)

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
KEYWORDS_OF_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
}
KEYWORDS = frozenset(("type",)).union(*KEYWORDS_OF_TYPE.values())
_MAX_LOWER_BOUND = 100_000
# No reply is this long, so a larger upper bound binds nothing.
_UNREACHABLE = 100_000_000

# The keywords of one schema that count, each with its place.
Keywords = dict[str, Place]


def expect(place: Place, kind: type, description: str) -> Any:
    if not isinstance(place.value, kind):
        raise place.invalid(f"`{place.key}` must be {description}")
    return place.value


def members(keywords: Keywords, keyword: str) -> dict[str, Place]:
    if keyword not in keywords:
        return {}
    return {name: keywords[keyword][name] for name in expect(keywords[keyword], dict, "an object")}


def key_list(place: Place) -> list[str]:
    if not isinstance(place.value, list) or not all(isinstance(name, str) for name in place.value):
        raise place.invalid(f"`{place.key}` must be a list of property names")
    return place.value


def _number(place: Place) -> Fraction:
    if isinstance(place.value, bool) or not isinstance(place.value, int | float):
        raise place.invalid(f"`{place.key}` must be a number")
    return exact(place.value)


def _size(place: Place) -> int:
    if type(place.value) not in (int, float) or place.value < 0 or place.value % 1:
        raise place.invalid(f"`{place.key}` must be a whole number, zero or more")
    return int(place.value)


def _sizes(keywords: Keywords, noun: str, default_low: int = 0) -> tuple[int, int | None]:
    low = _size(keywords[f"min{noun}"]) if f"min{noun}" in keywords else default_low
    if low > _MAX_LOWER_BOUND:
        raise keywords[f"min{noun}"].unenforceable(f"it is above the limit of {_MAX_LOWER_BOUND:,}")
    high = _size(keywords[f"max{noun}"]) if f"max{noun}" in keywords else _UNREACHABLE
    return low, high if high < _UNREACHABLE else None


def stated_types(keywords: Keywords) -> set[str]:
    if "type" not in keywords:
        return set(TYPES)
    place = keywords["type"]
    names = place.value if isinstance(place.value, list) else [place.value]
    if not all(name in TYPES for name in names):
        raise place.invalid(f"`type` must be one of {', '.join(TYPES)}, or a list of them")
    assert place.parent
    return {*names, "null"} if place.parent.value.get("nullable") is True else set(names)


class Assertions:
    def __init__(
        self, regexes: Regexes, algebra: Algebra, term: Callable[[Place], Term], read: Callable[[Place], Shapes]
    ) -> None:
        self._regexes = regexes
        self._algebra = algebra
        self._term = term
        self._read = read
        self._patterns: dict[tuple[str, bool], Regex] = {}

    def shapes(self, keywords: Keywords) -> Shapes:
        if KEYWORDS.isdisjoint(keywords):
            return self._algebra.everything
        types = stated_types(keywords)
        shapes: list[Shape] = []
        if "object" in types:
            shapes += self._objects(keywords)
        if "array" in types:
            shapes.append(self._array(keywords))
        if "string" in types:
            shapes += self._texts(keywords)
        if "number" in types or "integer" in types:
            shapes.append(self._number(keywords, integer="number" not in types))
        if values := (True, False) * ("boolean" in types) + (None,) * ("null" in types):
            shapes.append(choice(*values))
        return shapes

    def pattern(self, text: str, keyword: Place, *, search: bool = True) -> Regex:
        if (text, search) not in self._patterns:
            try:
                self._patterns[text, search] = parse_pattern(self._regexes, text, search=search)
            except (PatternError, TooComplex) as error:
                raise keyword.unenforceable(f"in the pattern {text[:200]!r}, {error}") from None
        return self._patterns[text, search]

    def _number(self, keywords: Keywords, *, integer: bool) -> Number:
        numbers = NumberSet(step=Fraction(1), integer=True) if integer else NumberSet()
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            # In draft 4 the exclusive keyword is a flag on the other one.
            flag = keywords[exclusive].value if exclusive in keywords else False
            bounds = [Bound(_number(keywords[inclusive]), flag is True)] if inclusive in keywords else []
            if not isinstance(flag, bool):
                bounds.append(Bound(_number(keywords[exclusive]), exclusive=True))
            for bound in bounds:
                self._regexes.budget.spend(10)
                numbers &= NumberSet(low=bound) if inclusive == "minimum" else NumberSet(high=bound)
        if "multipleOf" in keywords:
            if (step := _number(keywords["multipleOf"])) <= 0:
                raise keywords["multipleOf"].invalid("`multipleOf` must be above zero")
            numbers &= NumberSet(step=step)
        return Number(numbers)

    def _texts(self, keywords: Keywords) -> list[Text]:
        regexes = self._regexes
        text = Text(regexes.anything, *_sizes(keywords, "Length"))
        if place := keywords.get("pattern"):
            text = replace(text, language=self.pattern(expect(place, str, "a string"), place), keyword=place)
        place = keywords.get("format")
        if place is None or (known := FORMATS.get(expect(place, str, "a string"))) is None:
            return [text]
        certain, possible = (regexes.both(text.language, self.pattern(p, place, search=False)) for p in known)
        doubt = Doubt(place, "the only values that may fit are ones on which validators disagree")
        return [replace(text, language=certain, keyword=place), replace(text, language=possible, doubt=doubt)]

    def _array(self, keywords: Keywords) -> Array:
        prefix, rest = keywords.get("prefixItems"), keywords.get("items")
        if rest and isinstance(rest.value, list) and not prefix:
            prefix, rest = rest, keywords.get("additionalItems")
        if prefix:
            expect(prefix, list, "a list of schemas")
        counts: tuple[Count, ...] = ()
        if place := keywords.get("contains"):
            counts = (Count(place, 0, self._term(place), *_sizes(keywords, "Contains", default_low=1)),)
        unique = keywords.get("uniqueItems")
        return Array(
            tuple(map(self._term, prefix.children())) if prefix else (),
            self._term(rest) if rest else ANY,
            *_sizes(keywords, "Items"),
            counts,
            unique if unique and expect(unique, bool, "true or false") else None,
        )

    def _objects(self, keywords: Keywords) -> Shapes:
        regexes, algebra = self._regexes, self._algebra
        patterned = [
            Keyed(self.pattern(text, keywords["patternProperties"]), self._term(place))
            for text, place in members(keywords, "patternProperties").items()
        ]
        by_pattern = Object(others=tuple(patterned))
        named = {
            name: algebra.terms.both(self._term(place), algebra.value_of(by_pattern, name))
            for name, place in members(keywords, "properties").items()
        }
        declared = Declared(frozenset(named), tuple(keys for keys, _ in patterned))
        if place := keywords.get("additionalProperties"):
            declared = declared._replace(patterns=(regexes.anything,))
            patterned.append(Keyed(regexes.negate(regexes.alt(keys for keys, _ in patterned)), self._term(place)))
        unnamed = Object(others=tuple(keyed for keyed in patterned if keyed.term is not ANY))
        required = key_list(keywords["required"]) if "required" in keywords else []
        named |= {name: algebra.value_of(unnamed, name) for name in required if name not in named}
        low, high = _sizes(keywords, "Properties")
        shape = Object(named, frozenset(required), unnamed.others, low, high, declared=declared)
        if place := keywords.get("propertyNames"):
            return algebra.intersect([shape], self._with_keys(self._read(place)))
        return [shape]

    def _with_keys(self, names: Shapes) -> Shapes:
        regexes = self._regexes

        def language(shape: Shape) -> Regex:
            if isinstance(shape, Choice):
                return regexes.alt(regexes.text(value) for value in shape.values.values() if isinstance(value, str))
            return regexes.sized(shape.language, shape.low, shape.high) if isinstance(shape, Text) else regexes.nothing

        def only(shapes: Shapes, doubt: Doubt | None) -> Object:
            barred = Keyed(regexes.negate(regexes.alt(map(language, shapes))), NEVER)
            listed = (value for shape in shapes if isinstance(shape, Choice) for value in shape.values.values())
            declared = Declared(frozenset(value for value in listed if isinstance(value, str)))
            return Object(others=(barred,), declared=declared, doubt=doubt)

        doubts = [shape.doubt for shape in names if shape.doubt]
        return [only([shape for shape in names if not shape.doubt], None), *(only(names, d) for d in doubts[:1])]
