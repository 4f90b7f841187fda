"""Every known syntax, with no published template: what is written in it passes its grammar and reads back."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bonsaiq.api.chat.formats import gemma, glm, lfm
from bonsaiq.api.chat.formats.known import CALL_SYNTAXES, THOUGHT_SYNTAXES
from bonsaiq.api.chat.tools.grammar import call_grammar
from bonsaiq.api.chat.tools.offer import Tool, ToolOffer
from bonsaiq.api.chat.tools.parser import CallParser
from bonsaiq.api.chat.tools.patterns import Spelling, written
from bonsaiq.api.dialects.conversational import NO_CALLS_NOTE
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.protocol.events import Tokens
from tests.support.scripted_model import KINDS, KINDS_MOSTLY_SLOW, chat, model_using, run

each_syntax = pytest.mark.parametrize("syntax", CALL_SYNTAXES, ids=lambda syntax: syntax.name)

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "first name": {"enum": ["it's", 'a "b"']},
        "n": {"type": ["integer", "null"]},
        "more": {"type": "object", "additionalProperties": True},
        "flags": {"type": "array", "items": {"type": "boolean"}},
    }
}
TOOLS = [Tool(name="get", parameters=SCHEMA), Tool(name="get.all-2")]
BODY_TOOLS = [tool.for_template() for tool in TOOLS]

texts = st.lists(st.sampled_from([*"a盆 \n\t\\\"'<>{}[](),:=|", "</", '<|"', "None", "```"]), max_size=6).map("".join)
keys = st.sampled_from(["k", "a b", "盆", "None"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(-0.5) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)
FIELDS = {
    "text": texts,
    "first name": st.sampled_from(SCHEMA["properties"]["first name"]["enum"]),
    "n": st.none() | st.integers(-9, 9),
    "more": st.dictionaries(keys, values, max_size=2),
    "flags": st.lists(st.booleans(), max_size=2),
}
one_call = st.tuples(st.just("get"), st.fixed_dictionaries({}, optional=FIELDS)) | st.just(("get.all-2", {}))


@cache
def grammar_of(syntax, schema=None, strict=False):
    tools = TOOLS if schema is None else [Tool(name="f", parameters=json.loads(schema), strict=strict)]
    grammar = call_grammar(ToolOffer(tools), syntax, Spelling({}))
    return grammar, TextMatcher(grammar.source.text)


def parse(grammar, *parts):
    parser, calls = CallParser(grammar), {}
    for delta in (delta for part in parts for delta in parser.feed(part)):
        calls[delta.call] = calls.get(delta.call, "") + delta.arguments
    return [(call.name, json.loads(arguments)) for call, arguments in calls.items()]


@each_syntax
@settings(max_examples=8)
@given(calls=st.lists(one_call, min_size=1, max_size=2))
def test_calls_pass_the_grammar_and_read_back_wherever_they_are_cut(syntax, calls):
    calls = calls[:1] if syntax.separator is None else calls
    (grammar, matcher), text = grammar_of(syntax), syntax.write(calls)
    assert matcher.first_mismatch(text.encode()) is None
    assert parse(grammar, *text) == calls
    for cut in range(len(text)):
        assert parse(grammar, text[:cut], text[cut:]) == calls


@each_syntax
@pytest.mark.parametrize("kind", KINDS_MOSTLY_SLOW)
def test_text_and_then_calls_in_any_tokens(syntax, kind):
    model = model_using(kind, calls=syntax)
    calls = [("get", {"text": "a <b", "n": None, "more": {"k": ["", 1]}}), ("get.all-2", {})]
    calls = calls[:1] if syntax.separator is None else calls
    for seed in (None, 1):
        assert run(model, "Well [so. " + syntax.write(calls), seed=seed, tools=BODY_TOOLS).parts == (
            "",
            "Well [so.",
            calls,
        )


@each_syntax
@pytest.mark.parametrize("kind", ["control", "text"])
def test_a_call_without_its_opening_tag(syntax, kind):
    model, call = model_using(kind, calls=syntax), ("get", {"n": 1})
    whole = syntax.write([call]).removeprefix(syntax.tags[0] + written(syntax.lead))
    for lead in map(written, syntax.bare_leads):
        assert run(model, "So:\n" + lead + whole, tools=BODY_TOOLS).parts == ("", "So:", [call])
        if kind == "text":
            stranger = lead + whole.replace("get", "put")
            assert run(model, stranger, tools=BODY_TOOLS).parts == ("", stranger, [])


@each_syntax
@pytest.mark.parametrize("kind", KINDS_MOSTLY_SLOW)
def test_no_markup_of_a_forbidden_call_becomes_content(syntax, kind):
    model, tagged = model_using(kind, calls=syntax), syntax.write([("get", {"n": 1})])
    whole = tagged.removeprefix(syntax.tags[0] + written(syntax.lead))
    for call in (tagged, *(written(lead) + whole for lead in syntax.bare_leads)):
        outcome = run(model, "So:" + call, tools=BODY_TOOLS, tool_choice="none")
        assert (outcome.parts, outcome.text, outcome.end) == (("", "So:", []), "So:", "eos")
    plain = '{"name": "Oslo"} <b> [get]'
    assert run(model, plain, tools=BODY_TOOLS, tool_choice="none").content == plain


@pytest.mark.parametrize(("kind", "is_told"), [("control", False), ("text", True)])
def test_a_model_is_told_not_to_call_only_if_no_token_can_be_banned(kind, is_told):
    model = model_using(kind)
    free, bound = (
        model.tokenizer.decode(chat(model, tools=BODY_TOOLS, tool_choice=choice).generations[0].prompt)
        for choice in ("auto", "none")
    )
    note = f"<|im_start|>system\n{NO_CALLS_NOTE}<|im_end|>\n" * is_told
    assert bound == free.replace("<|im_start|>assistant", note + "<|im_start|>assistant")


@each_syntax
def test_an_answer_under_a_schema_or_calls(syntax):
    model, call = model_using("control", calls=syntax), ("get", {"n": 1})
    body = {"tools": BODY_TOOLS, "json_schema": {"properties": {"name": {"type": "string"}}}}
    assert run(model, syntax.write([call]), **body).parts == ("", "", [call])
    answer = json.dumps({"name": "get " + syntax.tags[-1].replace("|", "")})
    outcome = run(model_using("text", calls=syntax), answer, **body)
    assert outcome.parts == ("", answer, [])


@pytest.mark.parametrize("thought", THOUGHT_SYNTAXES, ids=lambda thought: thought.end)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "body", [{}, {"json_schema": {"type": "object"}}, {"grammar": 'root ::= "{" [^}]* "}"'}], ids=len
)
def test_a_thought_is_set_apart_and_a_constraint_binds_only_the_answer(thought, kind, body):
    model, musing = model_using(kind, thought=thought), f"{thought.end[:4]} is {{no}} end"
    wrapper = "".join(thought.wrappers[:1]) if thought.end != "[BEGIN FINAL RESPONSE]" else ""
    for seed in (None, 1):
        for gap in ("", "\n\n"):
            script = f'{thought.start}\n{musing}\n{thought.end}{gap}{wrapper}{{"a": 1}}'
            outcome = run(model, script, seed=seed, **body)
            assert (outcome.parts, outcome.text) == ((musing, '{"a": 1}', []), script)
    assert run(model, '{"a": 1}', **body).parts == ("", '{"a": 1}', [])


def test_text_that_spells_a_control_token_is_no_marker():
    model = model_using("control", calls=gemma.CALLS)
    tokens = model.tokenizer.encode("<|tool_call>x", parse_special=False)
    parts = chat(model, tools=BODY_TOOLS).read(0, Tokens(tokens=tokens, text="<|tool_call>x"))
    assert (parts.content, parts.calls) == ("<|tool_call>x", [])


def test_a_name_before_an_argument_that_the_tool_lacks_is_text():
    script = "get.all-2<arg_key>x"
    assert run(model_using("text", calls=glm.CALLS), script, tools=BODY_TOOLS).parts == ("", script, [])


LIMITED = {
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "set": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        "map": {"type": "object", "additionalProperties": {"type": "integer"}},
    },
    "required": ["code"],
}


@each_syntax
@pytest.mark.parametrize("strict", [False, True])
def test_a_schema_holds_in_every_syntax(syntax, strict):
    _, matcher = grammar_of(syntax, json.dumps(LIMITED), strict)

    def admits(**arguments):
        return matcher.first_mismatch(syntax.write([("f", arguments)]).encode()) is None

    assert admits(code="NO", set=["b", "a"], map={"x": 1})
    assert admits(set=[], code="NO") != strict
    wrong = [{"code": "no"}, {"set": ["a", "a"]}, {"set": ["c"]}, {"map": {"x": "1"}}, {"other": 1}]
    assert not admits() and not any(admits(**({"code": "NO"} | change)) for change in wrong)


@pytest.mark.parametrize("python", [False, True])
def test_a_string_inside_an_object_may_hold_the_closing_tag(python):
    syntax = replace(glm.CALLS, arguments=replace(glm.CALLS.arguments, python=python))
    (grammar, matcher), calls = grammar_of(syntax), [("get", {"more": {"k": ["]}</arg_value>"]}, "n": 1})]
    assert matcher.first_mismatch(syntax.write(calls).encode()) is None
    assert parse(grammar, *syntax.write(calls)) == calls


def test_python_strings_may_stand_in_single_quotes():
    grammar, matcher = grammar_of(lfm.CALLS)
    text = r"""<|tool_call_start|>[get(text='it\'s "so"\n', more={'k': ['a', True, None]})]<|tool_call_end|>"""
    assert matcher.first_mismatch(text.encode()) is None
    assert parse(grammar, *text) == [("get", {"text": 'it\'s "so"\n', "more": {"k": ["a", True, None]}})]
