"""In a request, an object gets only the keys that its schema names, and a value the type that it speaks of."""

import pytest

from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.schemas import dumps, matcher, oracle

A, B = ({"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab")
OPTIONAL = {"properties": {"a": {}}}

# A schema, values that a reply may hold, and values that are valid too but are never written.
CASES = {
    "keys": (A, [{"a": 1}], [{"a": 1, "x": 1}]),
    "optional keys": (OPTIONAL, [{}, {"a": {"free": 1}}], [{"x": 1}]),
    "any order": ({"allOf": [A, B]}, [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [{"a": 1, "b": 2, "x": 1}]),
    "every depth": (
        {"additionalProperties": {"items": {"$ref": "#/$defs/a"}}, "$defs": {"a": A}},
        [{"x": [{"a": 1}]}],
        [{"x": [{"a": 1, "x": 1}]}, {"x": [1]}, {"x": 1}, 1],
    ),
    "opened": (A | {"additionalProperties": True}, [{"a": 1, "x": 1, "y": 2}], []),
    "opened by a schema": (A | {"additionalProperties": {"type": "null"}}, [{"a": 1, "x": None}], []),
    "opened from outside": ({"allOf": [A], "unevaluatedProperties": True}, [{"a": 1, "x": 1}], []),
    "opened one level only": (
        {"properties": {"in": A}, "additionalProperties": True},
        [{"in": {"a": 1}, "x": 1}],
        [{"in": {"a": 1, "x": 1}}],
    ),
    "a required key is named": (A | {"required": ["a", "z"]}, [{"a": 1, "z": []}], [{"a": 1, "z": 1, "x": 1}]),
    "patterns name keys": (A | {"patternProperties": {"^x-": {}}}, [{"a": 1, "x-y": 1}], [{"a": 1, "y": 1}]),
    "listed names": (A | {"propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 1}], []),
    "a rule for names names none": (A | {"propertyNames": {"maxLength": 9}}, [{"a": 1}], [{"a": 1, "b": 1}]),
    "a free object": ({"type": "object", "required": ["a"]}, [{"a": 1, "x": {"y": 1}}], []),
    "no key is listed": ({"type": "object", "properties": {}}, [{"x": 1}], []),
    "a rival's keys": ({"oneOf": [A, B]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": "text"}, {"a": 1, "x": 1}]),
    "a condition's keys": (
        A | {"if": {"properties": {"a": {"const": 1}}}, "then": B},
        [{"a": 1, "b": 1}, {"a": 2}],
        [{"a": 2, "x": 1}, {"a": 1, "b": 1, "x": 1}],
    ),
    "a negation names nothing": ({"type": "object", "not": A}, [{"x": 1}, {"a": "text", "x": 1}], []),
    "one more key is needed": (A | {"minProperties": 2}, [{"a": 1, "x": 1}], [{"a": 1, "x": 1, "y": 1}]),
    "and only there": (
        {"properties": {"in": A | {"minProperties": 2}}, "required": ["in"]},
        [{"in": {"a": 1, "x": 1}}],
        [{"in": {"a": 1, "x": 1}, "x": 1}],
    ),
    "the way out of a recursion": ({"properties": {"a": {"$ref": "#"}}, "minProperties": 1}, [{"a": {"x": 1}}], []),
    "an object": (OPTIONAL, [{}], [[], "text", 1, None, True]),
    "an array": ({"items": {"type": "integer"}}, [[1]], [{}, "text", 1, None]),
    "a string": ({"pattern": "^a$"}, ["a"], [{}, 1]),
    "a number": ({"minimum": 1, "format": "int32"}, [1], ["text", {}]),
    "an unknown format": ({"format": "int32"}, [1, "text"], []),
    "a stated type wins": ({"type": ["object", "null"], "allOf": [A]}, [{"a": 1}, None], []),
    "or null": ({"anyOf": [A, {"type": "null"}]}, [{"a": 1}, None], ["text", 1, True]),
    "nullable": (A | {"nullable": True}, [{"a": 1}, None], [False]),
    "listed values": ({"minLength": 2, "enum": ["ab", 1]}, ["ab", 1], []),
    "or anything": ({"anyOf": [A, {}]}, ["text", {"x": 1}], []),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_request_leaves_out_the_standard_allows(name):
    schema, kept, left_out = CASES[name]
    in_request, by_standard = matcher(schema, "request"), matcher(schema)
    assert [value for value in kept + left_out if in_request(dumps(value))] == kept
    assert all(oracle(schema).is_valid(value) and by_standard(dumps(value)) for value in kept + left_out)


def test_the_standard_allows_any_number_of_other_keys():
    assert matcher(A)(dumps({"a": 1} | {f"k{index}": 1 for index in range(40)}))


CLOSED = {"properties": {"capital": {}, "country": {}}, "additionalProperties": False}
MISSPELT = CLOSED | {"required": ["country", "captial"]}
WHY_MISSPELT = '`additionalProperties`: false and "captial" in `required`'


@pytest.mark.parametrize(
    ("schema", "place", "causes"),
    [
        (MISSPELT, "#", WHY_MISSPELT),
        (MISSPELT | {"type": "object"}, "#", WHY_MISSPELT),
        ({"items": MISSPELT, "minItems": 1}, "#/items", WHY_MISSPELT),
        ({"allOf": [{"$ref": "#/$defs/a"}, {"required": ["captial"]}], "$defs": {"a": CLOSED}}, "#", WHY_MISSPELT),
        ({"type": "integer", "multipleOf": 1, "minimum": 5, "maximum": 3}, "#", "`minimum`: 5 and `maximum`: 3"),
        (CLOSED | {"minProperties": 3}, "#", "`minProperties`: 3"),
        ({"items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 3}, "#", "`minItems`: 3"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "#", "`minimum`: 1.2 and `maximum`: 1.8"),
        ({"type": "string", "enum": [1, 2]}, "#", '`type`: "string" and `enum`: [1, 2]'),
        ({"properties": {"a": {"enum": []}}, "required": ["a"]}, "#/properties/a", "`enum`: []"),
        ({"properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "#", '"next" in `required`'),
    ],
)
def test_an_unsatisfiable_schema_is_told_which_keywords_and_words_conflict(schema, place, causes):
    with pytest.raises(InvalidRequest) as caught:
        schema_source(schema)
    assert str(caught.value) == f"JSON Schema is unsatisfiable: no value is valid at {place}, because of {causes}"
