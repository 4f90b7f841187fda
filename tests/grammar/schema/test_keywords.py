"""Each keyword, by texts that must match and texts that must not."""

import pytest

from bonsaiq.grammar.schema.compile import schema_source
from tests.support.schemas import PRINTERS, dumps, matcher

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


CASES = {
    "nullable": ({**STRING, "nullable": True}, ['"a"', "null"], ["1"]),
    "draft 4 bounds": ({**DRAFT_4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1", "2.0"]),
    "draft 4 skips the siblings of a reference": (
        {**DRAFT_4, "definitions": {"n": INTEGER}, "items": {"$ref": "#/definitions/n", "maximum": 1}},
        ["[5]"],
        ['["a"]'],
    ),
    "later drafts apply them": ({"$defs": {"n": INTEGER}, "$ref": "#/$defs/n", "maximum": 1}, ["1"], ["5"]),
    "a keyword from a later draft still binds": ({**DRAFT_4, "const": 3}, ["3"], ["4"]),
    "but cannot tell branches apart": (
        {**DRAFT_4, "oneOf": [{**INTEGER, "const": 3}, {"enum": [4, "a"]}]},
        ["3"],
        ["4"],
    ),
    "anchors and ids": (
        {"$id": "urn:x", "$defs": {"a": {"$anchor": "n", **INTEGER}, "b": {"$id": "urn:s", **STRING}}}
        | {"type": "array", "prefixItems": [{"$ref": "#n"}, {"$ref": "urn:s"}]},
        ['[1, "a"]'],
        ['["a"]', "[1, 1]"],
    ),
    "recursion": (record("a", a=INTEGER, b={"$ref": "#"}), ['{"a":1,"b":{"a":2}}'], ['{"a":1,"b":{}}']),
    "old tuples": ({"items": [INTEGER], "additionalItems": False}, ["[]", "[1]"], ["[1,1]", '["a"]']),
    "oneOf takes out the overlap": ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, ["1", "2.5"], ["3", "3.0"]),
    "oneOf by required keys": (
        record(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"b":1}'],
    ),
    "oneOf by formats": (
        {**STRING, "oneOf": [{"format": "ipv4"}, {"format": "hostname"}]},
        ['"example.org"'],
        ['"1.2.3.4"'],
    ),
    "oneOf of maps": (
        {"type": "object", "oneOf": [{"additionalProperties": STRING}, {"additionalProperties": INTEGER}]},
        ['{"a":"x","b":"y"}', '{"a":1}'],
        ["{}", '{"a":1,"b":"y"}'],
    ),
    "not": (
        {**STRING, "not": {"enum": ["a", "\n"]}},
        ['"b"', '"aa"', '""'],
        ['"a"', r'"\u0061"', r'"\n"', r'"\u000a"'],
    ),
    "conditions": (
        {**INTEGER, "if": {"minimum": 10}, "then": {"multipleOf": 5}, "else": {"minimum": 8}},
        ["8", "15"],
        ["7", "11"],
    ),
    "dependencies": (
        record(a=INTEGER, b=INTEGER) | {"dependencies": {"a": ["b"]}},
        ["{}", '{"b":1}', '{"a":1,"b":1}'],
        ['{"a":1}'],
    ),
    "counted keys": (
        record("a", a=True, b=True, c=True, d=True) | {"minProperties": 2, "maxProperties": 3},
        ['{"a":1,"c":1}', '{"a":1,"b":1,"d":1}'],
        ['{"a":1}', '{"b":1,"c":1}', '{"a":1,"b":1,"c":1,"d":1}', '{"a":1,"b":1,"c":1,"z":1}', '{"a":1,"a":1}'],
    ),
    "a counted map": (
        {"type": "object", "minProperties": 1, "maxProperties": 2},
        ['{"a":1}', '{"a":1,"b":1}'],
        ["{}", '{"a":1,"b":1,"c":1}'],
    ),
    "another spelling of a declared key is not a free key": (
        record(a=INTEGER) | {"additionalProperties": STRING},
        ['{"a":1,"ab":"x"}'],
        ['{"a":"x"}', r'{"a":1,"\u0061":"x"}'],
    ),
    "overlapping key patterns": (
        {"patternProperties": {"^a": INTEGER, "b$": {"maximum": 3}}, "additionalProperties": False},
        ['{"ab":3}', '{"a":9}', '{"b":"x"}'],
        ['{"ab":9}', '{"ab":"x"}', '{"c":1}'],
    ),
    "keys from an enum": ({"propertyNames": {"enum": ["a", "b"]}}, ['{"a":1,"b":1}'], ['{"c":1}', '{"a":1,"a":1}']),
    "unevaluatedProperties": (
        {"allOf": [record(a=INTEGER)], "properties": {"b": STRING}, "unevaluatedProperties": False},
        ['{"a":1}', '{"b":"x"}'],
        ['{"c":1}'],
    ),
    "contains": ({"items": INTEGER, "contains": {"const": 7}, "maxContains": 1}, ["[1,7,2]"], ["[]", "[1]", "[7,7]"]),
    "uniqueItems over an enum": (
        {"items": {"enum": ["a", "b", 1]}, "uniqueItems": True, "minItems": 1, "maxItems": 2},
        ['["a",1]', '["b"]'],
        ["[]", '["a","a"]', '["a","b",1]'],
    ),
    "length counts characters": (
        {"minLength": 2, "maxLength": 2},
        ['"é😀"', r'"\n\ud83d\ude00"', r'"\u00e9\/"'],
        ['"é"', r'"\ud83d\ude00"', r'"a\ud83d"', '"abc"', '"a\n"'],
    ),
    "large lengths are exact": (
        {"minLength": 2001, "maxLength": 4500},
        [dumps("a" * size) for size in (2001, 3000, 4001, 4500)],
        [dumps("a" * size) for size in (2000, 4501)],
    ),
    "large arrays are exact": ({"items": INTEGER, "maxItems": 2500}, [dumps([0] * 2500)], [dumps([0] * 2501)]),
    "a pattern is a search, and is escaped": ({"pattern": r'"\\\t'}, [dumps('a"\\\tb')], ['"a"', '""\\\t"']),
    "an exclusive bound holds after rounding": (
        {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
        ["0.5", "0.00001", "0.9999999999999999"],
        ["0", "0.0", "1", "0.99999999999999999", "-0.5"],
    ),
    "exponents stay in range": ({"minimum": 0, "maximum": 500}, ["1e-05", "2.5E1"], ["6e2", "1e3"]),
    "avoided steps": ({"type": "number", "not": {"multipleOf": 3}}, ["-7", "3.5", "10"], ["0", "-6", "3.0", "111"]),
    "decimal steps": ({"multipleOf": 0.05, "maximum": 2}, ["0.15", "2", "-1.5"], ["0.12", "2.05"]),
    "digits end": ({"type": "number"}, ["9" * 20, "0." + "3" * 20], ["9" * 21, "0." + "3" * 21, "1e999", "01"]),
    "white space is bounded": (
        {"type": "array"},
        [dumps([1, {"a": [2]}], indent=4), "[ ]"],
        ["[" + " " * 9 + "]", "[\n\n\n]", "[\n" + " " * 41 + "]", "[] ", " []"],
    ),
    "dates": ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
    "an unknown format is an annotation": ({**STRING, "format": "colour"}, ['"any"'], ["1"]),
    "names that are grammar syntax": (
        record(["root", 'ws"\\/\n', "%json"], root=record(), **{'ws"\\/\n': {"const": '" | /.*/\x7f'}}),
        [dumps({"root": {}, 'ws"\\/\n': '" | /.*/\x7f', "%json": 1})],
        [dumps({"root": {}, 'ws"\\/\n': "a", "%json": 1})],
    ),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("name", CASES)
def test_keyword(name, printer):
    schema, good, bad = CASES[name]
    matches = matcher(schema, printer)
    assert [text for text in good if not matches(text)] == []
    assert [text for text in bad if matches(text)] == []


def test_keys_come_in_any_order_and_once():
    matches = matcher(record("ab", a=INTEGER, b=INTEGER, c=INTEGER))
    assert matches('{"c":1,"b":1,"a":1}') and matches('{"b":1,"a":1,"x":1,"y":1,"c":1}')
    assert not matches('{"a":1,"b":1,"a":1}') and not matches('{"a":1,"b":1,"c":1,"x":1,"c":1}')


def test_undeclared_keys_wait_for_the_required_ones():
    assert not matcher(record("a", a=INTEGER))('{"x":1,"a":1}')


@pytest.mark.parametrize("required", [0, 3, 90])
def test_an_object_with_more_keys_than_bits(required):
    names = [f"k{index}" for index in range(100)]
    matches = matcher(record(names[:required], **dict.fromkeys(names, INTEGER)))

    def has(keys):
        return matches("{" + ",".join(f'"{key}":1' for key in keys) + "}")

    assert has(names) and has(names[49::-1] + names[50:]) and has(names[70:] + names[:50]) == (required < 50)
    for index in (1, 60, 80, 99):
        assert not has([*names, names[index]]) and not has(names[: index + 1] + names[index:])
        assert has(names[:index] + names[index + 1 :]) == (index >= required)


def with_other_keys(count):
    return dumps({"a": 1} | {f"k{index}": index for index in range(count)})


def test_a_long_map_does_not_exhaust_the_matcher():
    assert matcher(record(a=INTEGER) | {"additionalProperties": True})(with_other_keys(5000))


@pytest.mark.parametrize(("low", "high", "step"), [(-37, 1204, 1), (5, 999, 7), (-1000, -10, 12), (0, 1100, 250)])
def test_integer_ranges_are_exact(low, high, step):
    matches = matcher({**INTEGER, "minimum": low, "maximum": high, "multipleOf": step})
    span = range(low - 30, high + 30)
    assert [n for n in span if matches(str(n))] == [n for n in span if low <= n <= high and n % step == 0]


@pytest.mark.parametrize(("low", "high"), [(-1.25, 0.5), (0.07, 10.01), (-3, -2.995)])
def test_decimal_ranges_are_exact(low, high):
    matches = matcher({"minimum": low, "exclusiveMaximum": high})
    span = [n / 200 for n in range(int(low * 200) - 9, int(high * 200) + 9)]
    assert [x for x in span if matches(str(x))] == [x for x in span if low <= x < high]


def test_an_avoided_step_never_reaches_llguidance_as_a_negation():
    """One mask of that took over a minute."""
    assert "~" not in schema_source({**INTEGER, "maximum": -1, "not": {"multipleOf": 3}}).text
