"""Every field and block that a client can send is honoured, refused by name, or in the docs as without effect."""

import json
import re
from functools import cache

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from bonsaiq.api.dialects.anthropic import MessagesRequest
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.completions import CompletionsRequest
from bonsaiq.api.dialects.llama import LlamaRequest
from bonsaiq.api.dialects.responses import ResponsesRequest
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.dialects.sdk_walk import NAMES, SAMPLES, Refusal, Walk
from tests.api.request.test_request_fields import SETTINGS
from tests.api.served import served, user
from tests.support.paths import ROOT

# What shapes a reply besides its jobs. Other tests show what each does.
BESIDE_THE_JOBS = {
    "model", "user", "store", "stream", "stream_options", "metadata", "previous_response_id", "echo", "return_tokens",
    "return_progress", "response_fields", "reasoning_format",
}  # fmt: skip
CALLS = [{"id": name, "name": name} for name in reversed(NAMES)]
HISTORY = {
    ChatRequest: [*user("Hi"), {"role": "assistant", "tool_calls": [{"function": call, **call} for call in CALLS]}],
    MessagesRequest: [*user("Hi"), {"role": "assistant", "content": [{"type": "tool_use", **call} for call in CALLS]}],
    ResponsesRequest: [*user("Hi"), *({"type": "function_call", "call_id": call["id"], **call} for call in CALLS)],
}
# It ends every history, and goes to the call of its id if there is one.
LAST_ID = SAMPLES[str][-1]
RESULT = {
    ChatRequest: {"role": "tool", "tool_call_id": LAST_ID, "content": "Done."},
    MessagesRequest: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": LAST_ID, "content": "Done."}]},
    ResponsesRequest: {"type": "function_call_output", "call_id": LAST_ID, "output": "Done."},
}


def listed(*rows):
    """The names that the docs list for these dialects as without effect."""
    section = (ROOT / "docs/api.md").read_text().split("\n### Without effect\n")[1].split("\n#")[0]
    lists = dict(entry.split(": ", 1) for entry in section.split("\n- ")[1:])
    return {name for row in rows for name in re.findall("`([^`]+)`", lists[row])}


def outcome_of(request_type):
    model = served(chat_template="{{ reasoning_effort }}" + served().card.chat_template)

    @cache
    def of_json(text):
        body = json.loads(text)
        for name in ("messages", "input"):
            if isinstance(body.get(name), list):
                body[name] = [*HISTORY[request_type], *body[name], RESULT[request_type]]
        try:
            request = request_type.parse(body)
            jobs = [job.pack() for job in request.plan(model).generations]
        except InvalidRequest as error:
            return Refusal(error)
        references = [item.id for item in getattr(request, "input", ()) if item.type == "item_reference"]
        return repr([jobs, references, request.model_dump(include=BESIDE_THE_JOBS)])

    return lambda body: of_json(json.dumps(body))


TOOLS = [{"name": name} for name in NAMES]
CHAT = {"messages": user("Well?"), "tools": TOOLS, "logprobs": True}
RESPONSES = {"input": user("Well?"), "tools": [*TOOLS, {"type": "namespace", "name": "alpha", "tools": TOOLS}]}
MESSAGES = {"messages": user("Well?"), "tools": TOOLS, "thinking": {"type": "adaptive"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_type", "sdk_types", "base", "rows"),
    [
        (ChatRequest, [chat_create_params.CompletionCreateParamsStreaming], CHAT, ["OpenAI's", "Chat"]),
        (
            CompletionsRequest,
            [completion_create_params.CompletionCreateParamsStreaming],
            {"prompt": "Hi"},
            ["OpenAI's"],
        ),
        (
            ResponsesRequest,
            [response_create_params.ResponseCreateParamsStreaming],
            RESPONSES,
            ["OpenAI's", "Responses"],
        ),
        (
            MessagesRequest,
            [module.MessageCreateParamsStreaming for module in (message_create_params, beta_message_create_params)],
            MESSAGES,
            ["Messages"],
        ),
    ],
    ids=["chat", "completions", "responses", "messages"],
)
def test_the_sdks_own_types(request_type, sdk_types, base, rows):
    walk = Walk(outcome_of(request_type), listed(*rows))
    for sdk_type in sdk_types:
        walk.fields(sdk_type, base | {"seed": 7})
    assert sorted(walk.ignored) == []
    assert sorted(listed(*rows[1:]) - walk.documented) == []


# The options of /completion in llama-server's README, each with a value that is not its default.
LLAMA_OPTIONS = {
    **SETTINGS,
    "prompt": {"prompt_string": "Ho"},
    "n_predict": 3,
    "n_indent": 2,
    "n_keep": 2,
    "n_cmpl": 2,
    "n_cache_reuse": 2,
    "stream": True,
    "stop": ["."],
    "grammar": 'root ::= "a"',
    "json_schema": {},
    "n_probs": 2,
    "logprobs": 2,
    "t_max_predict_ms": 2,
    "id_slot": 2,
    "cache_prompt": False,
    "return_tokens": True,
    "timings_per_token": True,
    "return_progress": True,
    "sse_ping_interval": 2,
    "post_sampling_probs": True,
    "response_fields": ["content"],
    "lora": [{"id": 0, "scale": 1}],
}
LLAMA_CHAT_OPTIONS = {
    "chat_template_kwargs": {"enable_thinking": False},
    "reasoning_format": "none",
    "reasoning_control": True,
    "n_probs": 2,
    "return_progress": True,
}


def test_the_options_of_llama_server():
    without_effect, refused = set(), set()
    for request_type, base, options in [
        (LlamaRequest, {"prompt": "Hi", "seed": 7}, LLAMA_OPTIONS),
        (ChatRequest, {"messages": user("Hi"), "seed": 7}, LLAMA_CHAT_OPTIONS),
    ]:
        outcome = outcome_of(request_type)
        for name, value in options.items():
            changed = outcome(base | {name: value})
            if isinstance(changed, Refusal):
                assert changed.startswith(f"{name}: ")
                refused.add(name)
            elif changed == outcome(base):
                without_effect.add(name)
    assert without_effect == listed("llama-server's")
    assert refused == {"lora"}
