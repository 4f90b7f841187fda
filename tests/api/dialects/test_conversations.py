"""Ordinary conversations reach the model whole, and its replies come back whole, in each chat dialect."""

import json

import pytest

from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.dialects.speakers import SPEAKERS, Heard, MessagesSpeaker, OllamaSpeaker
from tests.api.served import IM_START, served, user
from tests.support.paths import public_data
from tests.support.scripted_model import END, model_with

HI = user("Hi")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY}
THOUGHT_END = "\n</think>\n\n"


def call(**arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


def said(role, content):
    return {"role": role, "content": content}


def in_order(prompt, *texts):
    return sorted(texts, key=prompt.index) == list(texts)


@pytest.fixture(params=SPEAKERS, ids=lambda speaker_type: speaker_type.dialect_type.__name__)
def speaker_type(request):
    return request.param


@pytest.fixture
def speaker(speaker_type):
    return speaker_type(served())


def published(name):
    return model_with((public_data("templates") / f"{name}.jinja").read_text(), "control")


def test_results_bind_by_id(speaker):
    asked = {"role": "assistant", "calls": {"o": {"city": "Oslo"}, "r": {"city": "Rome"}}}
    results = [said("tool", "Hot.") | {"id": "r"}, said("tool", "Cold.") | {"id": "o"}]
    assert in_order(speaker.prompt([*HI, asked, *results], [WEATHER]), "Oslo", "Rome", "Cold.", "Hot.")


def test_a_late_system_message_does_not_replace_the_first(speaker_type):
    last_system_only = (
        "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}"
        "{% for message in messages if message.role != 'system' %}|{{ message.content }}{% endfor %}"
    )
    chat = [said("system", "A"), said("user", "1"), said("assistant", "2"), said("system", "B"), said("user", "3")]
    assert speaker_type(served(chat_template=last_system_only)).prompt(chat) == "A|1|2|B|3"


def test_text_beside_a_call_is_kept(speaker_type):
    speaker = speaker_type(published("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use"))
    asked = said("assistant", "Let me look.") | {"calls": {"o": {"city": "Oslo"}}}
    prompt = speaker.prompt([*HI, asked, said("tool", "Cold.") | {"id": "o"}], [WEATHER])
    assert in_order(prompt, "Let me look.", "Oslo", "Cold.")


def test_a_prefill_and_its_reply_together_obey_the_schema(speaker):
    chat = [*HI, said("assistant", '{"city":')]
    assert speaker.reply('"Oslo"}' + END, chat, schema=CITY).text == '"Oslo"}'
    assert not speaker.reply('{"city":"Oslo"}' + END, chat, schema=CITY, max_tokens=3).text.startswith("{")


def test_a_thought_in_front_of_an_earlier_answer_stands_once(speaker):
    asked = said("assistant", "<think>zeta</think>Looking.") | {"calls": {"o": {"city": "Oslo"}}}
    prompt = speaker.prompt([*HI, asked, said("tool", "Cold.") | {"id": "o"}], [WEATHER])
    assert "assistant\n<think>\nzeta\n</think>\n\nLooking." in prompt
    assert prompt.count("</think>") == 1


def test_a_stop_string_ends_the_answer_and_not_the_thought(speaker):
    heard = speaker.reply(f"A fox.{THOUGHT_END}Red fox, red.{END}", HI, stop=["fox"])
    assert heard == Heard("A fox.", "Red ", [])


def test_an_end_token_in_the_thought_closes_it(speaker):
    assert speaker.reply(f"Hm.{END}Yes.{END}", HI) == Heard("Hm.", "Yes.", [])


def test_a_stop_string_in_an_argument_leaves_the_call_whole(speaker):
    heard = speaker.reply(f"Hm.{THOUGHT_END}{call(city='Halifax')}{END}", HI, [WEATHER], stop=["fax"])
    assert heard.calls == [("weather", {"city": "Halifax"})]


@pytest.mark.parametrize("stop", [{"stop": ["<|im_start|>"]}, {"stop_token_ids": [IM_START]}])
def test_a_control_token_can_end_a_reply(speaker, stop):
    assert speaker.reply(f"Hm.{THOUGHT_END}Yes.<|im_start|>user{END}", HI, **stop).text == "Yes."


def test_a_call_without_its_opening_tag_is_a_call(speaker):
    bare = call(city="Oslo").removeprefix("<tool_call>\n")
    assert speaker.reply(f"Hm.{THOUGHT_END}{bare}{END}", HI, [WEATHER]) == Heard(
        "Hm.", "", [("weather", {"city": "Oslo"})]
    )


LOOSE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[A-Z]$"}, "days": {"type": "array", "uniqueItems": True}},
    "required": ["code"],
}


def test_a_tool_loses_only_the_keyword_that_cannot_be_enforced(speaker):
    tools = [WEATHER | {"parameters": LOOSE}]
    fitting, other = (f"Hm.{THOUGHT_END}{call(code=code, days='[1, 1]')}{END}" for code in ("X", "lower"))
    assert speaker.reply(fitting, HI, tools).calls == [("weather", {"code": "X", "days": [1, 1]})]
    assert "lower" not in json.dumps(speaker.whole(other, HI, tools, max_tokens=60))


@pytest.mark.parametrize("tool", [{"function": WEATHER | {"parameters": LOOSE}}, WEATHER | {"parameters": LOOSE}])
def test_strict_at_a_tools_top_level_holds_in_a_chat(tool):
    ChatRequest.parse({"messages": HI, "tools": [tool]}).plan(served())
    with pytest.raises(InvalidRequest, match="uniqueItems"):
        ChatRequest.parse({"messages": HI, "tools": [tool | {"strict": True}]}).plan(served())


@pytest.mark.parametrize("speaker_type", [each for each in SPEAKERS if each is not OllamaSpeaker])
def test_a_user_message_needs_content(speaker):
    """Ollama's client leaves an empty one out."""
    with pytest.raises(InvalidRequest, match=r"\[0\]: a message of the user needs `content`"):
        speaker.prompt([{"role": "user"}])


@pytest.mark.parametrize(
    ("max_tokens", "reason"),
    [(500, "model_context_window_exceeded"), (None, "model_context_window_exceeded"), (3, "max_tokens")],
)
def test_a_full_context_has_its_own_stop_reason(max_tokens, reason):
    whole = MessagesSpeaker(served(context_limit=20)).whole("Hm. " * 20, HI, max_tokens=max_tokens)
    assert whole["stop_reason"] == reason
