"""Places in a schema document, and the references between them. Nothing outside the document is ever read."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from bonsaiq.grammar.schema.limits import Budget
from bonsaiq.protocol.errors import InvalidRequest

_ONE_SCHEMA_OR_LIST = frozenset(
    "additionalItems additionalProperties allOf anyOf contains contentSchema else if items not oneOf prefixItems "  # noqa: SIM905
    "propertyNames then unevaluatedItems unevaluatedProperties".split()
)
SCHEMAS_BY_NAME = frozenset(
    ("$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties")
)
LATEST_DRAFT = 2020
_DRAFTS = {"draft-04": 4, "draft-05": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_MAX_QUOTED = 200


class Fault(NamedTuple):
    """What to leave out of a schema that is refused: a keyword, a word of `required`, or something of a subschema."""

    place: "Place"
    is_schema: bool = False


class Refusal(InvalidRequest):
    def __init__(self, message: str, *faults: Fault) -> None:
        super().__init__(message)
        self.faults = list(faults)


class Place:
    """A value in the document. There is one Place for each, so places compare by identity."""

    __slots__ = ("_children", "_serials", "base", "key", "parent", "serial", "value")

    def __init__(self, value: Any, parent: "Place | None" = None, key: str | int = "") -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.base: str = parent.base if parent else "https://schema.invalid/"
        self._serials: Iterator[int] = parent._serials if parent else count()
        self.serial: int = next(self._serials)
        self._children: dict[str | int, Place] = {}

    def __getitem__(self, key: str | int) -> "Place":
        if key not in self._children:
            self._children[key] = Place(self.value[key], self, key)
        return self._children[key]

    def children(self) -> list["Place"]:
        return [self[key] for key in (self.value if isinstance(self.value, dict) else range(len(self.value)))]

    @property
    def pointer(self) -> str:
        steps, place = [], self
        while place.parent:
            steps.append(str(place.key)[:_MAX_QUOTED].replace("~", "~0").replace("/", "~1"))
            place = place.parent
        return "/".join(["#", *reversed(steps)])

    def invalid(self, reason: str, *, is_schema: bool = False) -> Refusal:
        return Refusal(f"JSON Schema is invalid at {self.pointer}: {reason}", Fault(self, is_schema))

    def too_complex(self, reason: str, *keywords: str) -> Refusal:
        """For the place of a schema. `keywords` are those of it that are to blame, if that is known."""
        faults = [Fault(self[name]) for name in keywords if isinstance(self.value, dict) and name in self.value]
        message = f"JSON Schema at {self.pointer} cannot be enforced: {reason}"
        return Refusal(message, *(faults or [Fault(self, is_schema=True)]))

    def unenforceable(self, reason: str) -> Refusal:
        """For the place of a keyword."""
        return Refusal(f"JSON Schema keyword `{self.key}` at {self.pointer} cannot be enforced: {reason}", Fault(self))


class Document:
    def __init__(self, schema: Any, budget: Budget) -> None:
        self.root = Place(schema)
        self.draft = self._read_draft()
        self._budget = budget
        self._named: dict[tuple[str, str], Place] = {(self.root.base, ""): self.root}
        self._dynamic_anchors: dict[str, list[Place]] = {}
        self._index()

    def _read_draft(self) -> int:
        name = self.root.value.get("$schema", "") if isinstance(self.root.value, dict) else ""
        if not isinstance(name, str):
            raise self.root["$schema"].invalid("`$schema` must be a string")
        if any(f"draft-0{old}" in name for old in range(4)):
            raise self.root["$schema"].unenforceable("drafts before 4 are not supported")
        return next((draft for mark, draft in _DRAFTS.items() if mark in name), LATEST_DRAFT)

    def _index(self) -> None:
        pending = [self.root]
        while pending:
            place = pending.pop()
            if not isinstance(place.value, dict):
                continue
            self._budget.spend(4)
            self._register(place)
            for keyword, value in place.value.items():
                if isinstance(value, dict) and keyword in _ONE_SCHEMA_OR_LIST:
                    pending.append(place[keyword])
                elif isinstance(value, dict | list) and (keyword in _ONE_SCHEMA_OR_LIST or keyword in SCHEMAS_BY_NAME):
                    pending += reversed(place[keyword].children())

    def _register(self, place: Place) -> None:
        schema = place.value
        id_keyword = "id" if self.draft == 4 else "$id"
        if isinstance(schema.get(id_keyword), str) and not (self.draft <= 7 and "$ref" in schema and place.parent):
            place.base, fragment = self._absolute(place[id_keyword])
            self._named.setdefault((place.base, ""), place)
            self._named.setdefault((place.base, fragment), place)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                self._named.setdefault((place.base, schema[keyword]), place)
        if isinstance(schema.get("$dynamicAnchor"), str):
            self._dynamic_anchors.setdefault(schema["$dynamicAnchor"], []).append(place)
        if schema.get("$recursiveAnchor") is True:
            self._dynamic_anchors.setdefault("", []).append(place)

    def _absolute(self, reference: Place) -> tuple[str, str]:
        address, _, fragment = reference.value.partition("#")
        self._budget.spend(8 + len(fragment) // 4)
        if not address:
            return reference.base, unquote(fragment)
        self._budget.spend(15 + (len(reference.base) + len(address)) // 8)
        try:
            return urljoin(reference.base, address), unquote(fragment)
        except ValueError:
            raise reference.invalid(f"`{reference.key}` must be a URI") from None

    def resolve(self, reference: Place) -> Place:
        """The target of a `$ref`, `$dynamicRef` or `$recursiveRef`."""
        if not isinstance(reference.value, str):
            raise reference.invalid(f"`{reference.key}` must be a string")
        address, fragment = self._absolute(reference)
        quoted = repr(reference.value[:_MAX_QUOTED])
        if (address, "") not in self._named:
            raise reference.unenforceable(f"{quoted} is outside this schema, and references are never fetched")
        if fragment.startswith("/"):
            target = _follow(self._named[address, ""], fragment)
        else:
            target = self._named.get((address, fragment))
        if target is None:
            raise reference.invalid(f"`{reference.key}` points to {quoted}, which does not exist")
        rivals = self._dynamic_anchors.get(fragment, [])
        if reference.key != "$ref" and len(rivals) > 1 and target in rivals:
            raise reference.unenforceable("its target depends on the path by which it is reached")
        return target


def _follow(place: Place, pointer: str) -> Place | None:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(place.value, dict) and key in place.value:
            place = place[key]
        elif isinstance(place.value, list) and key.isdecimal() and len(key) < 9 and int(key) < len(place.value):
            place = place[int(key)]
        else:
            return None
    return place
