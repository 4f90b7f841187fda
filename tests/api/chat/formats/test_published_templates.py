"""Published templates: each gets its own markup, and a turn as it writes it is a reply that reads back as that turn."""

import json
import random
from datetime import UTC, datetime

import pytest

from bonsaiq.grammar.schema.engine import TextMatcher
from tests.support.paths import public_data
from tests.support.scripted_model import END, KINDS_MOSTLY_SLOW, chat, model_with, run

SYNTAXES = {
    "Apertus-8B-Instruct": "apertus",
    "Apriel-1.6-15b-Thinker-fixed": "apriel",
    "ByteDance-Seed-OSS": "seed-oss",
    "Cohere2MoE": "command-r7b",
    "CohereForAI-c4ai-command-r-plus-tool_use": "command-r-plus",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "command-r7b",
    "GLM-4.6": "glm",
    "GLM-5.2": "glm",
    "GigaChat3-10B-A1.8B": "gigachat-3",
    "GigaChat3.1-10B-A1.8B": "gigachat-3.1",
    "HuggingFaceTB-SmolLM3-3B": None,
    "Kimi-K2-Instruct": "kimi-k2",
    "Kimi-K2-Thinking": "kimi-k2",
    "LFM2-8B-A1B": "lfm2",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-small",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen-xml",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "hermes",
    "Qwen-QwQ-32B": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "Reka-Edge": "hermes",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "fireworks-ai-llama-3-firefunction-v2": "firefunction",
    "google-gemma-2-2b-it": None,
    "google-gemma-4-31B-it": "gemma-4",
    "ibm-granite-granite-3.3-2B-Instruct": "granite-3",
    "llama-cpp-deepseek-r1": "deepseek-r1",
    "llama-cpp-rwkv-world": None,
    "meetkai-functionary-medium-v3.1": "functionary-3.1",
    "meetkai-functionary-medium-v3.2": "functionary-3.2",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "microsoft-Phi-3.5-mini-instruct": None,
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "moonshotai-Kimi-K2": "kimi-k2",
    "openai-gpt-oss-120b": "harmony",
    "stepfun-ai-Step-3.5-Flash": "qwen-xml",
    "unsloth-Apriel-1.5": "apriel",
}
each_template = pytest.mark.parametrize("name", SYNTAXES)

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "rows": {"type": "array"},
    "note": {"type": ["string", "null"]},
    "extra": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": ["string", "null"]}}}},
}
WEATHER = {"function": {"name": "weather", "description": "Purpose.", "parameters": {"properties": PROPERTIES}}}
TOOLS = [WEATHER, {"function": {"name": "now"}}]
ASKED = {"role": "user", "content": "Asked."}
# Those that write a thought before a call.
THINKERS = [
    "Apriel-1.6-15b-Thinker-fixed",
    "ByteDance-Seed-OSS",
    "Cohere2MoE",
    "GLM-4.6",
    "GLM-5.2",
    "Kimi-K2-Thinking",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
]


def model_of(name, kind="control"):
    markup = "<|tool_call_start|><|tool_call_end|><|constrain|>" * ("LFM" in name or "oss" in name)
    return model_with((public_data("templates") / f"{name}.jinja").read_text(), kind, markup)


def prompt_of(model, messages, **body):
    return model.tokenizer.decode(chat(model, messages=messages, **body).generations[0].prompt)


