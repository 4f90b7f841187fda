"""The grammar of tool calls and their parser: what one admits, the other reads as valid arguments."""

import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.api.chat.formats import hermes as hermes_markup
from bonsaiq.api.chat.formats import qwen
from bonsaiq.api.chat.formats.known import CALL_SYNTAXES
from bonsaiq.api.chat.tools.grammar import call_grammar
from bonsaiq.api.chat.tools.offer import Tool, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import CallParser
from bonsaiq.api.chat.tools.patterns import Spelling
from bonsaiq.grammar.schema.engine import TextMatcher, make_matcher, make_vocabulary
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.served import IM_END, REFERENCE, served

XML, JSON = qwen.CALLS, hermes_markup.CALLS
WEATHER = Tool.parse(REFERENCE[6]["request"]["tools"][0]["function"])
EDIT_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^/[a-z/]{1,8}$"},
        "text": {"type": "string"},
        "mode": {"enum": ["add", "1", 2, None]},
        "line": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 5}]},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
    },
    "required": ["text", "path"],
    "$defs": {"span": {"type": "object", "properties": {"at": {"type": "boolean"}}, "additionalProperties": False}},
}
EDIT = Tool(name="edit", parameters=EDIT_SCHEMA)
NOW = Tool(name="now")
NOTE = Tool(name="note", parameters={"type": "object", "additionalProperties": {"type": "integer"}}, strict=True)
TOOLS = [WEATHER, EDIT, NOW, NOTE]


def grammar_of(syntax=XML, tools=TOOLS, schema=None, **choice):
    return call_grammar(ToolOffer(tools, **choice), syntax, Spelling({}), schema)


def admits(grammar, text):
    return TextMatcher(grammar.source.text).first_mismatch(text.encode()) is None


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(grammar, parts):
    parser, calls = CallParser(grammar), []
    for part in parts:
        for delta in parser.feed(part):
            if delta.is_first:
                calls.append([delta.call.name, ""])
            calls[delta.call.index][1] += delta.arguments
    return [tuple(call) for call in calls]


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_tool_takes_its_arguments_in_the_order_of_its_schema(strict):
    schema = {"properties": {"why": {"type": "integer"}, "how": {}, "what": {}}, "required": ["what", "why"]}
    tools = [Tool(name="act", parameters=schema, strict=strict)]
    for syntax, call in [(XML, xml), (JSON, lambda name, **values: hermes(name, json.dumps(values)))]:
        grammar = grammar_of(syntax, tools)
        assert admits(grammar, call("act", why=1, what=2)) and admits(grammar, call("act", why=1, how=3, what=2))
        assert admits(grammar, call("act", what=2, why=1)) != strict
        assert not admits(grammar, call("act", why=1))


@pytest.mark.parametrize(("others", "is_open"), [(True, True), ({}, True), (False, False)])
def test_a_tool_gets_further_keys_if_its_schema_asks_for_them(others, is_open):
    tools = [Tool(name="act", parameters={"properties": {"a": {}}, "additionalProperties": others})]
    assert admits(grammar_of(XML, tools), xml("act", a=1, b=2)) == is_open
    assert admits(grammar_of(JSON, tools), hermes("act", '{"a": 1, "b": 2}')) == is_open


ODD_TEXT = ' \n"a"\\ </parameter> <tool_call>\n</function>\t盆\n'
ODD_JSON = '{ "path":"/a",\n  "text": "\\u00e9 }\\n</tool_call>"}'
ANSWERS = [
    (XML, xml("get_weather", days=3, city="7"), [("get_weather", '{"days":3,"city":"7"}')]),
    (XML, xml("now") + "\n" + xml("note", a=1, b=2), [("now", "{}"), ("note", '{"a":1,"b":2}')]),
    (
        XML,
        xml("edit", text=ODD_TEXT, path="/a", spans='[{"at": true}]'),
        [("edit", f'{{"text":{json.dumps(ODD_TEXT, ensure_ascii=False)},"path":"/a","spans":[{{"at": true}}]}}')],
    ),
    (XML, xml("edit", text="", path="/a", mode=1, line=3), [("edit", '{"text":"","path":"/a","mode":"1","line":"3"}')]),
    (XML, xml("edit", text="", path="/a", mode=2, line=7), [("edit", '{"text":"","path":"/a","mode":2,"line":7}')]),
    (XML, xml("edit", text="None", path="/a", mode=None), [("edit", '{"text":"None","path":"/a","mode":null}')]),
    (JSON, hermes("edit", ODD_JSON) + hermes("now", "{}"), [("edit", ODD_JSON), ("now", "{}")]),
]
GRAMMARS = {syntax: grammar_of(syntax) for syntax in (XML, JSON)}


@pytest.mark.parametrize(("syntax", "answer", "expected"), ANSWERS, ids=range(len(ANSWERS)))
def test_one_result_for_every_split(syntax, answer, expected):
    grammar = GRAMMARS[syntax]
    assert admits(grammar, answer)
    assert parse(grammar, answer) == expected
    for cut in range(len(answer) + 1):
        assert parse(grammar, [answer[:cut], answer[cut:]]) == expected
        # An answer that breaks off here is read alike too, and its last call can go into a later turn.
        calls = parse(grammar, [answer[:cut]])
        assert calls == parse(grammar, answer[:cut])
        for (name, arguments), whole in zip(calls, expected, strict=False):
            assert (name, whole[1][: len(arguments)]) == (whole[0], arguments)
            assert read_arguments(arguments).keys() <= json.loads(whole[1]).keys()


