"""Tries every field and block of an SDK's request type, and says what became of each."""

import collections.abc
import functools
import itertools
import types
import typing
from fnmatch import fnmatchcase

import typing_extensions

ABSENT = object()
# Requests offer tools of these names, and their history holds calls with these ids.
NAMES = ["beta", "alpha"]
SAMPLES = {
    str: [*NAMES, '{"n": 1}'],
    bool: [True, False],
    int: [1, 2],
    float: [0.5],
    object: [
        {"type": "function", "name": "alpha"},
        {"properties": {"n": {"type": "integer"}, "m": {}}},
        {"type": "object"},
        {"type": "function", "name": "beta"},
    ],
}


class Refusal(str):
    """The message of a 400."""


def alternatives(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.Annotated):
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    # An SDK also takes its own reply objects, and files, which it turns into what the other alternatives describe.
    is_json = hint in SAMPLES or is_object(hint) or origin in (typing.Literal, dict) or item_hint(hint)
    return [hint] if is_json else []


def is_object(hint):
    return typing_extensions.is_typeddict(hint)


def item_hint(hint):
    origin = typing.get_origin(hint)
    is_list = origin in (list, collections.abc.Iterable) or getattr(origin, "__name__", "") == "SequenceNotStr"
    return typing.get_args(hint)[0] if is_list else None


@functools.cache
def fields_of(hint):
    return typing_extensions.get_type_hints(hint, include_extras=True)


def is_constant(hint):
    return (
        [len(typing.get_args(each)) for each in alternatives(hint) if typing.get_origin(each) is typing.Literal]
        == [1]
        == [len(alternatives(hint))]
    )


def tag_of(hint):
    """The field that tells an object from the others of its union, and the values that it takes."""
    fields = fields_of(hint)
    for name in ("role", "type"):
        if name in fields and all(typing.get_origin(each) is typing.Literal for each in alternatives(fields[name])):
            return name, samples(fields[name])
    return None, [None]


@functools.cache
def samples(hint):
    values = []
    for each in alternatives(hint):
        if is_object(each):
            values += smallest(each)[:2]
        elif item := item_hint(each):
            values += [[value] for value in samples(item)]
        elif typing.get_origin(each) is typing.Literal:
            values += typing.get_args(each)[:8]
        elif typing.get_origin(each) is dict:
            values += (
                SAMPLES[object] if typing.get_args(each)[1] is object else [{"5": samples(typing.get_args(each)[1])[0]}]
            )
        else:
            values += SAMPLES[each]
    return values or SAMPLES[str]


def smallest(hint):
    """Objects with the required fields alone. A `content` or a `schema` is needed even where its type is optional."""
    fields = {
        name: samples(each)
        for name, each in fields_of(hint).items()
        if typing.get_origin(each) is typing.Required or name in ("content", "schema")
    }
    choices = itertools.islice(itertools.product(*fields.values()), 64)
    return [dict(zip(fields, values, strict=True)) for values in choices]


class Walk:
    """`outcome(body)` is all that the server makes of a request, or a Refusal. `listed` has the docs' names."""

    def __init__(self, outcome, listed):
        self._outcome, self._listed = outcome, listed
        self._entered = set()
        # Paths such as `messages.user.content.document.title`.
        self.honoured, self.refused, self.documented, self.ignored = set(), set(), set(), set()

    def fields(self, hint, base, place=lambda body: body, path="", skip=()):
        for name, field_hint in fields_of(hint).items():

            def with_field(value, name=name):
                return place({key: each for key, each in (base | {name: value}).items() if each is not ABSENT})

            # A field that can have one value only says nothing.
            if name not in skip and not (typing.get_origin(field_hint) is typing.Required and is_constant(field_hint)):
                self._field(field_hint, with_field, f"{path}.{name}")

    def _field(self, hint, place, path):
        outcomes = [self._outcome(place(value)) for value in (ABSENT, *samples(hint))]
        accepted = {outcome for outcome in outcomes if not isinstance(outcome, Refusal)}
        name = path.rpartition(".")[2]
        inner = [each for one in alternatives(hint) for each in alternatives(item_hint(one) or one) if is_object(each)]
        if all(isinstance(outcome, Refusal) and name in outcome for outcome in outcomes[1:]):
            self.refused.add(path)
            return
        if len(accepted) > 1:
            self.honoured.add(path)
        elif self._is_listed(path):
            return
        elif not inner:
            is_named = any(isinstance(outcome, Refusal) and name in outcome for outcome in outcomes[1:])
            (self.refused if is_named else self.ignored).add(path)

        for each in alternatives(hint):
            if is_object(each):
                self._object(each, place, path, is_item=False)
            for item in filter(is_object, alternatives(item_hint(each))):
                self._object(item, lambda value: place([] if value is ABSENT else [value]), path, is_item=True)

    def _object(self, hint, place, path, *, is_item):
        tag_name, tags = tag_of(hint)
        for tag in tags:
            here = f"{path}.{tag}" if tag else path
            tried = [base | ({tag_name: tag} if tag else {}) for base in smallest(hint)]
            base = next((base for base in tried if not isinstance(self._outcome(place(base)), Refusal)), None)
            if base is None:
                is_named = here.rpartition(".")[2] in self._outcome(place(tried[0]))
                (self.refused if is_named else self.ignored).add(here)
                continue
            if is_item and tag and self._outcome(place(base)) != self._outcome(place(ABSENT)):
                self.honoured.add(here)
            elif self._is_listed(here):
                continue
            elif is_item and fields_of(hint).keys() == {tag_name}:
                self.ignored.add(here)
            # The same blocks stand in the messages of each role.
            if (key := (hint, path.rpartition(".")[2])) not in self._entered:
                self._entered.add(key)
                self.fields(hint, base, place, here, skip=("type", tag_name))

    def _is_listed(self, path):
        names = {name for name in self._listed if fnmatchcase(path, f"*.{name}")}
        self.documented |= names
        return bool(names)
