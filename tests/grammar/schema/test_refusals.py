"""What is refused, in which words, and at what cost."""

import random
import socket
import tracemalloc

import pytest

from bonsaiq.grammar.schema.compile import lark_source, schema_gbnf, schema_source
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.random_schemas import random_schema, random_value


def refusal(schema, compile_schema=schema_source):
    with pytest.raises(InvalidRequest) as caught:
        compile_schema(schema)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def at_key(schema):
    return {"type": "object", "properties": {"a/b": schema}, "required": ["a/b"]}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"items": {"type": "string"}, "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "not": {"uniqueItems": True}}, "uniqueItems"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"patternProperties": {"(?<=a)b": True}}, "patternProperties"),
        ({"minProperties": 2}, "minProperties"),
        ({"type": "integer", "multipleOf": 999_983}, "multipleOf"),
        ({"type": "string", "format": "email", "pattern": "@localhost$"}, "format"),
        ({"minItems": 10**9}, "minItems"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"type": "text"}, "type"),
        ({"required": True}, "required"),
        ({"minLength": -1}, "minLength"),
        ({"maximum": "3"}, "maximum"),
        ({"multipleOf": 0}, "multipleOf"),
        ({"anyOf": []}, "anyOf"),
        ({"enum": "a"}, "enum"),
        ({"properties": []}, "properties"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(schema, keyword):
    message = refusal(at_key(schema))
    assert f"`{keyword}`" in message and "#/properties/a~1b" in message


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {"type": "integer", "minimum": 1.2, "maximum": 1.8},
        {"type": "string", "pattern": "^(aa)+$", "minLength": 3, "maxLength": 3},
        {"oneOf": [{"type": "null"}, {"const": None}]},
        {"type": "object", "required": ["x"], "additionalProperties": False},
        {"type": "array", "items": {"$ref": "#/properties/a~1b"}, "minItems": 1},
    ],
)
def test_an_unsatisfiable_schema_is_refused(schema):
    message = refusal(at_key(schema))
    assert "unsatisfiable" in message and (schema is False or "#/properties/a~1b" in message)


@pytest.mark.parametrize("schema", [[], "object", None, {"const": float("nan")}, {"const": "\ud800"}, {"$schema": 4}])
def test_what_is_no_schema_is_refused(schema):
    assert refusal(schema).startswith("JSON Schema")


@pytest.mark.parametrize("key", ["schema", "json_schema", "parameters", "input_schema"])
def test_an_envelope_is_not_taken_for_a_schema_of_any_value(key):
    assert f"send only what is under `{key}`" in refusal({"name": "reply", key: {"type": "null"}})
    assert schema_source({"type": "null", key: {"type": "string"}}) == schema_source({"type": "null"})


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert "never fetched" in refusal({"$ref": url})
        assert "never fetched" in refusal({"$id": url, "items": {"$ref": "sibling.json"}})
        schema_source({"$schema": url})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def nested(depth, wrap):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def chain(length, link):
    links = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$defs": links | {str(length): {"properties": {"a": True}}}, "$ref": "#/$defs/0"}


PAST_A_LIMIT = {
    "128 levels": lambda: nested(50_000, lambda schema: {"items": schema}),
    "100,000 values": lambda: {"enum": [0] * 1_000_000},
    "1,000,000 characters": lambda: {"description": "a" * 2_000_000},
    "limit of 32": lambda: nested(40, lambda schema: {"allOf": [schema]}),
    "leads back": lambda: {"anyOf": [{"type": "null"}, {"$ref": "#"}]},
    "chain of rules": lambda: chain(2500, lambda link: {"type": "array", "items": link}),
    "512 alternatives": lambda: {"dependentRequired": {f"a{index}": [f"b{index}"] for index in range(40)}},
    "steps": lambda: {"type": "string", "allOf": [{"pattern": f"^[ab]*{char}[ab]{{24}}$"} for char in "ab"]},
    "steps to compile": lambda: chain(14, lambda link: {"allOf": [link] * 9}) | {"unevaluatedProperties": False},
    "too many anchors": lambda: {"pattern": "^(?=a)" + r"(a|b\b|(?=c)c)" * 14},
    "20,000 characters": lambda: {"pattern": "a" * 30_000},
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_schema_past_a_limit_is_refused(limit):
    assert limit in refusal(PAST_A_LIMIT[limit]())


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["steps", "chain of rules", "512 alternatives"])
def test_a_refusal_takes_little_memory(limit):
    schema = PAST_A_LIMIT[limit]()
    tracemalloc.start()
    try:
        refusal(schema)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "schema",
    [
        nested(60, lambda schema: {"type": "object", "properties": {"a": schema}, "required": ["a"]}),
        {"enum": [f"product number {index}" for index in range(5000)]},
        {"oneOf": [{"const": f"c{index}", "title": "A country"} for index in range(500)]},
        {"oneOf": [at_key({"const": index}) for index in range(100)]},
        {"type": "string", "pattern": "^(a+)+$", "enum": ["a" * 5000 + "!", "a"]},
    ],
    ids=["deep", "enum", "titled constants", "tagged union", "a pattern that backtracks"],
)
def test_large_schemas_that_people_write_are_within_the_limits(schema):
    schema_source(schema)


def test_what_the_matcher_would_refuse_is_refused_first():
    with pytest.raises(InvalidRequest, match="past a limit of the matcher"):
        lark_source("start: missing\n", "grammar")


def test_gbnf_refuses_by_name_what_it_cannot_say():
    schema = at_key({"type": "string", "pattern": "^(ab|c)+$", "maxLength": 9000})
    schema_source(schema)
    assert "`pattern` at #/properties/a~1b/pattern" in refusal(schema, schema_gbnf)


def test_a_damaged_schema_raises_nothing_but_invalid_request():
    rng, refused = random.Random(0), 0
    extra = ["$ref", "$id", "$anchor", "$defs", "$dynamicRef", "$schema", "nullable", "dependencies", "additionalItems"]
    for _ in range(300):
        schema = target = {"allOf": [random_schema(rng, 2)]}
        while (
            inner := [
                v for v in (target.values() if isinstance(target, dict) else target) if v and isinstance(v, dict | list)
            ]
        ) and rng.random() < 0.8:
            target = rng.choice(inner)
        target[rng.choice([*target, rng.choice(extra)] if isinstance(target, dict) else range(len(target)))] = (
            random_value(rng)
        )
        try:
            schema_source(schema)
        except InvalidRequest as error:
            refused += 1
            assert "matcher" not in str(error), schema
    assert refused > 100
