"""Union, intersection and difference of shapes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from bonsaiq.grammar.schema.document import Place
from bonsaiq.grammar.schema.limits import MAX_ALTERNATIVES, Budget, TooComplex
from bonsaiq.grammar.schema.numbers import exact
from bonsaiq.grammar.schema.regex import Regexes
from bonsaiq.grammar.schema.shapes import (
    ANY,
    NEVER,
    Array,
    Choice,
    Count,
    Doubt,
    Keyed,
    Number,
    Object,
    Scalar,
    Shape,
    Term,
    Terms,
    Text,
    Witness,
    choice,
    least,
)

# An object can fail another schema in as many ways as that has keys, and the ways multiply over the branches of a
# `oneOf`. We keep this many, those that bar the least first.
_MAX_WAYS_TO_DIFFER = 16
_MAX_LOOKAHEAD = 6

Shapes = Sequence[Shape]
T = TypeVar("T")


class Unavailable(Exception):
    """The shapes of a schema were asked for while it is being read, or too far down."""

    def __init__(self, place: Place) -> None:
        self.place = place


def least_demanding(budget: Budget, items: list[T], split: Callable[[T], tuple[Hashable, set[object]]]) -> list[T]:
    """Drop each item that is like another but demands more. `split` gives what must be alike, and the demands."""
    groups: dict[Hashable, list[tuple[set[object], T]]] = {}
    for item in items:
        likeness, demands = split(item)
        group = groups.setdefault(likeness, [])
        budget.spend(len(group) // 2)
        if not any(other <= demands for other, _ in group):
            group[:] = [*(pair for pair in group if not demands <= pair[0]), (demands, item)]
    return [item for group in groups.values() for _, item in group]


class Algebra:
    def __init__(self, regexes: Regexes, read: Callable[[Term], Shapes]) -> None:
        self._regexes = regexes
        self._spend = regexes.budget.spend
        self._read = read
        self._values: dict[Term, set[Hashable] | None] = {ANY: None, NEVER: set()}
        self._lookahead = 0
        self.terms = Terms(regexes.budget)
        whole: Shapes = (Object(), Array(), Text(regexes.anything), Number())
        self._whole = {type(shape): shape for shape in whole}
        self.everything: Shapes = (*self._whole.values(), choice(True, False, None))

    def union(self, shapes: Iterable[Shape]) -> Shapes:
        values: dict[Doubt | None, dict[Hashable, Scalar]] = {}
        others: dict[Shape, None] = {}
        for shape in shapes:
            if isinstance(shape, Choice):
                self._spend(1 + len(shape.values) // 32)
                values.setdefault(shape.doubt, {}).update(shape.values)
            else:
                self._spend(2 + (len(shape.named) // 8 if isinstance(shape, Object) else 0))
                others[shape] = None
            if len(others) > MAX_ALTERNATIVES:
                raise TooComplex(f"it has more than the limit of {MAX_ALTERNATIVES} alternatives")
        merged: list[Shape] = list(others)
        if len(merged) > 1:
            whole = {kind: shape for kind, shape in self._whole.items() if shape in others}
            merged = [shape for shape in merged if whole.get(type(shape), shape) == shape]
        return merged + [Choice(found, doubt=doubt) for doubt, found in values.items() if found]

    def intersect(self, left: Shapes, right: Shapes) -> Shapes:
        if left is self.everything or right is self.everything:
            return right if left is self.everything else left
        self._spend(2 + len(left) * len(right) // 2)
        return self.union(shape for a in left for b in right if (shape := self._meet(a, b)))

    def subtract(self, left: Shapes, right: Shapes, keyword: Place) -> Shapes:
        result: list[Shape] = []
        for shape in left:
            pieces: Shapes = [shape]
            cut = False
            for removed in right:
                self._spend(len(pieces))
                remaining = [rest for piece in pieces for rest in self._difference(piece, removed, keyword)]
                pieces = remaining if len(remaining) < 2 else self._widest(remaining)
                if isinstance(shape, Object) and len(pieces) > _MAX_WAYS_TO_DIFFER:
                    pieces, cut = pieces[:_MAX_WAYS_TO_DIFFER], True
            result += pieces
            if cut:
                result.append(replace(shape, doubt=Doubt(keyword, "its schemas overlap in too many ways")))
        return self.union(result)

    def _widest(self, shapes: Shapes) -> Shapes:
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        if not objects:
            return self.union(shapes)
        self._spend(sum(3 + len(shape.named) // 4 for shape in objects))
        return least_demanding(
            self._regexes.budget,
            objects,
            lambda s: ((frozenset(s.named.items()), s.others, s.low, s.high, s.doubt), {*s.required, *s.witnesses}),
        )

    def exactly_one(self, within: Shapes, branches: list[Shapes], keyword: Place) -> Shapes:
        # Scalars are counted, so that a list of constants is not compared pair by pair.
        scalars: dict[Hashable, Scalar] = {}
        repeated: dict[Hashable, Scalar] = {}
        owned: list[tuple[int, Shape]] = []
        for index, branch in enumerate(branches):
            for shape in branch:
                if isinstance(shape, Choice) and not shape.doubt:
                    self._spend(len(shape.values) // 4)
                    repeated.update((key, value) for key, value in shape.values.items() if key in scalars)
                    scalars.update(shape.values)
                else:
                    owned.append((index, shape))
        result: list[Shape] = []
        for index, branch in enumerate(branches):
            own = self.intersect(within, branch)
            rivals = [shape for owner, shape in owned if owner != index]
            listed = {key for shape in branch if isinstance(shape, Choice) and not shape.doubt for key in shape.values}
            if all(isinstance(s, Object | Array) or (isinstance(s, Choice) and s.values.keys() <= listed) for s in own):
                rivals.append(Choice(repeated))
            else:
                self._spend(len(scalars) // 4)
                rivals.append(Choice({k: v for k, v in scalars.items() if k in repeated or k not in listed}))
            self._spend(len(owned) // 8)
            result += self.subtract(own, rivals, keyword)
        return self.union(result)

    def value_of(self, shape: Object, name: str) -> Term:
        if name in shape.named:
            return shape.named[name]
        term = ANY
        for keys, other in shape.others:
            self._spend(1)
            if self._regexes.matches(keys, name):
                term = self.terms.both(term, other)
        return term

    def narrowed(self, term: Term, by: Term) -> Term:
        """Both terms. If `by` only excludes what `term` never was, `term` stays itself and keeps sharing its rule."""
        if by is term or by is ANY:
            return term
        if not by.sources and all(self.is_void(self.terms.both(term, excluded)) for excluded in by.excluded):
            return term
        return self.terms.both(term, by)

    def is_void(self, term: Term) -> bool:
        """True only if no value satisfies `term`. It looks a few levels down; `normalise` settles the rest."""
        return self._few_values(term) == set()

    def _few_values(self, term: Term) -> set[Hashable] | None:
        """The keys of all the values of `term`, if they are known and are scalars."""
        if term not in self._values:
            if self._lookahead == _MAX_LOOKAHEAD:
                return None
            self._values[term] = None
            self._lookahead += 1
            try:
                shapes = self._read(term)
                if all(isinstance(shape, Choice) or self.is_empty(shape) for shape in shapes):
                    self._values[term] = {key for shape in shapes if isinstance(shape, Choice) for key in shape.values}
            except Unavailable:
                pass
            finally:
                self._lookahead -= 1
        return self._values[term]

    def is_empty(self, shape: Shape) -> bool:
        if isinstance(shape, Choice):
            return not shape.values
        if isinstance(shape, Number):
            self._spend(10 + 3 * len(shape.members.avoided_steps))
            return shape.members.is_surely_empty()
        if isinstance(shape, Text):
            return not self._regexes.inhabited(shape.language, shape.low, shape.high)
        if shape.high is not None and shape.low > shape.high:
            return True
        both = self.terms.both
        if isinstance(shape, Array):
            items = (*shape.prefix, shape.rest)
            self._spend(len(items) * (1 + len(shape.counts)))
            return any(map(self.is_void, items[: shape.low])) or any(
                count.low and all(self.is_void(both(item, count.term)) for item in items[count.start :])
                for count in shape.counts
            )
        self._spend(1 + len(shape.named) // 4)
        return (
            (shape.high is not None and len(shape.required) > shape.high)
            or any(self.is_void(term) for name, term in shape.named.items() if name in shape.required)
            or any(self._has_no_room(shape, witness) for witness in shape.witnesses)
        )

    def _has_no_room(self, shape: Object, witness: Witness) -> bool:
        """Whether no key of `shape` can be the witness."""
        return len(witness.outside) == len(shape.named) and any(
            keys in (witness.keys, self._regexes.anything) and self.is_void(self.terms.both(term, witness.term))
            for keys, term in shape.others
        )

    def _meet(self, a: Shape, b: Shape) -> Shape | None:
        """None if the two have surely no value in common."""
        if isinstance(b, Choice) and not isinstance(a, Choice):
            a, b = b, a
        doubt, both = a.doubt or b.doubt, self.terms.both
        met: Shape
        if isinstance(a, Choice):
            met = Choice(self._admitted(a, b), doubt=doubt)
        elif type(a) is not type(b):
            return None
        elif a is self._whole[type(a)] or b is self._whole[type(a)]:
            return b if a is self._whole[type(a)] else a
        elif isinstance(a, Number) and isinstance(b, Number):
            met = Number(a.members & b.members, doubt=doubt)
        elif isinstance(a, Text) and isinstance(b, Text):
            language = self._regexes.both(a.language, b.language)
            met = Text(language, max(a.low, b.low), least(a.high, b.high), a.keyword or b.keyword, doubt=doubt)
        elif isinstance(a, Array) and isinstance(b, Array):
            prefix = tuple(both(a.item(i), b.item(i)) for i in range(max(len(a.prefix), len(b.prefix))))
            counts = tuple(dict.fromkeys(a.counts + b.counts))
            low, high = max(a.low, b.low), least(a.high, b.high)
            met = Array(prefix, both(a.rest, b.rest), low, high, counts, a.unique or b.unique, doubt=doubt)
        else:
            assert isinstance(a, Object) and isinstance(b, Object)
            if self._tags_differ(a, b):
                return None
            self._spend(4 + len(a.named) + len(b.named))
            met = Object(
                {name: self.narrowed(self.value_of(a, name), self.value_of(b, name)) for name in a.named | b.named},
                a.required | b.required,
                tuple(dict.fromkeys(a.others + b.others)),
                max(a.low, b.low),
                least(a.high, b.high),
                tuple(dict.fromkeys(a.witnesses + b.witnesses)),
                a.declared.plus(b.declared),
                doubt=doubt,
            )
        self._spend(4)
        return None if self.is_empty(met) else met

    def _tags_differ(self, a: Object, b: Object) -> bool:
        """A short cut for tagged unions, where every pair of branches is compared."""
        self._spend(2 + len(a.named) // 4)
        for name, term in a.named.items():
            if name in b.named and (name in a.required or name in b.required):
                ours = self._few_values(term)
                if ours and (theirs := self._few_values(b.named[name])) and ours.isdisjoint(theirs):
                    return True
        return False

    def _admitted(self, values: Choice, shape: Shape) -> dict[Hashable, Scalar]:
        if isinstance(shape, Choice):
            few, many = sorted((values.values, shape.values), key=len)
            self._spend(len(few) // 4)
            return {key: value for key, value in few.items() if key in many}
        admitted: dict[Hashable, Scalar] = {}
        if isinstance(shape, Text | Number):
            self._spend(len(values.values))
            for key, value in values.values.items():
                if isinstance(shape, Text) and isinstance(value, str):
                    sized = shape.low <= len(value) and (shape.high is None or len(value) <= shape.high)
                    if sized and self._regexes.matches(shape.language, value):
                        admitted[key] = value
                elif isinstance(shape, Number) and isinstance(value, int | float) and not isinstance(value, bool):
                    self._spend(5 + 3 * len(shape.members.avoided_steps))
                    if exact(value) in shape.members:
                        admitted[key] = int(value) if shape.members.integer else value
        return admitted

    def _difference(self, shape: Shape, removed: Shape, keyword: Place) -> list[Shape]:
        if shape.doubt and isinstance(shape, Object | Array):
            return [shape]  # a doubtful shape may be too large
        common = self._meet(shape, removed)
        if common is None:
            return [shape]
        pieces: list[Shape]
        if isinstance(shape, Choice):
            assert isinstance(common, Choice)
            self._spend(len(shape.values) // 4)
            pieces = [replace(shape, values={k: v for k, v in shape.values.items() if k not in common.values})]
        elif isinstance(shape, Number) and isinstance(common, Choice):
            self._spend(30 * len(common.values))
            sets = shape.members.without([exact(v) for v in common.values.values() if isinstance(v, int | float)])
            pieces = [replace(shape, members=members) for members in sets if not members.is_surely_empty()]
        else:
            outside = self._complement(shape, common if isinstance(common, Choice) else removed, keyword)
            pieces = [piece for part in outside if (piece := self._meet(shape, part))]
        return [*pieces, common] if removed.doubt else pieces

    def _complement(self, within: Shape, shape: Shape, keyword: Place) -> Iterator[Shape]:
        """The values of the same type as `within` that are not in `shape`."""
        regexes = self._regexes
        if isinstance(shape, Choice):
            texts = regexes.alt(regexes.text(value) for value in shape.values.values() if isinstance(value, str))
            yield Text(regexes.negate(texts), keyword=keyword)
            return
        if isinstance(shape, Number):
            yield from map(Number, shape.members.complement())
            return
        if isinstance(shape, Text):
            yield Text(regexes.negate(shape.language), keyword=keyword)
        elif isinstance(shape, Array):
            yield from self._other_arrays(shape, keyword)
        else:
            assert isinstance(within, Object)
            yield from self._other_objects(within, shape)
        whole = self._whole[type(shape)]
        assert isinstance(whole, Text | Array | Object)
        if shape.low:
            yield replace(whole, high=shape.low - 1)
        if shape.high is not None:
            yield replace(whole, low=shape.high + 1)

    def _other_arrays(self, shape: Array, keyword: Place) -> Iterator[Array]:
        negate = self.terms.negate
        for index, item in enumerate(shape.prefix):
            yield Array((ANY,) * index + (negate(item),), low=index + 1)
        if shape.rest is NEVER:
            yield Array(low=len(shape.prefix) + 1)
        elif shape.rest is not ANY:
            yield Array(counts=(Count(keyword, len(shape.prefix), negate(shape.rest), 1, None),))
        for count in shape.counts:
            if count.low == 1:
                yield Array((ANY,) * count.start, negate(count.term))
            elif count.low:
                yield Array(counts=(count._replace(low=0, high=count.low - 1),))
            if count.high is not None:
                yield Array(counts=(count._replace(low=count.high + 1, high=None),))
        if shape.unique:
            yield Array(low=2, doubt=Doubt(shape.unique, "a grammar cannot make two items equal"))

    def _other_objects(self, within: Object, shape: Object) -> Iterator[Object]:
        negate = self.terms.negate
        # To lack a key comes before having a wrong value, and best of all is to lack one that `within` never names.
        for name in sorted(shape.named, key=lambda name: (name not in shape.required, name in within.named)):
            wrong = {name: negate(shape.named[name])}
            if name in shape.required:
                yield Object(wrong)
            elif wrong[name] is not NEVER:
                yield Object(wrong, frozenset(wrong))
        for keys, term in shape.others:
            yield Object(dict.fromkeys(shape.named, ANY), witnesses=(Witness(keys, tuple(shape.named), negate(term)),))
        for keys, outside, term in shape.witnesses:
            yield Object(dict.fromkeys(outside, ANY), others=(Keyed(keys, negate(term)),))
