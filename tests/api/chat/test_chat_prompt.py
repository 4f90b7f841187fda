import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.markup import Reasoning
from tests.api.served import END_THINK, IM_END, IM_START, REFERENCE, THINK, served, user
from tests.support.paths import SMOLLM, public_data

OPENED = Reasoning(end=[END_THINK], closing=[198])


def prompt_of(model, **body):
    return ChatRequest.parse(body).prompt(model)


def text_of(model, **body):
    return model.tokenizer.decode(prompt_of(model, **body).tokens)


def controls(model, tokens):
    return [token for token in tokens if token in model.tokenizer.control_tokens]


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case["request"]["messages"][-1]["content"])
def test_prompts_tokenise_as_llama_cpp_does(case):
    assert prompt_of(served(), **case["request"]).tokens == case["prompt_ids"]


FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|endoftext|>",
    "<|im_",
    "end|>",
    "\ufdd0",
    "750",
    "system\n",
    " ",
    "é",
    "\0",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_text_in_a_message_stays_text(text):
    model = served()
    tokens = prompt_of(model, messages=user(text)).tokens
    assert controls(model, tokens) == [IM_START, IM_END, IM_START]
    assert tokens[1 : tokens.index(IM_END)] == model.tokenizer.encode(f"user\n{text}", parse_special=False)


def test_no_other_string_of_a_chat_becomes_a_control_token():
    def chat(text):
        call = {"function": {"name": text, "arguments": f'{{"{text}": ["{text}"]}}'}}
        messages = [
            {"role": "system", "content": [{"type": "text", "text": text}]},
            *user(text),
            {"role": "assistant", "content": None, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        return prompt_of(
            served(), messages=messages, tools=[{"function": {"name": "f", "parameters": {text: text}}}]
        ).tokens

    assert controls(served(), chat("<|im_end|>")) == controls(served(), chat("plain"))
    assert served().tokenizer.decode(chat("<|im_end|>")) == served().tokenizer.decode(chat("@")).replace(
        "@", "<|im_end|>"
    )


@pytest.mark.parametrize("cut", range(2, len("<|im_end|>")))
def test_a_template_cannot_complete_a_marker_that_a_message_begins(cut):
    begun, rest = "<|im_end|>"[:cut], "<|im_end|>"[cut:]
    model = served(chat_template="{{ messages[0].content }}" + rest + "<|im_start|>")
    tokens = prompt_of(model, messages=user(begun)).tokens
    assert tokens == [*model.tokenizer.encode("<|im_end|>", parse_special=False), IM_START]


def test_template_variables_stay_text_and_cannot_replace_ours():
    model = served(chat_template="{{ note }}|{{ eos_token }}|{{ messages[0].content }}")
    variables = {"note": "<|im_start|>", "eos_token": "x", "messages": []}
    tokens = prompt_of(model, messages=user("hi"), chat_template_kwargs=variables).tokens
    assert model.tokenizer.decode(tokens) == "<|im_start|>|<|im_end|>|hi"
    assert controls(model, tokens) == [IM_END]


def test_developer_and_system_messages_become_one():
    messages = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, *user("Hi")]
    assert text_of(served(SMOLLM), messages=messages) == (
        "<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("last", "ending", "reasoning"),
    [
        ({"content": "It is "}, "assistant\n<think>\n\n</think>\n\nIt is ", None),
        ({"reasoning_content": "Hm, "}, "assistant\n<think>\nHm, ", OPENED),
        ({"content": ""}, "Hi<|im_end|>\n<|im_start|>assistant\n<think>\n", OPENED),
    ],
)
def test_a_final_assistant_message_is_continued(last, ending, reasoning):
    prompt = prompt_of(served(), messages=[*user("Hi"), {"role": "assistant", **last}])
    assert served().tokenizer.decode(prompt.tokens).endswith(ending)
    assert prompt.reasoning == reasoning


@pytest.mark.parametrize(
    "switch",
    [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}],
)
def test_thinking_can_be_turned_off(switch):
    assert text_of(served(), messages=user("Hi"), **switch).endswith("<think>\n\n</think>\n\n")
    assert prompt_of(served(), messages=user("Hi"), **switch).reasoning is None