@given(st.text().filter(lambda text: "\n</parameter>" not in text))
def test_a_string_argument_is_kept_byte_for_byte(text):
    [(_, arguments)] = parse(GRAMMARS[XML], xml("get_weather", city=text))
    assert json.loads(arguments) == {"city": text}


@pytest.mark.parametrize(
    ("syntax", "answer"),
    [
        (XML, xml("other")),
        (XML, xml("get_weather", days=3)),
        (XML, xml("get_weather", city="a", days="three")),
        (XML, xml("get_weather", city="a", town="b")),
        (XML, xml("get_weather", city="a\n</parameter>\n<parameter=city>\nb")),
        (XML, xml("edit", text="", path="a")),
        (XML, xml("edit", text="", path="/a", mode='"add"')),
        (XML, xml("now", a=1)),
        (XML, xml("now") + " and more"),
        (JSON, hermes("get_weather", '{"days": 3}')),
        (JSON, hermes("get_weather", '{"city": "a", "town": "b"}')),
        (JSON, hermes("now", "[]")),
    ],
    ids=lambda value: "",
)
def test_what_breaks_the_schema_is_not_admitted(syntax, answer):
    assert not admits(GRAMMARS[syntax], answer)


def test_a_string_with_a_large_length_limit_can_end():
    tool = Tool(name="write", parameters={"properties": {"text": {"type": "string", "maxLength": 100_000}}})
    tokenizer = served().tokenizer
    vocabulary = make_vocabulary(tokenizer.pieces, tokenizer.control_tokens, [IM_END])
    matcher = make_matcher(vocabulary, grammar_of(tools=[tool]).source.text)
    for token in tokenizer.encode(xml("write", text="a\n</par\n\n<b"), parse_special=False):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


def test_tool_choice():
    one, two, other = xml("now"), xml("now") + "\n" + xml("now"), xml("note")
    for choice, admitted in [
        ({}, [one, two, other]),
        ({"parallel": False}, [one, other]),
        ({"choice": "required"}, [one, two, other]),
        ({"choice": "required", "named": "now"}, [one]),
    ]:
        grammar = grammar_of(**choice)
        assert grammar.text_first == ("choice" not in choice)
        assert [text for text in ("Hi", "Hi" + one, one, two, other) if admits(grammar, text)] == admitted
    assert grammar_of(choice="none") is None


def test_a_schema_for_the_answer_beside_tools():
    grammar = grammar_of(schema={"type": "string"})
    assert [admits(grammar, text) for text in ('"<tool_call>"', xml("now"), "Hi")] == [True, True, False]
    assert not grammar.text_first


@pytest.mark.parametrize("syntax", CALL_SYNTAXES, ids=lambda syntax: syntax.name)
def test_every_call_that_the_grammar_can_write_is_valid(syntax):
    """Random walks over bytes, with a few longer tokens that help a walk to end."""
    ends = [getattr(syntax.arguments, "value_end", ""), '<|"|>']
    alphabet = set(b"\n \"'{}[](),:<>/=01257\\_NTF" + bytes(range(97, 123)) + syntax.all_markup().encode())
    pieces = [*(bytes([byte]) for byte in sorted(alphabet)), *(end.encode() for end in ends if end)]
    vocabulary = make_vocabulary([*pieces, b"<end>"], (), [len(pieces)])
    grammar, generator, names = grammar_of(syntax, choice="required", parallel=False), random.Random(1), set()
    start = make_matcher(vocabulary, grammar.source.text)
    for _ in range(40):
        matcher, answer = start.deep_copy(), b""
        while not matcher.is_accepting():
            token = generator.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias])
            assert matcher.consume_token(token), matcher.get_error()
            answer += pieces[token]
        [(name, arguments)] = parse(grammar, [answer.decode()])
        jsonschema.validate(json.loads(arguments), next(tool for tool in TOOLS if tool.name == name).parameters or {})
        names.add(name)
    assert names == {tool.name for tool in TOOLS}


def test_a_keyword_that_cannot_be_enforced_is_refused_only_for_a_strict_tool():
    tags = {"type": "array", "items": {"type": "string", "pattern": "^a+$"}, "uniqueItems": True}
    schema = {
        "type": "object",
        "properties": {"tags": tags, "n": {"type": "integer", "maximum": 3}},
        "required": ["tags"],
    }
    with pytest.raises(InvalidRequest, match=r"strict tool f: .*uniqueItems"):
        grammar_of(tools=[Tool(name="f", parameters=schema, strict=True)])
    grammar = grammar_of(tools=[Tool(name="f", parameters=schema)])
    assert admits(grammar, xml("f", tags='["a", "a"]', n=3))
    assert not any(admits(grammar, text) for text in (xml("f", tags='["b"]'), xml("f", tags="[]", n=4), xml("f", n=1)))


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": "thing"}, {"$ref": "other.json"}, {"properties": 3}])
def test_a_schema_that_makes_no_sense_admits_any_arguments(schema):
    grammar = grammar_of(tools=[Tool(name="f", parameters=schema)])
    assert admits(grammar, xml("f", a="x", b="[1]"))
    assert parse(grammar, xml("f", a="x", b="[1]")) == [("f", '{"a":"x","b":[1]}')]


def test_the_work_for_all_tools_together_is_bounded():
    branches = [{"properties": {f"key{i}": {"minimum": i}}, "required": [f"key{i}"]} for i in range(100)]
    tools = [Tool(name=f"f{i}", parameters={"properties": {"a": {"oneOf": branches}}}) for i in range(100)]
    assert admits(grammar_of(tools=tools), xml("f99", a=1))
