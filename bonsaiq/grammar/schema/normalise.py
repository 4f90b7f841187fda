"""From a JSON Schema to its normal form. Shapes become options here, or are narrowed or refused if they cannot."""

import json
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from bonsaiq.grammar.schema.algebra import Shapes, Unavailable, least_demanding
from bonsaiq.grammar.schema.conflict import find_conflict, unmet_demands, unsatisfiable
from bonsaiq.grammar.schema.document import Document, Place, Refusal
from bonsaiq.grammar.schema.form import (
    Containing,
    Form,
    Items,
    Literals,
    Member,
    Members,
    Numeral,
    Option,
    Rule,
    String,
    Subset,
)
from bonsaiq.grammar.schema.intent import ImpliedTypes, close_objects
from bonsaiq.grammar.schema.limits import MAX_COMBINATOR_DEPTH, MAX_STEPS, Budget, TooComplex, check_json
from bonsaiq.grammar.schema.numbers import NumberSet, numerals
from bonsaiq.grammar.schema.prune import prune
from bonsaiq.grammar.schema.reader import Reader
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.grammar.schema.shapes import (
    ANY,
    Array,
    Choice,
    Doubt,
    Number,
    Object,
    Scalar,
    Shape,
    Source,
    Term,
    Text,
    Witness,
    least,
)
from bonsaiq.protocol.errors import InvalidRequest

_MAX_LISTED = 256  # keys or integers that are spelled out one by one, so that none repeats
_MAX_WITNESS_CHOICES = 16


def normalise(
    schema: object, budget: Budget | None = None, *, strict: bool = False, closed: bool = True, typed: bool = True
) -> Form:
    """Raises InvalidRequest if `schema` is invalid, unsatisfiable, past a limit or not enforceable.

    Schemas that share a `budget` have one work limit between them. `closed` and `typed` are the two narrowings of
    `intent`; without both, the schema is read by the standard alone.
    """
    check_json(schema)
    regexes = Regexes(budget or Budget())
    try:
        root, rules = _Normaliser(Document(schema, regexes.budget), regexes, typed).run()
        if closed:
            close_objects(rules, regexes, strict=strict)
    except TooComplex as error:
        raise InvalidRequest(f"JSON Schema is too complex: {error}") from None
    return Form(root, regexes, strict)


def json_text(value: Scalar) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Slot(NamedTuple):
    key: str | Regex
    term: Term
    required: bool


