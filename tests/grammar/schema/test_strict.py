"""Strict schemas: keys keep the schema's order, and a model can invent none."""

import json
import random
from contextlib import closing

import pytest

from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.random_schemas import random_schema
from tests.support.schemas import constraint_of, oracle, walk

STEP = {
    "type": "object",
    "properties": {"reasoning": {}, "note": {}, "answer": {}},
    "required": ["answer", "reasoning"],
}
WIDE = {"properties": {f"k{index}": {"type": "integer"} for index in range(300)}}

CASES = {
    "order": (
        STEP,
        ['{"reasoning":1,"answer":2}', '{"reasoning":1,"note":1,"answer":2}'],
        ['{"answer":2,"reasoning":1}', '{"reasoning":1,"answer":2,"note":1}', '{"reasoning":1,"answer":2,"x":1}'],
    ),
    "nested": (
        {"items": {"anyOf": [{"$ref": "#/$defs/step"}, {"type": "null"}]}, "$defs": {"step": STEP}},
        ['[null,{"reasoning":1,"answer":2}]'],
        ['[{"answer":2,"reasoning":1}]', '[{"reasoning":1,"answer":2,"x":1}]'],
    ),
    "other keys that are asked for": (
        STEP | {"additionalProperties": {"type": "null"}},
        ['{"reasoning":1,"answer":2,"x":null,"y":null}'],
        ['{"reasoning":1,"x":null,"answer":2}', '{"reasoning":1,"answer":2,"x":1}'],
    ),
    "a free object": ({"type": "object"}, ['{"b":1,"a":{"c":1}}'], []),
    "distinct items": ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["[2,1]", "[1,2]"], ["[1,1]"]),
    "many optional keys": (WIDE, ["{}", '{"k7":1,"k299":1}'], ['{"k8":1,"k7":1}']),
}


@pytest.mark.parametrize("name", CASES)
def test_strict(name):
    schema, good, bad = CASES[name]
    texts = TextMatcher(schema_source(schema, strict=True).text)
    assert [text for text in good + bad if texts.first_mismatch(text.encode()) is None] == good


@pytest.mark.parametrize("strict", [False, True])
def test_random_walks_end_in_valid_values(strict):
    walks = finished = 0
    for seed in range(100):
        rng = random.Random(seed)
        schema = random_schema(rng, 1 + seed % 3)
        try:
            source = schema_source(schema, strict=strict)
        except InvalidRequest:
            continue
        walks += 3
        with closing(constraint_of(source)) as constraint:
            for text in filter(None, (walk(constraint, rng) for _ in range(3))):
                assert oracle(schema).is_valid(json.loads(text)), (schema, text)
                finished += 1
    assert finished > 0.95 * walks > 100
