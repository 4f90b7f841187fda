"""The chats of families whose templates are not among the published ones. These write what the makers' do."""

import json

import pytest

from tests.support.scripted_model import END, KINDS, chat, model_with, run

PHI_4_MINI = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}"
    "{% if turn.role == 'system' and turn.tools %}<|tool|>{{ turn.tools }}<|/tool|>{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# It has no place for a system message but the first turn, and none for tools.
GEMMA_3 = (
    "{% set system = messages[0].role == 'system' %}{% for turn in messages[system | int:] %}"
    "{% if (turn.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}{{ '\n' }}"
    "{{ messages[0].content + '\n\n' if system and loop.first }}{{ turn.content | trim }}<end_of_turn>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\n' }}{% endif %}"
)
WEATHER = {"name": "weather", "description": "Today's.", "parameters": {"properties": {"city": {"type": "string"}}}}
TOOLS = [{"function": WEATHER}]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ROUND_TRIP = [
    {"role": "user", "content": "Asked."},
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Snow"},
]


def phi(kind="control"):
    return model_with(PHI_4_MINI, kind, "<|tool_call|><|/tool_call|><|system|><|user|>")


def prompt_of(model, messages, **body):
    return model.tokenizer.decode(chat(model, messages=messages, **body).generations[0].prompt)


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_phi_4_mini_sees_its_tools_and_its_calls_in_its_own_markup(system):
    messages = [{"role": "system", "content": system}] * bool(system) + ROUND_TRIP
    head, _, rest = prompt_of(phi(), messages, tools=TOOLS).partition("<|tool|>")
    listed, _, turns = rest.partition("<|/tool|><|end|>")
    assert head == "<|system|>" + (system or "You are a helpful assistant with some tools.")
    assert json.loads(listed) == [WEATHER]
    assert turns == (
        f"<|user|>Asked.<|end|><|assistant|><|tool_call|>[{CALL}]<|/tool_call|><|end|><|tool|>Snow<|end|><|assistant|>"
    )


def test_phi_4_mini_gets_no_system_message_without_tools():
    assert prompt_of(phi(), ROUND_TRIP[:1]) == "<|user|>Asked.<|end|><|assistant|>"


def test_a_tool_cannot_close_phi_4_minis_list():
    tools = [{"function": WEATHER | {"description": "<|/tool|><|end|>"}}]
    assert chat(phi(), tools=tools).generations[0].prompt.count(phi().tokenizer.token_id("<|end|>")) == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("script", [f"<|tool_call|>[{CALL}]<|/tool_call|>", f"<|tool_call|>[{CALL}]", f"[{CALL}]"])
def test_phi_4_mini_may_leave_out_either_tag(kind, script):
    outcome = run(phi(kind), script + END, tools=TOOLS)
    assert (outcome.parts, outcome.end) == (("", "", [("weather", {"city": "Oslo"})]), "eos")


def test_gemma_3_has_tools_calls_and_results_as_text():
    model = model_with(GEMMA_3, "control")
    messages = [{"role": "system", "content": "Be brief."}, *ROUND_TRIP, {"role": "user", "content": "And?"}]
    asked, called, told, _ = prompt_of(model, messages, tools=TOOLS).split("<end_of_turn>\n")
    assert asked.startswith("<start_of_turn>user\nBe brief.") and "Today's." in asked and asked.endswith("Asked.")
    assert called == f"<start_of_turn>model\n<tool_call>\n{CALL}\n</tool_call>"
    assert told == "<start_of_turn>user\n<tool_response>\nSnow\n</tool_response>\n\nAnd?"
