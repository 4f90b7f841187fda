"""Finds the few keywords that leave a schema without a valid value, so that a message can name them."""

import json
from collections.abc import Callable, Iterator

from bonsaiq.grammar.schema.algebra import Shapes
from bonsaiq.grammar.schema.assertions import Keywords
from bonsaiq.grammar.schema.document import Fault, Place, Refusal
from bonsaiq.grammar.schema.form import Members, Rule
from bonsaiq.grammar.schema.reader import Reader

# Their neighbours are read against these, and would forbid more without them.
_CONTEXT = ("properties", "patternProperties", "prefixItems")
_DEMANDS = ("minProperties", "minItems", "minContains")
_MAX_LISTED, _MAX_SHOWN_CHARS = 6, 80


def find_conflict(reader: Reader, place: Place, narrow: Callable[[Shapes], Shapes]) -> list[Place]:
    """Keywords, and words of `required`, that cannot all hold but could if any one went. Empty if there are none.

    `narrow` keeps the shapes of the types that the schema implies.
    """
    schemas = list(_conjunction(reader, place, set()))
    is_typed = any("type" in keywords for keywords in schemas)

    def is_void(parts: list[Place]) -> bool:
        shapes = reader.algebra.everything
        for keywords in schemas:
            shapes = reader.algebra.intersect(shapes, reader.apply(_only(keywords, set(parts))))
        return all(map(reader.algebra.is_empty, shapes if is_typed else narrow(shapes)))

    parts = [part for keywords in schemas for part in _parts(keywords)]
    if not is_void(parts):
        return []
    for part in parts[::-1]:
        if is_void(rest := [other for other in parts if other is not part]):
            parts = rest
    return parts


def unmet_demands(rule: Rule, dead: list[Rule]) -> list[Place]:
    """For a rule that fails only as a whole: words of `required` that lead back to it, or else its lower bounds."""
    schema = rule.place.value if isinstance(rule.place.value, dict) else {}
    objects = [option for option in rule.options if isinstance(option, Members)]
    keys = [member.key for option in objects for member in option.members if member.value in dead]
    words = rule.place["required"].children() if isinstance(schema.get("required"), list) else []
    return [word for word in words if word.value in keys] or [rule.place[name] for name in _DEMANDS if name in schema]


def unsatisfiable(place: Place, conflict: list[Place]) -> Refusal:
    message = f"JSON Schema is unsatisfiable: no value is valid at {place.pointer}"
    if not conflict:
        return Refusal(message, Fault(place, is_schema=True))
    # Most conflicts hold only within one type, which goes without saying.
    others = [part for part in conflict if part.key != "type"]
    causes = " and ".join(map(_quoted, (others if len(others) > 1 else conflict)[:_MAX_LISTED]))
    # What a tool can best do without: a misspelt word, a type that its own values do not have, or the last bound.
    words = [part for part in conflict if isinstance(part.key, int)]
    bounds = [part for part in others if part.key not in ("enum", "const")]
    return Refusal(f"{message}, because of {causes}", Fault((words or bounds or conflict[:1])[-1]))


def _conjunction(reader: Reader, place: Place, seen: set[Place]) -> Iterator[Keywords]:
    """The keywords of each schema that applies through references and `allOf`, less those two."""
    if place not in seen:
        seen.add(place)
        keywords = reader.keywords(place)
        yield {name: at for name, at in keywords.items() if name not in ("$ref", "allOf")}
        for inner in reader.conjuncts(keywords):
            yield from _conjunction(reader, inner, seen)


def _parts(keywords: Keywords) -> Iterator[Place]:
    for name, place in sorted(keywords.items(), key=lambda item: item[0] != "type"):
        if name not in _CONTEXT:
            yield from place.children() if name == "required" else [place]


def _only(keywords: Keywords, parts: set[Place]) -> Keywords:
    kept = {name: place for name, place in keywords.items() if place in parts or name in _CONTEXT}
    if required := keywords.get("required"):
        kept["required"] = Place([word.value for word in required.children() if word in parts])
    return kept


def _quoted(part: Place) -> str:
    value = json.dumps(part.value, ensure_ascii=False)
    shown = value if len(value) <= _MAX_SHOWN_CHARS else value[:_MAX_SHOWN_CHARS] + "..."
    return f"{shown} in `required`" if isinstance(part.key, int) else f"`{part.key}`: {shown}"
