"""What the blocks, parts and items of each dialect become in the prompt."""

import pytest

from bonsaiq.api.dialects.anthropic import MessagesRequest
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.parts import IMAGE_NOTE
from bonsaiq.api.dialects.responses import ResponsesRequest
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.served import served, user

TOOLS = [{"name": "first"}, {"name": "second"}]
DOCUMENT = {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Body."}}
FOUND = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "Found."}]}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "first", "input": {}}]}


def text_of(request_type, **body):
    return served().tokenizer.decode(request_type.parse(body).plan(served()).generations[0].prompt)


def callable_of(request_type, **body):
    return [tool.name for tool in request_type.parse(body).offer().callable_tools()]


def test_documents_and_search_results_reach_the_model_from_a_user_and_from_a_tool():
    parts = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Part."}]}}
    shown = (
        "<document>\nTitle: T\nContext: C\nBody.\n</document>\n<search_result>\nTitle: T\nSource: S\nFound.\n"
        "</search_result>\n<document>\nPart.\n</document>"
    )
    blocks = [DOCUMENT, FOUND, parts]
    assert f"user\n{shown}<|im_end|>" in text_of(MessagesRequest, messages=user(blocks))
    result = {"type": "tool_result", "tool_use_id": "1", "content": [*blocks, PDF]}
    assert f"{shown}\n{IMAGE_NOTE}" in text_of(MessagesRequest, messages=[*user("Hi"), USE, *user([result])])


@pytest.mark.parametrize(
    ("state", "shown"), [({"is_error": True}, "Error: No."), ({"status": "failed"}, "Error: No."), ({}, "No.")]
)
def test_the_model_sees_that_a_tool_failed(state, shown):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No.", **state}
    assert f"<tool_response>\n{shown}\n" in text_of(MessagesRequest, messages=[*user("Hi"), USE, *user([result])])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "reasoning": "Hm."},
    ],
)
def test_a_thinking_part_in_a_chat_is_the_thought(part):
    content = [{"type": "redacted_thinking", "data": "x"}, part, {"type": "text", "text": "Yes"}]
    assert text_of(ChatRequest, messages=[*user("Hi"), {"role": "assistant", "content": content}]).endswith(
        "<think>\nHm.\n</think>\n\nYes"
    )


def test_a_chats_older_and_custom_calls_are_calls():
    def round_trip(asked, answered):
        return text_of(
            ChatRequest, messages=[*user("Hi"), {"role": "assistant", **asked}, {"content": "2", **answered}]
        )

    function = {"name": "f", "arguments": '{"input": "1"}'}
    usual = round_trip({"tool_calls": [{"function": function}]}, {"role": "tool"})
    assert round_trip({"function_call": function}, {"role": "function", "name": "f"}) == usual
    custom = {"type": "custom", "custom": {"name": "f", "input": "1"}}
    assert round_trip({"tool_calls": [custom]}, {"role": "tool"}) == usual


def test_calls_that_a_responses_client_ran_for_another_server_are_kept():
    items = [
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "/home", "stderr": ""}]},
        {"type": "mcp_call", "id": "2", "name": "look", "arguments": "{}", "error": "Nobody there."},
    ]
    prompt = text_of(ResponsesRequest, input=[*user("Hi"), *items])
    texts = ["<function=shell>", '["pwd"]', '"stdout": "/home"', "<function=look>", "Error: Nobody there."]
    assert sorted(texts, key=prompt.index) == texts


def test_anthropics_tool_changes():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    added = change("tool_addition", type="tool_definition", definition={"name": "third", "input_schema": {}})
    removed = change("tool_removal", type="tool_reference", name="first")
    restored = change("tool_addition", type="tool_reference", name="first")
    body = {"tools": TOOLS, "messages": [*user("Hi"), added, removed]}
    assert callable_of(MessagesRequest, **body) == ["second", "third"]
    prompt = text_of(MessagesRequest, **body)
    texts = ['"name": "first"', '"name": "third"', "Hi", "third is now available", "first is no longer available"]
    assert sorted(texts, key=prompt.index) == texts
    with pytest.raises(InvalidRequest, match="'first', which is not among the tools on offer"):
        callable_of(MessagesRequest, **body, tool_choice={"type": "tool", "name": "first"})
    assert callable_of(MessagesRequest, tools=TOOLS, messages=[*user("Hi"), removed, restored]) == ["first", "second"]