def calling(calls, **fields):
    entries = [
        {"id": f"call_{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": entries, **fields}


def written_calls(name, calls, **fields):
    """The turn's calls as the template writes them, and all that stands between the question and them."""
    model = model_of(name, "text")
    syntax = model.chat_format().calls.syntax
    text = prompt_of(model, [ASKED, calling(calls, **fields)], tools=TOOLS, add_generation_prompt=False)
    text = text[text.index("Asked.") :]
    [head, *_] = syntax.head_regex([calls[0][0]]).finditer(text)
    start = syntax.start_before(text, head.start() + head[0].index(calls[0][0]))
    matcher = TextMatcher(chat(model, tools=TOOLS).plan.calls.source.text)
    script = text[start:].encode()
    # What the template ends the turn with is not the grammar's.
    ends = range(matcher.first_mismatch(script) or len(script), 0, -1)
    return text[:start], next(script[:end] for end in ends if matcher.first_mismatch(script[:end]) is None).decode()


def test_the_table_holds_every_template_that_works():
    names = {path.stem for path in public_data("templates").glob("*.jinja")}
    assert names - SYNTAXES.keys() == {"MiroThinker"}
    assert sum(syntax is not None for syntax in SYNTAXES.values()) == 40


@each_template
def test_a_template_gets_its_own_syntax(name):
    found = model_of(name).chat_format().describe()
    assert (None if found["fallback"] else found["tool_calls"]) == SYNTAXES[name]


@each_template
def test_a_prompt_teaches_no_syntax_but_the_grammars(name):
    model = model_of(name)
    prompt, own = prompt_of(model, [ASKED], tools=TOOLS), model.chat_format().calls.syntax.all_markup()
    signs = ("<arg_key>", "<function=", "[TOOL_CALLS]", "<tool_call>", "<tool_calls>", "functools[", "DSML", ">>>")
    assert "Purpose." in prompt
    assert [sign for sign in signs if sign in prompt and sign not in own] == []


def random_arguments(generator):
    def text():
        return "".join(generator.choices(["a", "盆", " b", '"', "\\", "}", "]", ",", ":", "'", "\nc", "<"], k=5)) + "."

    values = {"city": text(), "days": generator.randint(-9, 999), "exact": generator.random() < 0.5}
    values |= {"extra": {"tags": [text(), None]}, "rows": [[text(), True], {"k": -0.5}], "note": None}
    return {key: values[key] for key in generator.sample(list(values), len(values) - 1)}


@each_template
@pytest.mark.parametrize("kind", KINDS_MOSTLY_SLOW)
def test_calls_as_the_template_writes_them_pass_the_grammar_and_read_back(name, kind):
    model, generator = model_of(name, kind), random.Random(name + kind)
    calls = [("weather", random_arguments(generator)), ("now", {})]
    calls = calls[: 1 if model.chat_format().calls.syntax.separator is None else 2]
    _, script = written_calls(name, calls)
    for choice, seed in [("auto", None), ("required", 1)]:
        before = "" if chat(model).generations[0].reasoning is None else thought_script(model)
        outcome = run(model, before + script, seed=seed, tools=TOOLS, tool_choice=choice)
        assert (outcome.parts[1:], outcome.end) == (("", calls), "eos")
        assert outcome.text == before + script


def thought_script(model):
    habits, reasoning = model.chat_format().thoughts, chat(model).generations[0].reasoning
    return (habits.syntax.start if reasoning.starts else "") + "Hm." + habits.syntax.end


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("kind", KINDS_MOSTLY_SLOW)
def test_a_thought_as_the_template_writes_it_reads_back(name, kind):
    model, calls = model_of(name, kind), [("weather", {"days": 1})]
    thought = "A <b> ] and\n\n盆 </thi [END <|e."
    prompt = prompt_of(model, [ASKED], tools=TOOLS)
    before, script = written_calls(name, calls, reasoning_content=thought)
    header = prompt[prompt.index("Asked.") :].removesuffix("Here are my reasoning steps:\n")
    assert before.startswith(header)
    for seed in (None, 1):
        outcome = run(model, before.removeprefix(header) + script, seed=seed, tools=TOOLS)
        assert outcome.parts == (thought, "", calls)


@each_template
def test_nothing_of_a_round_trip_is_lost(name):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": word} for n, word in enumerate(("Snow", "Sun"))]
    turns = [ASKED, calling(calls, content="Looking.", reasoning_content="Hm."), *results]
    for messages in (turns, [*turns, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Good."}]):
        prompt = prompt_of(model_of(name), messages, tools=TOOLS)
        words = ["Looking.", "Oslo", "Rome", "Snow", "Sun", messages[-1]["content"]]
        assert {word: prompt.count(word) for word in words} == dict.fromkeys(words, 1)
        assert prompt.index("Looking.") < prompt.index("Oslo") < prompt.index("Snow") < prompt.index("Sun")
        assert "None" not in prompt.partition("Asked.")[2]


@each_template
def test_a_tool_needs_no_description_and_a_parameter_no_type(name):
    odd = {"a": {}, "b": True, "c": {"$ref": "#/$defs/x"}, "d": {"anyOf": [{"type": "null"}]}, "e": {"type": "array"}}
    tools = [{"function": {"name": "odd_tool", "parameters": {"properties": odd, "$defs": {"x": {}}}}}, TOOLS[1]]
    assert "odd_tool" in prompt_of(model_of(name), [ASKED], tools=tools)


ORDINARY_SCHEMAS = {
    "optional": {"type": ["string", "null"], "description": None},
    "nothing": {"type": "null"},
    "unit": {"type": "string", "enum": ["kelvin", None], "default": None},
    "level": {"type": "integer", "enum": [1, 2], "default": 1},
    "either": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": 3},
    "anything": {"type": "array", "items": True},
    "pair": {"type": "array", "items": [{"type": "string"}]},
    "inner": {"type": "object", "properties": {"type": {"type": ["array", "null"]}, "free": True}},
}


@each_template
def test_no_ordinary_schema_makes_a_template_fail(name):
    tools = [{"function": {"name": "odd_tool", "parameters": {"type": "object", "properties": ORDINARY_SCHEMAS}}}]
    prompt = prompt_of(model_of(name), [ASKED], tools=tools)
    assert [key for key in ORDINARY_SCHEMAS if key not in prompt] == []


@each_template
def test_a_thought_at_the_start_of_a_past_answer_is_not_doubled(name):
    model = model_of(name)
    if habits := model.chat_format().thoughts:
        start, end = habits.syntax.start, habits.syntax.end
        messages = [ASKED, {"role": "assistant", "content": f"{start}zeta{end}Said."}]
        turn = prompt_of(model, messages).partition("Asked.")[2]
        assert turn.endswith("Said.") and turn.count(start) <= 1


@each_template
def test_an_answer_that_speaks_of_a_thoughts_tags_is_whole(name):
    model = model_of(name, "text")
    if habits := model.chat_format().thoughts:
        start, end = habits.syntax.start, habits.syntax.end
        for said in (f"Close it with `{end}`, like so.", f"Put it between {start} and {end}."):
            assert said in prompt_of(model, [ASKED, {"role": "assistant", "content": said}, ASKED])


@each_template
def test_thinking_can_be_turned_off(name):
    model = model_of(name)
    if model.chat_format().thoughts:
        reasoning = chat(model, enable_thinking=False).generations[0].reasoning
        assert reasoning is None or (reasoning.starts and reasoning.budget == 0)
        assert run(model, "Yes." + END, enable_thinking=False).parts == ("", "Yes.", [])
        assert run(model, thought_script(model) + "Yes." + END).parts == ("Hm.", "Yes.", [])


def test_templates_get_what_their_authors_assume():
    assert prompt_of(model_of("Qwen-QwQ-32B"), [ASKED]).endswith("<think>\n")
    assert "Asked." in prompt_of(model_of("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use"), [ASKED])
    days = [datetime.now(UTC)]
    prompt = prompt_of(model_of("meta-llama-Llama-3.1-8B-Instruct"), [ASKED])
    assert any(f"Today Date: {day:%d %b %Y}" in prompt for day in [*days, datetime.now(UTC)])
    step = model_of("stepfun-ai-Step-3.5-Flash")
    assert prompt_of(step, [ASKED], enable_thinking=False).endswith("<think>\n\n</think>\n\n")


def test_granites_answer_loses_its_tags_only_where_the_prompt_asked_for_them():
    model, script = model_of("ibm-granite-granite-3.3-2B-Instruct", "text"), "<response>Yes.</response>"
    assert run(model, "<think>Hm.</think>" + script, enable_thinking=True).parts == ("Hm.", "Yes.", [])
    assert run(model, script).content == script
