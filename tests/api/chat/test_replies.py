"""Stops, end tokens, prefills and histories, with a scripted model behind the real worker's reply."""

import json

import pytest

from bonsaiq.api.chat.formats import harmony, hermes
from bonsaiq.models.load import CHATML
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.served import IM_START, served, user
from tests.support.scripted_model import END, KINDS, chat, model_using, model_with, run

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nfox town\n</parameter>\n</function>\n</tool_call>"
TOOLS = [{"function": {"name": "weather", "parameters": SCHEMA}}]
CALLS = [("weather", {"city": "fox town"})]


@pytest.fixture(params=KINDS)
def sapling(request):
    """Sapling's template, whose prompt opens the thought, with each kind of marker."""
    return model_with(served().card.chat_template, request.param)


def test_a_stop_string_spares_the_thought(sapling):
    outcome = run(sapling, "A fox.\n</think>\n\nThe red fox ran.", stop=["fox", "\n", "</"])
    assert (outcome.parts, outcome.end, outcome.stop_word) == (("A fox.", "The red ", []), "word", "fox")


def test_a_stop_string_spares_a_call(sapling):
    outcome = run(sapling, "</think>\n\nSee fo" + CALL, stop=["fox", "\n", "<tool"], tools=TOOLS)
    assert (outcome.parts, outcome.end) == (("", "See fo", CALLS), "eos")


@pytest.mark.parametrize("body", [{}, {"regex": "[A-Za-z.]+"}], ids=len)
def test_an_end_token_in_the_thought_closes_it(sapling, body):
    outcome = run(sapling, f"Hm </{END}Yes.{END}", **body)
    assert (outcome.text, outcome.parts, outcome.end) == ("Hm </\n</think>Yes.", ("Hm </", "Yes.", []), "eos")
    assert (
        outcome.thought_tokens == len(outcome.events) - len(sapling.tokenizer.encode("Yes.", parse_special=False)) - 1
    )


def test_a_model_that_only_wants_to_end_still_answers(sapling):
    outcome = run(sapling, "")
    assert (outcome.reasoning, len(outcome.content), outcome.end) == ("", 1, "eos")


@pytest.mark.parametrize("script", [f"Hm{END}", "A thought that goes on and on and on"])
def test_a_closing_goes_on_after_a_resume(sapling, script):
    body = {"reasoning_budget": 6, "json_schema": {"const": "Yes"}}
    whole = run(sapling, script, **body)
    assert whole.content == '"Yes"'
    closing = next(index for index, event in enumerate(whole.events) if "\n" in event.text)
    for length in range(closing + 1, len(whole.events)):
        assert run(sapling, "", history=whole.events[:length], **body).events == whole.events


@pytest.mark.parametrize(
    ("body", "content", "word"),
    [
        ({"stop": ["<|im_start|>"]}, "One\n", "<|im_start|>"),
        ({"stop_token_ids": [IM_START]}, "One\n", "<|im_start|>"),
        ({"stop": ["\n<|im_start|>user"]}, "One", "\n<|im_start|>user"),
        ({"stop": ["<|im_start|>system"]}, "One\nuser two", None),
    ],
)
def test_a_reply_stops_at_a_control_token(body, content, word):
    outcome = run(served(), f"</think>One\n<|im_start|>user two{END}", **body)
    assert (outcome.content, outcome.stop_word) == (content, word)


def test_a_stop_token_may_be_any_token_that_the_model_has():
    assert run(served(), "</think>1, 2", stop_token_ids=[served().tokenizer.token_id(",")]).content == "1"
    with pytest.raises(InvalidRequest, match="stop_token_ids: unknown token id 768"):
        chat(served(), stop_token_ids=[768])


def test_a_call_without_its_opening_tag_is_a_call(sapling):
    script = "</think>\n\nLet me see.\n\n" + CALL.removeprefix("<tool_call>\n")
    assert run(sapling, script, tools=TOOLS).parts == ("", "Let me see.", CALLS)


def test_a_token_cannot_slip_text_past_the_end_of_a_marker():
    model = model_with(served().card.chat_template, "text")
    assert run(model, "</think>The end", regex="[0-9]").content == "0"
    outcome = run(model, "</think><tool_call>The end", tools=TOOLS, max_tokens=40)
    assert outcome.text.startswith("</think><tool_call>\n<function=weather>")


def prefilled(text):
    return [*user("Hi"), {"role": "assistant", "content": text}]


