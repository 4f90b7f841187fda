"""A tool that is not strict loses only what cannot be enforced."""

import copy
import random

import pytest

from bonsaiq.grammar.schema.compile import lark_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.grammar.schema.lark import print_schema
from bonsaiq.grammar.schema.normalise import normalise
from bonsaiq.grammar.schema.tools import ToolCompiler
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.random_schemas import random_schema, random_value
from tests.support.schemas import dumps

CODE = {"type": "string", "pattern": "^[A-Z]{3}$"}
TAGS = {"type": "array", "items": CODE, "maxItems": 2, "uniqueItems": True}
BACKREFERENCE = r"^(a)\1$"
COSTLY = {"type": "string", "allOf": [{"pattern": f"^[ab]*{char}[ab]{{24}}$"} for char in "ab"]}


def build(schema, budget):
    return print_schema(normalise(schema, budget), "tool")


def matcher(schema, compiler=None):
    sent = copy.deepcopy(schema)
    rules = (compiler or ToolCompiler()).compile(schema, build, strict=False)
    assert schema == sent
    texts = TextMatcher(lark_source("start: tool\n" + rules, "tools").text)
    return lambda value: texts.first_mismatch(dumps(value).encode()) is None


# The schema of a value, what it must then allow, and what it must still refuse.
CASES = {
    "its neighbours stay": (TAGS, [["ABC", "ABC"]], [["abc"], ["ABC"] * 3]),
    "inside an object": (
        {"properties": {"code": CODE, "tags": TAGS}},
        [{"code": "ABC", "tags": []}],
        [{"code": "abc"}, {"other": 1}],
    ),
    "behind a reference": ({"$ref": "#/$defs/tags"}, [["ABC", "ABC"]], [["abc"]]),
    "a pattern": ({"type": "string", "pattern": BACKREFERENCE, "maxLength": 2}, ["aa", "b"], ["abc", 1]),
    "a step": ({"type": "integer", "multipleOf": 999_983, "minimum": 0}, [5], [-5]),
    "a count of keys": ({"additionalProperties": CODE, "minProperties": 3}, [{"a": "ABC"}], [{"a": "abc"}]),
    "an invalid keyword": (CODE | {"required": True, "type": ["string", "object"]}, ["ABC"], ["abc"]),
    "an unknown type": ({"type": "int", "minimum": 3}, [3], [2]),
    "a reference elsewhere": ({"$ref": "other.json", "maxLength": 1}, ["a"], ["ab"]),
    "no schema": ({"properties": {"a": "string", "b": CODE}}, [{"a": 1, "b": "ABC"}], [{"b": "abc"}]),
    "a misspelt word": (
        {"properties": {"a": {}}, "required": ["a", "z"], "additionalProperties": False},
        [{"a": 1}],
        [{}],
    ),
    "values of another type": ({"type": "string", "enum": [1, 2]}, [1], [3]),
    "a pattern for keys": (
        {"properties": {"a": CODE}, "patternProperties": {BACKREFERENCE: {}}, "additionalProperties": False},
        [{"aa": 1}],
        [{"a": "abc"}],
    ),
    "under a negation": ({"type": "string", "maxLength": 2, "not": {"pattern": BACKREFERENCE}}, ["ab"], ["abc"]),
    "a key called not": ({"properties": {"not": TAGS}}, [{"not": ["ABC"]}], [{"not": ["abc"]}]),
    "one of two": ({"oneOf": [{"type": "string", "pattern": BACKREFERENCE}, CODE]}, ["aa", "ABC"], [1]),
    "too much work": (COSTLY, ["c"], [1]),
    "many faults": (
        {"properties": {f"k{index}": copy.deepcopy(TAGS) for index in range(300)}},
        [{"k299": ["ABC", "ABC"]}],
        [{"k299": ["abc"]}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_keyword_at_fault_is_dropped(name):
    value_schema, good, bad = CASES[name]
    schema = {"properties": {"code": CODE, "it": value_schema}, "required": ["it"], "$defs": {"tags": TAGS}}
    with pytest.raises(InvalidRequest):
        ToolCompiler().compile(schema, build, strict=True)
    matches = matcher(schema)
    assert [value for value in good + bad if matches({"it": value, "code": "ABC"})] == good
    assert not matches({"it": good[0], "code": "abc"}) and not matches({"code": "ABC"})


def test_a_call_syntax_may_name_a_keyword_that_it_cannot_say():
    def build_without_counts(schema, budget):
        if "maxProperties" in schema:
            raise normalise(schema, budget).root.place.too_complex("it cannot count", "minProperties", "maxProperties")
        return schema

    schema = {"properties": {"code": CODE}}
    assert ToolCompiler().compile(schema | {"maxProperties": 1}, build_without_counts, strict=False) == schema


def test_tools_share_one_work_limit():
    compiler = ToolCompiler()
    matches = matcher({"properties": {"a": COSTLY, "b": copy.deepcopy(COSTLY), "c": copy.deepcopy(COSTLY)}}, compiler)
    assert matches({"c": "text"}) and not matches({"c": 1})
    assert matcher({"properties": {"code": CODE}}, compiler)({"any": "object"})
    with pytest.raises(InvalidRequest, match="the schemas together"):
        compiler.compile({"properties": {"code": CODE}}, build, strict=True)


def test_a_damaged_schema_always_compiles():
    rng = random.Random(0)
    for _ in range(80):
        damaged = random_schema(rng, 2)
        if isinstance(damaged, dict):
            damaged[rng.choice([*damaged, "$ref", "required", "items", "oneOf"])] = random_value(rng)
        schema = {"properties": {"code": CODE, "it": damaged}, "required": ["code"]}
        matches = matcher(schema)
        assert matches({"code": "ABC"}) and not matches({"code": "abc"}), schema
