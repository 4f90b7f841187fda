"""Reads the schemas of a document into shapes: references, combinators, conditions and the differences of drafts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bonsaiq.grammar.schema import assertions
from bonsaiq.grammar.schema.algebra import Algebra, Shapes, Unavailable
from bonsaiq.grammar.schema.assertions import Assertions, Keywords, expect, key_list, members
from bonsaiq.grammar.schema.document import Document, Place
from bonsaiq.grammar.schema.limits import MAX_COMBINATOR_DEPTH, TooComplex
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.grammar.schema.shapes import ANY, NEVER, Array, Declared, Doubt, Keyed, Object, Shape, Source, Term, choice

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
KEYWORDS = assertions.KEYWORDS.union(
    _REFERENCES, _DEPENDENCIES, _UNEVALUATED, ("const", "enum", "allOf", "anyOf", "oneOf", "not", "if", "then", "else")
)
_WRAPPER_KEYS = ("schema", "json_schema", "parameters", "input_schema")
_FIRST_DRAFT = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains", *_UNEVALUATED), 2019),
    "prefixItems": 2020,
}


class _Evaluated(NamedTuple):
    """The keys and items that a schema has looked at, which `unevaluated...` leaves alone."""

    names: tuple[str, ...] = ()
    patterns: tuple[Regex, ...] = ()
    items: int = 0
    all_items: bool = False

    def plus(self, other: "_Evaluated") -> "_Evaluated":
        items, all_items = max(self.items, other.items), self.all_items or other.all_items
        return _Evaluated(self.names + other.names, self.patterns + other.patterns, items, all_items)


class Reader:
    def __init__(self, document: Document, regexes: Regexes) -> None:
        self._document = document
        self._regexes = regexes
        self._spend = regexes.budget.spend
        self.algebra = Algebra(regexes, self.shapes)
        self._assertions = Assertions(regexes, self.algebra, self.term, self._read)
        self._of_source: dict[Source, Shapes] = {}
        self._of_term: dict[Term, Shapes] = {}
        self._open: set[Source | Term] = set()

    def refuse_wrapper(self) -> None:
        """An envelope such as {"name": ..., "schema": ...} is itself a valid schema, which would constrain nothing."""
        root = self._document.root
        if isinstance(root.value, dict) and KEYWORDS.isdisjoint(root.value):
            for key in _WRAPPER_KEYS:
                if isinstance(root.value.get(key), dict):
                    reason = f"it has no keyword, so any value would do; send only what is under `{key}`"
                    raise root.invalid(reason, is_schema=True)

    def term(self, place: Place) -> Term:
        """Bare references are followed, so that all uses of a definition share its rule."""
        for _ in range(MAX_COMBINATOR_DEPTH):
            keywords = self.keywords(place)
            if not keywords:
                return NEVER if place.value is False else ANY
            if keywords.keys() != {"$ref"}:
                break
            place = self._document.resolve(keywords["$ref"])
        return self.algebra.terms.of(Source(place))

    def shapes(self, term: Term) -> Shapes:
        if term not in self._of_term:
            shapes = self.algebra.everything
            for source in term.sources:
                shapes = self.algebra.intersect(shapes, self._read(*source))
            for excluded in term.excluded:
                shapes = self.algebra.subtract(shapes, self.shapes(excluded), self.place(excluded))
            self._of_term[term] = shapes
        return self._of_term[term]

    def place(self, term: Term) -> Place:
        """Where to point for a term."""
        while not term.sources and term.excluded:
            term = term.excluded[0]
        return term.sources[0].place if term.sources else self._document.root

    def keywords(self, place: Place) -> Keywords:
        if isinstance(place.value, bool):
            return {}
        if not isinstance(place.value, dict):
            raise place.invalid("a schema must be an object, true or false", is_schema=True)
        self._spend(3 + len(place.value))
        if self._document.draft <= 7 and "$ref" in place.value:
            return {"$ref": place["$ref"]}
        return {keyword: place[keyword] for keyword in place.value if keyword in KEYWORDS}

    def conjuncts(self, keywords: Keywords) -> list[Place]:
        """The subschemas that always apply to the value itself."""
        targets = [self._document.resolve(keywords[name]) for name in _REFERENCES if name in keywords]
        return targets + (self._branches(keywords["allOf"]) if "allOf" in keywords else [])

    def _read(self, place: Place, literal: bool = False) -> Shapes:
        source = Source(place, literal)
        if source not in self._of_source:
            if source in self._open or len(self._open) == MAX_COMBINATOR_DEPTH:
                raise Unavailable(place)
            self._open.add(source)
            try:
                self._of_source[source] = [self._literal(place)] if literal else self._schema(place)
            finally:
                self._open.remove(source)
        return self._of_source[source]

    def _literal(self, place: Place) -> Shape:
        if not isinstance(place.value, dict | list):
            return choice(place.value)
        terms = [self.algebra.terms.of(Source(child, literal=True)) for child in place.children()]
        if isinstance(place.value, list):
            return Array(tuple(terms), NEVER, len(terms))
        named = dict(zip(place.value, terms, strict=True))
        return Object(named, frozenset(named), (Keyed(self._regexes.anything, NEVER),))

    def _schema(self, place: Place) -> Shapes:
        if place.value is False:
            return ()
        keywords = self.keywords(place)
        shapes = self.apply(keywords)
        foreign = [keyword for keyword in keywords if not _has_keyword(self._document.draft, keyword)]
        if not foreign:
            return shapes
        # The author means these keywords, but a validator of the declared draft skips them. Satisfy both.
        declared = self.apply({keyword: at for keyword, at in keywords.items() if keyword not in foreign})
        doubt = Doubt(keywords[foreign[0]], "this schema's draft does not have it")
        doubtful = [replace(shape, doubt=doubt) for shape in (*shapes, *declared)]
        return self.algebra.union([*self.algebra.intersect(shapes, declared), *doubtful])

    def apply(self, keywords: Keywords) -> Shapes:
        self._spend(12)
        shapes = self._assertions.shapes(keywords)
        # What narrows comes before what branches, so that branches are cut early.
        for keyword in (*_REFERENCES, "const", "enum", "allOf", "anyOf", *_DEPENDENCIES, "if", "not", "oneOf"):
            if keyword in keywords:
                try:
                    shapes = self._combine(shapes, keywords[keyword], keywords)
                except TooComplex as error:
                    raise keywords[keyword].unenforceable(str(error)) from None
        for keyword in _UNEVALUATED:
            if keyword in keywords:
                shapes = self._unevaluated(shapes, keywords[keyword], keywords)
        return shapes

    def _branches(self, keyword: Place) -> list[Place]:
        if not isinstance(keyword.value, list) or not keyword.value:
            raise keyword.invalid(f"`{keyword.key}` must be a list of one or more schemas")
        return keyword.children()

    def _combine(self, shapes: Shapes, keyword: Place, keywords: Keywords) -> Shapes:
        algebra = self.algebra
        match keyword.key:
            case "const":
                return algebra.intersect(self._read(keyword, literal=True), shapes)
            case "enum":
                self._spend(3 * len(expect(keyword, list, "a list")))
                return algebra.intersect(algebra.union(map(self._literal, keyword.children())), shapes)
            case "allOf":
                for branch in self._branches(keyword):
                    shapes = algebra.intersect(shapes, self._read(branch))
                return shapes
            case "anyOf":
                options = [shape for branch in self._branches(keyword) for shape in self._read(branch)]
                return algebra.intersect(shapes, algebra.union(options))
            case "oneOf":
                return algebra.exactly_one(shapes, [self._read(branch) for branch in self._branches(keyword)], keyword)
            case "not":
                return algebra.subtract(shapes, self._read(keyword), keyword)
            case "if":
                if "then" not in keywords and "else" not in keywords:
                    return shapes
                then, otherwise = (
                    self._read(keywords[k]) if k in keywords else algebra.everything for k in ("then", "else")
                )
                passed = algebra.intersect(algebra.intersect(shapes, self._read(keyword)), then)
                failed = algebra.subtract(algebra.intersect(shapes, otherwise), self._read(keyword), keyword)
                return algebra.union([*passed, *failed])
            case str(name) if name in _DEPENDENCIES:
                for key, place in members(keywords, name).items():
                    shapes = self._depend(shapes, key, place, listed=name == "dependentRequired")
                return shapes
        return algebra.intersect(shapes, self._read(self._document.resolve(keyword)))

    def _depend(self, shapes: Shapes, key: str, place: Place, *, listed: bool) -> Shapes:
        algebra = self.algebra
        needed = [_having(key_list(place))] if listed or isinstance(place.value, list) else self._read(place)
        present = algebra.intersect(algebra.intersect(shapes, [_having([key])]), needed)
        return algebra.union([*self._narrow(shapes, Object({key: NEVER})), *present])

    def _narrow(self, shapes: Shapes, to: Object | Array) -> Shapes:
        """Intersect the shapes of one type, and leave the others."""
        return self.algebra.intersect(shapes, [to if type(s) is type(to) else s for s in self.algebra.everything])

    def _unevaluated(self, shapes: Shapes, keyword: Place, keywords: Keywords) -> Shapes:
        """Split the values by which subschemas they pass; within each part it is known what was evaluated."""
        algebra, regexes, term = self.algebra, self._regexes, self.term(keyword)
        own = {name: place for name, place in keywords.items() if place is not keyword}
        parts = [(shapes, _Evaluated())]
        for condition, evaluated in self._evaluations(own, keyword, algebra.everything):
            if evaluated != _Evaluated():
                passing = [(algebra.intersect(part, condition), seen.plus(evaluated)) for part, seen in parts]
                failing = [(algebra.subtract(part, condition, keyword), seen) for part, seen in parts]
                parts = [(part, seen) for part, seen in passing + failing if part]
        result: list[Shape] = []
        for part, seen in parts:
            if keyword.key == "unevaluatedItems":
                self._spend(seen.items)
                result += part if seen.all_items else self._narrow(part, Array((ANY,) * seen.items, term))
            else:
                unseen = Keyed(regexes.negate(regexes.alt(seen.patterns)), term)
                declared = Declared(patterns=(regexes.anything,))
                result += self._narrow(
                    part, Object(dict.fromkeys(seen.names, ANY), others=(unseen,), declared=declared)
                )
        return algebra.union(result)

    def _evaluations(self, keywords: Keywords, asker: Place, condition: Shapes) -> Iterator[tuple[Shapes, _Evaluated]]:
        """What a schema and its subschemas evaluate, each with the values for which that counts."""
        algebra = self.algebra
        self._spend(25)
        yield condition, self._evaluated(keywords, asker)
        inner = [(place, condition) for place in self.conjuncts(keywords)]
        for keyword in ("anyOf", "oneOf"):
            for branch in self._branches(keywords[keyword]) if keyword in keywords else ():
                inner.append((branch, algebra.intersect(condition, self._read(branch))))
        if test := keywords.get("if"):
            passed = algebra.intersect(condition, self._read(test))
            inner += [(keywords[k], passed) for k in ("if", "then") if k in keywords]
            if "else" in keywords:
                inner.append((keywords["else"], algebra.subtract(condition, self._read(test), test)))
        for key, place in members(keywords, "dependentSchemas").items():
            inner.append((place, algebra.intersect(condition, [_having([key])])))
        for place, within in inner:
            yield from self._evaluations(self.keywords(place), asker, within)

    def _evaluated(self, keywords: Keywords, asker: Place) -> _Evaluated:
        if asker.key == "unevaluatedProperties":
            if "additionalProperties" in keywords or asker.key in keywords:
                return _Evaluated(patterns=(self._regexes.anything,))
            patterns = (self._assertions.pattern(text, asker) for text in members(keywords, "patternProperties"))
            return _Evaluated(tuple(members(keywords, "properties")), tuple(patterns))
        if "contains" in keywords:
            raise asker.unenforceable("it is not supported together with `contains`")
        lists = [keywords[k].value for k in ("prefixItems", "items") if k in keywords]
        lengths = [len(value) for value in lists if isinstance(value, list)]
        to_end = len(lengths) < len(lists) or asker.key in keywords or {"items", "additionalItems"} <= keywords.keys()
        return _Evaluated(items=max(lengths, default=0), all_items=to_end)


def _has_keyword(draft: int, keyword: str) -> bool:
    return draft <= 7 if keyword == "dependencies" else draft >= _FIRST_DRAFT.get(keyword, 0)


def _having(names: list[str]) -> Object:
    return Object(dict.fromkeys(names, ANY), frozenset(names))