class _Normaliser:
    def __init__(self, document: Document, regexes: Regexes, typed: bool) -> None:
        self._root = document.root
        self._regexes = regexes
        self._spend = regexes.budget.spend
        self._reader = Reader(document, regexes)
        self._types = ImpliedTypes(self._reader) if typed else None
        self._algebra = self._reader.algebra
        self._terms = self._algebra.terms
        self._rules: dict[Term, Rule] = {}
        self._pending: deque[Term] = deque()
        self._numerals: dict[NumberSet, Regex] = {}
        self._of_object: dict[Object, list[Option]] = {}
        # Why a rule may have fewer values than its schema.
        self._doubts: dict[Rule, Doubt] = {}

    def run(self) -> tuple[Rule, list[Rule]]:
        """The root's rule and all rules. A refusal words the first fault, and lists the others too."""
        self._reader.refuse_wrapper()
        root = self._rule(self._reader.term(self._root))
        refusals: list[Refusal] = []
        while self._pending and self._regexes.budget.steps <= MAX_STEPS:
            try:
                self._fill(self._pending.popleft())
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals:
            raise Refusal(str(refusals[0]), *dict.fromkeys(fault for refusal in refusals for fault in refusal.faults))
        self._spend(0)  # in case the loop ended for lack of steps
        rules = list(self._rules.values())
        if culprits := prune(rules, root):
            raise self._unsatisfiable(culprits)
        return root, rules

    def _fill(self, term: Term) -> None:
        rule = self._rules[term]
        try:
            for shape in self._intended(self._reader.shapes(term), term.sources):
                if shape.doubt:
                    self._doubts.setdefault(rule, shape.doubt)
                else:
                    rule.options += self._options(shape, rule)
            if len(rule.options) > 1:
                rule.options = least_demanding(self._regexes.budget, rule.options, _option_demands)
        except TooComplex as error:
            raise rule.place.too_complex(str(error)) from None
        except Unavailable as error:
            raise error.place.too_complex(
                "its `$ref`, `allOf`, `anyOf` or `oneOf` leads back to it without entering a property or an item, "
                f"or they are nested deeper than the limit of {MAX_COMBINATOR_DEPTH}",
                *("$ref", "allOf", "anyOf", "oneOf"),
            ) from None

    def _intended(self, shapes: Shapes, sources: Sequence[Source]) -> Shapes:
        return self._types.narrow(shapes, sources) if self._types else shapes

    def _unsatisfiable(self, culprits: list[Rule]) -> Refusal:
        for rule in reversed(culprits):
            if doubt := self._doubts.get(rule):
                return doubt.keyword.unenforceable(doubt.reason)
        rule = next((rule for rule in reversed(culprits) if rule.place is not self._root), culprits[0])
        try:
            conflict = find_conflict(
                self._reader, rule.place, lambda shapes: self._intended(shapes, [Source(rule.place)])
            )
        except (TooComplex, Unavailable, Refusal):  # the search is only for a better message
            conflict = []
        return unsatisfiable(rule.place, conflict or unmet_demands(rule, culprits))

    def _rule(self, term: Term) -> Rule:
        if term not in self._rules:
            self._spend(10)
            place = self._reader.place(term)
            self._rules[term] = Rule("value" if term is ANY else _name(place), place)
            self._pending.append(term)
        return self._rules[term]

    def _options(self, shape: Shape, rule: Rule) -> list[Option]:
        if isinstance(shape, Choice):
            self._spend(sum(4 + len(str(value)) // 64 for value in shape.values.values()))
            whole = [
                str(int(v)) for v in shape.values.values() if isinstance(v, float) and v % 1 == 0 and abs(v) < 1e15
            ]
            return [Literals((*map(json_text, shape.values.values()), *whole))]
        if isinstance(shape, Number):
            if shape.members not in self._numerals:
                self._numerals[shape.members] = self._spell(shape.members, rule)
            spelling = self._numerals[shape.members]
            return [Numeral(spelling)] if self._regexes.inhabited(spelling) else []
        if isinstance(shape, Text):
            if not self._regexes.inhabited(shape.language, shape.low, shape.high):
                return []
            return [String(self._regexes.sized(shape.language, shape.low, shape.high), shape.keyword)]
        if isinstance(shape, Array):
            return [self._array(shape, rule)]
        if shape not in self._of_object:
            self._of_object[shape] = self._objects(shape, rule)
        return self._of_object[shape]

    def _spell(self, numbers: NumberSet, rule: Rule) -> Regex:
        try:
            return numerals(self._regexes, numbers)
        except TooComplex as error:
            if numbers.step in (None, 1) or "multipleOf" in str(error):
                raise
            raise rule.place.too_complex(f"with its `multipleOf`, {error}", "multipleOf") from None

    def _array(self, shape: Array, rule: Rule) -> Option:
        both, negate, is_void = self._terms.both, self._terms.negate, self._algebra.is_void
        if (
            shape.unique
            and (shape.high is None or shape.high > 1)
            and (len(shape.prefix) > 1 or not is_void(shape.rest))
        ):
            return self._subset(shape, shape.unique)
        if len(shape.counts) == 1 and not shape.prefix:
            _, _, term, low, high = shape.counts[0]
            hit, miss = both(shape.rest, term), both(shape.rest, negate(term))
            if is_void(miss):
                return Items((), self._rule(shape.rest), max(low, shape.low), least(high, shape.high))
            if shape.low <= low and shape.high is None:
                return Containing(self._rule(hit), self._rule(miss), low, high)
        shape = self._hits_first(shape, rule)
        self._spend(len(shape.prefix))
        return Items(tuple(map(self._rule, shape.prefix)), self._rule(shape.rest), shape.low, shape.high)

    def _hits_first(self, shape: Array, rule: Rule) -> Array:
        """Narrow an array so that what it must contain stands at the first places that can hold it."""
        both = self._terms.both
        items, rest, size = list(shape.prefix), shape.rest, shape.low
        for keyword, start, term, low, high in shape.counts:
            self._doubts.setdefault(rule, Doubt(keyword, "it is only met by items at the start of this array"))
            self._spend(len(items) + start + low)
            items += [rest] * (start - len(items))
            miss = ANY if high is None else self._terms.negate(term)
            for index in range(start, len(items)):
                hit = low > 0 and not self._algebra.is_void(both(items[index], term))
                items[index] = both(items[index], term if hit else miss)
                if hit:
                    low, size = low - 1, max(size, index + 1)
            if low:
                items += [both(rest, term)] * low
                size = max(size, len(items))
            rest = both(rest, miss)
        if any(count.high is not None and count.high < count.low for count in shape.counts):
            return Array(low=1, high=0)
        return Array(tuple(items), rest, size, shape.high)

    def _subset(self, shape: Array, keyword: Place) -> Subset:
        if shape.prefix or shape.counts:
            raise keyword.unenforceable("it is not supported together with `prefixItems` or `contains`")
        values: dict[object, str] = {}
        for item in self._reader.shapes(shape.rest):
            if isinstance(item, Choice) and not item.doubt:
                values.update((key, json_text(value)) for key, value in item.values.items())
            elif isinstance(item, Number) and (integers := item.members.integers(_MAX_LISTED)) is not None:
                values.update((value, str(value)) for value in integers if not item.doubt)
            elif not item.doubt:
                raise keyword.unenforceable(
                    "a grammar can keep items distinct only if they come from an enum or a small range of integers"
                )
        self._spend(8 * len(values))
        return Subset(tuple(values.values()), shape.low, shape.high)

    def _objects(self, shape: Object, rule: Rule) -> list[Option]:
        slots = [_Slot(name, term, name in shape.required) for name, term in shape.named.items()]
        variants = [slots + list(self._unnamed(shape))]
        for witness in shape.witnesses:
            choices = [chosen for variant in variants for chosen in self._witnessed(variant, witness)]
            variants = least_demanding(self._regexes.budget, choices, _slot_demands)[:_MAX_WITNESS_CHOICES]
        options: list[Option] = []
        for variant in variants:
            self._spend(8 * len(variant))
            # A grammar cannot keep free keys distinct, so each kind counts once towards the minimum.
            if shape.low > len(variant) and not all(isinstance(slot.key, str) for slot in variant):
                raise rule.place.too_complex(
                    f"`minProperties` asks for {shape.low} distinct keys, and only declared keys can be kept so",
                    "minProperties",
                )
            members = tuple(Member(slot.key, self._rule(slot.term), slot.required) for slot in variant)
            names = tuple(slot.key for slot in variant if isinstance(slot.key, str))
            options.append(Members(members, names, shape.low, shape.high, shape.declared))
        return options

    def _unnamed(self, shape: Object) -> Iterator[_Slot]:
        """Split the keys that are not named into classes that each have one term."""
        regexes = self._regexes
        classes = [(regexes.anything, ANY)]
        for keys, term in shape.others:
            inside = [(regexes.both(old, keys), self._terms.both(value, term)) for old, value in classes]
            outside = [(regexes.both(old, regexes.negate(keys)), value) for old, value in classes]
            classes = [(k, v) for k, v in inside + outside if not self._algebra.is_void(v) and regexes.inhabited(k)]
        for keys, term in classes:
            if (words := regexes.words(keys, _MAX_LISTED + len(shape.named))) is not None:
                yield from (_Slot(word, term, False) for word in words if word not in shape.named)
            elif regexes.holds_more_than(keys, shape.named):
                yield _Slot(keys, term, False)

    def _witnessed(self, slots: list[_Slot], witness: Witness) -> Iterator[list[_Slot]]:
        """Each way to make one slot the witness. A class is narrowed whole, so a repeated key cannot undo it."""
        regexes, outside = self._regexes, set(witness.outside)
        names = [slot.key for slot in slots if isinstance(slot.key, str)]
        for index, (key, term, required) in reversed(list(enumerate(slots))):
            if key in outside or self._algebra.is_void(term := self._algebra.narrowed(term, witness.term)):
                continue
            self._spend(len(slots))
            if isinstance(key, str):
                chosen = [_Slot(key, term, True)] if regexes.matches(witness.keys, key) else []
            else:
                inside, rest = regexes.both(key, witness.keys), regexes.both(key, regexes.negate(witness.keys))
                chosen = [_Slot(inside, term, True)] if regexes.holds_more_than(inside, names) else []
                if chosen and not required and regexes.holds_more_than(rest, names):
                    chosen.append(slots[index]._replace(key=rest))
            if chosen:
                yield slots[:index] + chosen + slots[index + 1 :]


def _slot_demands(slots: list[_Slot]) -> tuple[Hashable, set[object]]:
    return frozenset(slot[:2] for slot in slots), {slot.key for slot in slots if slot.required}


def _option_demands(option: Option) -> tuple[Hashable, set[object]]:
    if not isinstance(option, Members):
        return option, set()
    values = frozenset((member.key, member.value) for member in option.members)
    required: set[object] = {member.key for member in option.members if member.required}
    return (values, option.low, option.high, option.declared), required


def _name(place: Place) -> str:
    if place.parent is None:
        return "root"
    if place.parent.key in ("properties", "$defs", "definitions"):
        return str(place.key)
    suffix = {"items": "item", "additionalProperties": "value"}.get(str(place.key))
    return f"{_name(place.parent)}-{suffix}" if suffix else _name(place.parent)
