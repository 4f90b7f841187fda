"""Compiles the schemas of a request's tools. One that is not strict loses only what cannot be enforced."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from bonsaiq.grammar.schema.document import SCHEMAS_BY_NAME, Fault, Place, Refusal
from bonsaiq.grammar.schema.limits import MAX_STEPS, Budget, TooComplex
from bonsaiq.grammar.schema.reader import KEYWORDS
from bonsaiq.protocol.errors import InvalidRequest

T = TypeVar("T")
Schema = dict[str, Any]

# For all tools of a request together. Each attempt has the limit of one schema too.
MAX_TOTAL_STEPS = 2 * MAX_STEPS
_STEPS_PER_ATTEMPT, _CHARACTERS_PER_STEP = 100, 16

# The keywords that give a value its shape.
_PLAIN = ("type", "enum", "const", "required", "nullable", "$ref")
_NAMED_PARTS = ("properties", "$defs", "definitions")
_PARTS = ("items", "additionalProperties")
_FINER = KEYWORDS.difference(_PLAIN, _NAMED_PARTS, _PARTS, ("anyOf", "oneOf", "allOf"))


class ToolCompiler:
    """One for each request, since its tools share a work limit."""

    def __init__(self) -> None:
        self._steps = 0

    def compile(self, schema: Schema, build: Callable[[Schema, Budget], T], *, strict: bool) -> T:
        """`build` turns a schema into a grammar or raises InvalidRequest, which only a strict schema passes on."""
        if self._steps <= MAX_TOTAL_STEPS:
            if strict:
                return self._attempt(schema, build)
            with contextlib.suppress(InvalidRequest):
                return self._enforce_most(schema, build)
        elif strict:
            raise InvalidRequest(f"the schemas together take more than {MAX_TOTAL_STEPS:,} steps to compile")
        return build({"type": "object"}, Budget())

    def _enforce_most(self, schema: Schema, build: Callable[[Schema, Budget], T]) -> T:
        text = json.dumps(schema)
        schema = json.loads(text)  # a copy, which is mended in place
        while self._steps <= MAX_TOTAL_STEPS:
            try:
                return self._attempt(schema, build)
            except InvalidRequest as error:
                self._steps += len(text) // _CHARACTERS_PER_STEP
                faults = error.faults if isinstance(error, Refusal) else [Fault(Place(schema), is_schema=True)]
            if not sum(map(_mend, faults)):
                break
        return self._attempt(_outline(schema), build)

    def _attempt(self, schema: Schema, build: Callable[[Schema, Budget], T]) -> T:
        budget = Budget()
        try:
            return build(schema, budget)
        except (TooComplex, RecursionError) as error:
            raise InvalidRequest(f"its schema is too complex: {error}") from None
        finally:
            self._steps += budget.steps + _STEPS_PER_ATTEMPT


def _mend(fault: Fault) -> bool:
    """Takes the fault out of its document. False if that changed nothing."""
    place = fault.place
    for keyword in _keywords_above(place):
        assert keyword.parent
        # Inside these, to allow more would be to forbid more.
        if keyword.key in ("not", "if"):
            return _remove(keyword)
        if keyword.key == "oneOf" and _remove(keyword):
            keyword.parent.value.setdefault("anyOf", keyword.value)
            return True
    if not fault.is_schema:
        return _remove(place)
    schema = place.value
    if isinstance(schema, dict) and (finer := _FINER.intersection(schema)):
        return any([_remove(place[name]) for name in finer])  # noqa: C419 (all of them must go)
    if place.parent is None:
        return False
    outline = _outline(schema)
    place.parent.value[place.key] = {} if outline == schema else outline
    return bool(schema != {})


def _remove(place: Place) -> bool:
    assert place.parent
    holder = place.parent.value
    if isinstance(holder, list):
        holder[:] = [word for word in holder if word != place.value]
    elif place.key not in holder:
        return False
    else:
        del holder[place.key]
        # What the keyword spoke of must not fall to a neighbour.
        if place.key == "patternProperties":
            holder["additionalProperties"] = True
        elif place.key == "prefixItems":
            holder.pop("items", None)
    return True


def _keywords_above(place: Place) -> list[Place]:
    """The keywords on the way from the root to `place`, which a property's name may look like."""
    path = []
    while place.parent:
        path.append(place)
        place = place.parent
    keywords: list[Place] = []
    for step in reversed(path):
        if not (keywords and keywords[-1] is step.parent and keywords[-1].key in SCHEMAS_BY_NAME):
            keywords.append(step)
    return keywords


def _outline(schema: Any) -> Schema:
    """The schema with only the keywords that give a value its shape, at every depth."""
    if not isinstance(schema, dict):
        return {}
    outline = {key: schema[key] for key in _PLAIN if key in schema}
    for key in _NAMED_PARTS:
        if isinstance(schema.get(key), dict):
            outline[key] = {name: _outline(part) for name, part in schema[key].items()}
    outline |= {key: _outline(schema[key]) for key in _PARTS if schema.get(key, False) is not False}
    for key, source in (("allOf", "allOf"), ("anyOf", "oneOf"), ("anyOf", "anyOf")):
        if isinstance(schema.get(source), list):
            outline[key] = [_outline(branch) for branch in schema[source]]
    return outline