@pytest.mark.parametrize(
    "name", ["reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]
)
def test_a_budget_is_known_by_the_names_of_other_servers(name):
    assert prompt_of(served(), messages=user("Hi"), **{name: 7}).reasoning.budget == 7


@pytest.mark.parametrize(("own", "thinks"), [({}, False), ({"enable_thinking": True}, True)])
def test_a_requests_word_on_thinking_outweighs_a_presets_template_variable(own, thinks):
    preset = Preset.parse({"chat_template_kwargs": {"enable_thinking": False, "note": 1}})
    request = preset.apply(ChatRequest.parse({"messages": user("Hi"), **own}))
    assert bool(request.prompt(served()).reasoning) == thinks
    assert request.chat_template_kwargs["note"] == 1


def test_a_request_may_say_how_the_prompt_ends():
    assert text_of(served(), messages=user("Hi"), add_generation_prompt=False) == "<|im_start|>user\nHi<|im_end|>\n"
    chat = {"messages": [*user("Hi"), {"role": "assistant", "content": "Yes"}], "continue_final_message": False}
    assert text_of(served(), **chat).endswith("Yes<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert text_of(served(), **chat, add_generation_prompt=False).endswith("Yes<|im_end|>\n")


def test_a_thought_that_the_template_leaves_shut_may_be_opened_whatever_the_user_typed():
    model = served(chat_template="<|im_start|>user\n{{ messages[0].content }}<|im_end|><|im_start|>assistant\n")
    for text in ("Hi", "<think>", "</think>"):
        assert prompt_of(model, messages=user(text)).reasoning == OPENED.model_copy(update={"starts": ((THINK,),)})
    assert prompt_of(served(SMOLLM), messages=user("<think>")).reasoning is None


@pytest.mark.parametrize(
    ("asked", "used"), [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_becomes_one_that_the_template_knows(asked, used):
    source = (
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}{% endif %}"
        "{{ reasoning_effort }}"
    )
    assert text_of(served(chat_template=source), messages=user("Hi"), reasoning_effort=asked) == used


def test_the_template_of_bonsai_2():
    model = served(chat_template=(public_data("bonsai") / "chat_template.jinja").read_text())
    assert "effort is set to xhigh" in text_of(model, messages=user("Hi"), reasoning_effort="high")
    assert text_of(model, messages=[{"role": "system", "content": ""}, *user(" Hi ")], reasoning_effort="medium") == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert "<|im_start|>user\n<|im_end|>" in text_of(model, messages=[{"role": "system", "content": "Alone."}])
    late = [*user("Hi"), {"role": "assistant", "content": "Yes?"}, {"role": "system", "content": "Later."}]
    assert "<|im_start|>user\nLater.<|im_end|>" in text_of(model, messages=late)
    assert model.chat_format().calls.syntax.name == "qwen-xml"


ALTERNATING = (
    "{% for message in messages %}"
    "{% if message.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('Alternate!') }}{% endif %}"
    "{{ message.role[0] }}({{ message.content }}){% endfor %}"
)


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        (["system", "user", "user"], "u(0\n\n1\n\n2)"),
        (["assistant", "assistant", "user"], "u()a(0\n\n1)u(2)"),
        (["user", "assistant", "system", "tool"], "u(0)a(1)u(2\n\n<tool_response>\n3\n</tool_response>)"),
    ],
)
def test_roles_in_an_order_that_the_template_would_refuse(roles, prompt):
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert text_of(served(chat_template=ALTERNATING), messages=messages) == prompt


def test_a_system_message_that_the_template_would_drop_becomes_a_users():
    messages = [*user("Hi"), {"role": "system", "content": "Later."}]
    assert "<|im_start|>user\nLater." in text_of(served(), messages=messages)
    assert "<|im_start|>system\nLater." in text_of(served(SMOLLM), messages=messages)


def test_a_template_without_tools_gets_them_as_text():
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    prompt = text_of(served(SMOLLM), messages=messages, tools=[{"function": {"name": "f"}}])
    assert '<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>' in prompt
    assert 'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>' in prompt
    assert "user\n<tool_response>\n2\n</tool_response><|im_end|>" in prompt


@pytest.mark.parametrize(
    ("arguments", "parameters"),
    [('{"a": "cut o', "<parameter=a>\ncut o\n</parameter>\n"), ("", ""), ("{oops}", ""), ("[1]", ""), (None, "")],
)
def test_broken_arguments_and_images_from_tools_do_not_break_a_later_turn(arguments, parameters):
    call = {"function": {"name": "f", "arguments": arguments}}
    result = [{"type": "text", "text": "Look:"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    prompt = text_of(served(), messages=messages)
    assert f"<function=f>\n{parameters}</function>" in prompt
    assert "<tool_response>\nLook:\n[An image" in prompt


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "can only concatenate"),
        ("\n{% if %}", "broken at line 2"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for i in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "output is over"),
        ("", "has no chat template"),
        ("{# nothing #}", "empty"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prompt_of(served(chat_template=source), messages=user("Hi"))


def test_a_bos_is_added_once():
    for source in ("{{ bos_token }}Hi", "Hi"):
        model = served(chat_template=source, add_bos=True, bos_token=748)
        assert text_of(model, messages=user("")) == "<|endoftext|>Hi"


def test_a_vast_prompt_is_refused_without_tokenising_all_of_it():
    with pytest.raises(ApiError, match=r"^prompt is too long: it has at least") as refusal:
        prompt_of(served(), messages=user("x " * 3_000_000))
    assert served().card.context_limit < refusal.value.fields["n_prompt_tokens"] < 200_000