@pytest.mark.parametrize(
    ("update", "names"),
    [
        ({"add": [{"definition": {"type": "function", "name": "third"}}]}, ["first", "second", "third"]),
        ({"remove": [{"type": "function", "name": "first"}]}, ["second"]),
        ({"remove": [{"type": "namespace", "name": "space"}]}, ["first"]),
        ({"replace": [{"reference": {"type": "function", "namespace": "space", "name": "second"}}]}, ["second"]),
        ({"replace": []}, []),
    ],
)
def test_responses_tool_changes(update, names):
    tools = [TOOLS[0], {"type": "namespace", "name": "space", "tools": TOOLS[1:]}]
    items = [*user("Hi"), {"type": "configuration_update", "tools": update}]
    assert callable_of(ResponsesRequest, tools=tools, input=items) == names


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(mode):
    chat = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "second"}}]}}
    flat = {"mode": mode, "tools": [{"type": "function", "name": "second"}, {"type": "web_search"}]}
    body = {"messages": user("Hi"), "input": "Hi", "tools": TOOLS}
    for request_type, choice in [(ChatRequest, chat), (ResponsesRequest, flat)]:
        limited = body | {"tool_choice": {"type": "allowed_tools", **choice}}
        assert callable_of(request_type, **limited) == ["second"]
        assert request_type.parse(limited).offer().choice == mode
        assert text_of(request_type, **limited) == text_of(request_type, **body)
        with pytest.raises(InvalidRequest, match=r"tool_choice: .*'second', which `tools` does not hold"):
            callable_of(request_type, **limited | {"tools": TOOLS[:1]})


def test_a_system_message_may_last_for_one_turn():
    chat = [*user("Hi"), {"role": "system", "content": "Briefly.", "clear_at": "next_user_message"}]
    assert "Briefly." in text_of(MessagesRequest, messages=chat)
    assert "Briefly." not in text_of(
        MessagesRequest, messages=[*chat, {"role": "assistant", "content": "Y"}, *user("So")]
    )


def test_between_tools_is_thinking_turned_off():
    prompt = text_of(MessagesRequest, messages=user("Hi"), thinking={"type": "between_tools"})
    assert prompt == text_of(MessagesRequest, messages=user("Hi"), thinking={"type": "disabled"})


TOO_MANY_CHANGES = [{"type": "configuration_update", "tools": {"replace": []}}] * 2049


@pytest.mark.parametrize(
    ("request_type", "body", "cause"),
    [
        (MessagesRequest, {"messages": user([PDF])}, r"content\[0\]: is a document with the source 'base64'"),
        (MessagesRequest, {"messages": user([DOCUMENT | {"source": {"type": "text"}}])}, "document whose"),
        (MessagesRequest, {"messages": user([FOUND | {"content": 5}])}, "search_result whose content should be text"),
        (MessagesRequest, {"messages": user(USE["content"])}, "tool_use block belongs in a message of the assistant"),
        (MessagesRequest, {"messages": user([{"type": "tool_addition"}])}, "needs a `tool`"),
        (MessagesRequest, {"messages": user([{"type": "text"}])}, r"content\[0\]: should be"),
        (ChatRequest, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "needs a `function`"),
        (ChatRequest, {"messages": user("Hi"), "tool_choice": {"type": "allowed_tools"}}, "allowed_tools: is required"),
        (ResponsesRequest, {}, "input: is required"),
        (ResponsesRequest, {"input": "Hi", "prompt": {"id": "p"}}, "prompt: there are no saved prompts"),
        (ResponsesRequest, {"input": "Hi", "include": ["message.output_text.logprobs"]}, r"include\[0\]: message"),
        (ResponsesRequest, {"input": "Hi", "tools": TOOLS * 2}, "two of them are called first"),
        (ResponsesRequest, {"input": TOO_MANY_CHANGES}, "2048 times at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(request_type, body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        text_of(request_type, **body)
