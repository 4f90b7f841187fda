"""What a schema's author meant, where the standard allows more. Each narrowing only leaves out valid values.

By the standard, `properties` neither makes a value an object nor rules out other keys. A model takes both freedoms.
Neither can be taken away while a schema is read, since `not`, `oneOf` and `if` would turn less into more.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from bonsaiq.grammar.schema.algebra import Shapes
from bonsaiq.grammar.schema.assertions import KEYWORDS_OF_TYPE, stated_types
from bonsaiq.grammar.schema.document import Place
from bonsaiq.grammar.schema.form import Member, Members, Option, Rule
from bonsaiq.grammar.schema.formats import FORMATS
from bonsaiq.grammar.schema.prune import find_alive
from bonsaiq.grammar.schema.reader import Reader
from bonsaiq.grammar.schema.regex import Regexes
from bonsaiq.grammar.schema.shapes import Array, Choice, Number, Object, Source, Text

_TYPE_OF_SHAPE = {Object: "object", Array: "array", Text: "string", Number: "number"}
_TYPE_OF_VALUE = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


def _type_of(value: object) -> str:
    return _TYPE_OF_VALUE.get(type(value), "null")


class ImpliedTypes:
    """A value has one of the types that its schemas speak of, if they speak of any."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._known: dict[Place, set[str]] = {}

    def narrow(self, shapes: Shapes, sources: Iterable[Source]) -> Shapes:
        """`shapes` were read from `sources`, so those are valid and their references have no cycle."""
        types = set[str]().union(*({_type_of(at.value)} if literal else self._types(at) for at, literal in sources))
        if not types:
            return shapes
        kept = [shape for shape in shapes if _TYPE_OF_SHAPE.get(type(shape)) in types]
        for shape in shapes:
            if isinstance(shape, Choice):
                values = {key: value for key, value in shape.values.items() if _type_of(value) in types}
                kept += [replace(shape, values=values)] if values else []
        return kept

    def _types(self, place: Place) -> set[str]:
        if place not in self._known:
            self._known[place] = self._find(place)
        return self._known[place]

    def _find(self, place: Place) -> set[str]:
        keywords = self._reader.keywords(place)
        if "type" in keywords:
            return {"number" if name == "integer" else name for name in stated_types(keywords)}
        if "enum" in keywords or "const" in keywords:
            return set(map(_type_of, keywords["enum"].value if "enum" in keywords else [keywords["const"].value]))
        own = {name for name, at in keywords.items() if name != "format" or at.value in FORMATS}
        types = {kind for kind, names in KEYWORDS_OF_TYPE.items() if not own.isdisjoint(names)}
        types = types.union(*map(self._types, self._reader.conjuncts(keywords)))
        for keyword in ("anyOf", "oneOf"):
            branches = [self._types(branch) for branch in keywords[keyword].children()] if keyword in keywords else []
            if types or all(branches):  # otherwise a branch such as {} asks for anything
                types = types.union(*branches)
        return types | {"null"} if types and place.value.get("nullable") is True else types


def close_objects(rules: list[Rule], regexes: Regexes, *, strict: bool) -> None:
    """In place, on rules without dead ends: an object that declares keys gets no others, unless it needs them."""
    open_options = {rule: rule.options for rule in rules}
    for rule in rules:
        rule.options = [_closed(option, regexes, strict) for option in rule.options]
    # The only way out of a recursion may have been an undeclared key.
    for rule in open_options.keys() - find_alive(rules):
        rule.options = open_options[rule]


def _closed(option: Option, regexes: Regexes, strict: bool) -> Option:
    if not isinstance(option, Members):
        return option
    declares = any(option.declared) or (strict and any(member.required for member in option.members))
    if not declares or regexes.anything in option.declared.patterns:
        return option
    members = tuple(_declared(option, regexes))
    if len(members) < option.low:
        return replace(option, high=option.low)
    return replace(option, members=members) if members else option


def _declared(option: Members, regexes: Regexes) -> Iterator[Member]:
    names, patterns = option.declared.names, regexes.alt(option.declared.patterns)
    for member in option.members:
        if member.required or member.key in names:
            yield member
        elif isinstance(member.key, str):
            if regexes.matches(patterns, member.key):
                yield member
        elif regexes.holds_more_than(keys := regexes.both(member.key, patterns), option.names):
            yield replace(member, key=keys)