@pytest.mark.parametrize("tools", [[], TOOLS], ids=len)
def test_a_prefill_and_its_reply_together_obey_the_schema(tools):
    outcome = run(served(), ' "Oslo"} and more', messages=prefilled('{"city":'), json_schema=SCHEMA, tools=tools)
    assert json.loads('{"city":' + outcome.content) == {"city": "Oslo"}


def test_a_prefill_that_the_schema_forbids_is_refused():
    with pytest.raises(InvalidRequest, match=r"must begin a value of the JSON Schema.*'town\":' at byte 2"):
        chat(served(), messages=prefilled('{"town":'), json_schema=SCHEMA)


@pytest.mark.parametrize("body", [{"grammar": 'root ::= "yes" | "no"'}, {"regex": "yes|no"}], ids=["grammar", "regex"])
@pytest.mark.parametrize(("prefill", "content"), [("y", "es"), ("yes or no: ", "no")])
def test_a_grammar_goes_on_from_a_prefill_that_it_admits(body, prefill, content):
    assert run(served(), "no", messages=prefilled(prefill), **body).content == content


@pytest.mark.parametrize(
    "past", ["<think>zeta</think>Said.", "\n<think>\nzeta\n</think>\n\nSaid.", "zeta\n</think>\n\nSaid."]
)
def test_a_thought_in_front_of_an_answer_is_the_turns_one_thought(past):
    prompt = served().tokenizer.decode(chat(served(), messages=prefilled(past)).generations[0].prompt)
    assert prompt.endswith("assistant\n<think>\nzeta\n</think>\n\nSaid.")


def test_a_prefill_may_hold_a_whole_thought_and_no_answer_yet(sapling):
    [generation] = chat(sapling, messages=prefilled("<think>\n\n</think>\n\n")).generations
    assert sapling.tokenizer.decode(generation.prompt).endswith("assistant\n<think>\n\n</think>\n\n")
    assert generation.reasoning is None


def test_a_prefill_may_open_a_thought(sapling):
    asked = chat(sapling, messages=prefilled("<think>\nFirst,"))
    assert sapling.tokenizer.decode(asked.generations[0].prompt).endswith("assistant\n<think>\nFirst,")
    assert run(sapling, " hm.</think>Yes", dialect=asked).parts == ("hm.", "Yes", [])


def test_a_thought_that_the_model_opens_though_thinking_is_off_is_closed_at_once():
    model = model_using("added", thought=hermes.THOUGHT)
    assert run(model, "<think>Yes", enable_thinking=False).parts == ("", "Yes", [])


def test_a_model_that_lacks_chatmls_end_token_stops_at_its_text():
    model = served(chat_template=CHATML, end_tokens=(748,))
    assert run(model, "Yes<|im_end|>\n<|im_start|>user").content == "Yes"
    assert chat(served(chat_template=CHATML)).generations[0].stop == ()


THINKS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"city": "fox town"}'


@pytest.mark.parametrize(
    ("script", "content", "calls"),
    [
        ("<|channel|>final<|message|>Yes.", "Yes.", []),
        ("<|channel|>commentary to=functions.weather <|constrain|>json" + ARGUMENTS, "", CALLS),
        ("<|channel|>analysis to=functions.weather" + ARGUMENTS, "", CALLS),
        ("<|channel|>commentary<|channel|>commentary to=functions.weather json" + ARGUMENTS, "", CALLS),
        (
            "<|channel|>commentary<|message|>See.<|end|><|start|>assistant to=functions.weather<|channel|>commentary"
            + ARGUMENTS,
            "See.",
            CALLS,
        ),
    ],
)
def test_the_messages_of_a_harmony_reply(script, content, calls):
    model = model_using("control", calls=harmony.CALLS, thought=harmony.THOUGHT)
    assert run(model, THINKS + script, tools=TOOLS, stop=["<|end|>"]).parts == ("Hm.", content, calls)


def test_a_header_that_the_limit_cuts_off_is_no_content():
    model = model_using("control", calls=harmony.CALLS, thought=harmony.THOUGHT)
    assert run(model, THINKS, max_tokens=3).parts == ("", "", [])


def test_granite_3_2_thinks_in_plain_words():
    asking = "{% if thinking %}Answer after 'Here is my response:'.{% endif %}"
    script = "Here is my thought process:\nHm.\n\nHere is my response:\n\nYes."
    assert run(model_with(asking + CHATML, "text"), script, enable_thinking=True).parts == ("Hm.", "Yes.", [])
