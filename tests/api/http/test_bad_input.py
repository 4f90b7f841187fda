"""Bad input is a 4xx that names the cause, and nothing is queued."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bonsaiq.api.dialects.anthropic import Messages
from bonsaiq.api.dialects.chat import Chat
from bonsaiq.api.dialects.completions import Completions
from bonsaiq.api.dialects.llama import Llama, LlamaInfill
from bonsaiq.api.dialects.ollama import OllamaChat, OllamaGenerate
from bonsaiq.api.dialects.responses import Responses
from bonsaiq.api.http.body import MAX_PARTS, MAX_VALUES, parse_json
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.uploads import MAX_BODY_BYTES
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import Generation
from tests.api.served import coder, user

CHAT = "/v1/chat/completions"
HEADERS = {"X-Tenant": "careless"}
GRAMMAR = 'root ::= "a"'
TOOL = {"type": "function", "function": {"name": "f"}}


def refusal(api, path, content, status=400):
    response = api.http.post(path, content=content, headers=HEADERS)
    assert response.status_code == status, response.text
    assert api.jobs(HEADERS) == []
    error = response.json()["error"]
    assert error["code"] == status
    assert len(error["message"]) < 400
    return error


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion", "/v1/jobs", "/tokenize", "/detokenize"])
def test_bodies_that_are_not_json(api, path):
    for content, cause in [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "trailing comma at line 1 column 16"),
        (b'{"temperature": NaN}', "NaN is not a JSON number"),
        (b'{"prompt":\r\n "a" "b"}', "line 2 column 6"),
        (b'{"\\ud800": 1}', "lone surrogate"),
        (b'{"a": %b}' % (b"[" * 200 + b"]" * 200), "200 levels"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "\\udc00"}', "surrogate"),
        (b'{"prompt": "\xff"}', "invalid unicode"),
        (b"[" * 100_000, "200 levels"),
        (b'{"seed": %b}' % (b"9" * 5000), "number out of range"),
        (b"[]", "must be a JSON object"),
    ]:
        assert cause in refusal(api, path, content)["message"]


BAD_SETTINGS = [
    ({"temperature": "0.5"}, "temperature: should be a valid number"),
    ({"temperature": True}, "temperature: should be a valid number"),
    ({"temperature": 1e300}, "temperature: should be less than"),
    ({"top_p": 10**400}, "top_p: "),
    ({"top_k": 1.5}, "top_k: should be a valid integer"),
    ({"top_k": 2**40}, "top_k: should be less than"),
    ({"seed": 2**64}, "seed: should be less than"),
    ({"stream": "true"}, "stream: should be a valid boolean"),
    ({"max_tokens": -2}, "max_tokens: should be greater"),
    ({"n": 0}, "n: should be greater"),
    ({"n": 129}, "n: should be less"),
    ({"mirostat": 3}, "mirostat: should be 0, 1 or 2"),
    ({"repeat_penalty": 0}, "repeat_penalty: should be greater than 0"),
    ({"dry_penalty_last_n": -2}, "dry_penalty_last_n: "),
    ({"dry_sequence_breakers": ["a\0"]}, "NUL"),
    ({"dry_sequence_breakers": "a, b"}, "dry_sequence_breakers: should be a list"),
    ({"stop": [1]}, "stop[0]: should be a valid string"),
    ({"stop": ["x"] * 257}, "stop: "),
    ({"samplers": 3}, "samplers: "),
    ({"logit_bias": {"768": 1}}, "logit_bias: unknown token id 768"),
    ({"logit_bias": {"-1": 1}}, "logit_bias: unknown token id -1"),
    ({"logit_bias": {"1": "2"}}, "logit_bias: a bias should be a number"),
    ({"logit_bias": [1, 2]}, "logit_bias: should map"),
    ({"logit_bias": [[token, False] for token in range(768)]}, "bans every token"),
    ({"priority": "urgent"}, "priority: "),
    ({"deadline": 0}, "deadline: "),
    ({"model": 1}, "model: should be a valid string"),
    ({"guided_choice": ["a"]}, "guided_choice: "),
    ({"grammar": 'root ::= "a"\nb ::= ('}, "line 2"),
    ({"grammar": "root ::= missing"}, "missing"),
    ({"grammar": 'root ::= "\0"'}, "NUL"),
    ({"grammar": "root ::= <[768]>"}, "768"),
    ({"grammar": GRAMMAR, "grammar_root": "ro\0ot"}, "NUL"),
    ({"grammar": GRAMMAR, "grammar_root": "other"}, "other"),
    ({"grammar": GRAMMAR, "grammar_lazy": True}, "grammar_triggers"),
    ({"grammar": GRAMMAR, "grammar_lazy": True, "grammar_triggers": [{"type": 2, "value": "("}]}, "bad pattern"),
    ({"grammar": GRAMMAR, "grammar_lazy": True, "grammar_triggers": [{"type": 4}]}, "grammar_triggers[0].type"),
    ({"grammar": GRAMMAR, "json_schema": {}}, "grammar and json_schema"),
    ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ({"json_schema": {"$ref": "other.json"}}, "$ref"),
    ({"response_format": {"type": "json_object", "schema": {"type": "text"}}}, "response_format: "),
    ({"regex": "(a"}, "regex"),
    ({"json_schema": "{}"}, "json_schema: should be a JSON Schema"),
    ({"response_format": {"type": "xml"}}, "response_format.type: "),
    ({"response_format": {"type": "json_schema"}}, "`json_schema.schema` is required"),
]


@pytest.mark.parametrize(("fields", "cause"), BAD_SETTINGS, ids=[cause for _, cause in BAD_SETTINGS])
def test_settings(api, fields, cause):
    for path, body in [
        (CHAT, {"messages": user("Hi"), "stream": True}),
        ("/completion", {"prompt": "Hi"}),
        ("/v1/jobs", {"prompt": "Hi"}),
    ]:
        assert cause in refusal(api, path, json.dumps(body | fields))["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {}, "messages: is required"),
        (CHAT, {"messages": []}, "messages: "),
        (CHAT, {"messages": ["Hi"]}, "messages[0]: should be an object"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role: "),
        (CHAT, {"messages": user(5)}, "messages[0].content: should be a valid string"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "'image_url', and only text is supported"),
        (CHAT, {"messages": user("Hi"), "tools": [TOOL, TOOL]}, "tools: two of them are called f"),
        (CHAT, {"messages": user("Hi"), "tools": [{"function": {"name": "a>b"}}]}, "tools[0].function.name: "),
        (CHAT, {"messages": user("Hi"), "tools": [TOOL], "grammar": GRAMMAR}, "not with a `grammar`"),
        (CHAT, {"messages": user("Hi"), "tool_choice": TOOL}, "tool_choice: it asks for 'f'"),
        (CHAT, {"messages": user("Hi"), "echo": True}, "echo: "),
        ("/v1/responses", {"input": [{"type": "compaction"}]}, "input[0]: items of the type"),
        ("/v1/responses", {"input": user([{"type": "input_image"}])}, "only text is supported"),
        (CHAT, {"messages": user("Hi"), "tool_choice": "required"}, "tool_choice: "),
        (CHAT, {"messages": user("Hi"), "reasoning_effort": "some"}, "reasoning_effort: "),
        (CHAT, {"messages": user("Hi"), "reasoning_budget": -2}, "reasoning_budget: "),
        (CHAT, {"messages": user("Hi"), "top_logprobs": 2}, "top_logprobs: needs `logprobs`"),
        (CHAT, {"messages": user("Hi"), "chat_template_kwargs": {"enable_thinking": "no"}}, "enable_thinking: "),
        ("/v1/completions", {"prompt": [768]}, "prompt: unknown token id 768"),
        ("/v1/completions", {"prompt": [[1], [-1]]}, "prompt[1]: unknown token id -1"),
        ("/v1/completions", {"prompt": [10**4000]}, "unknown token id 1000"),
        ("/v1/completions", {"prompt": [1, True]}, "should be an integer"),
        ("/v1/completions", {"prompt": {"text": "Hi"}}, "prompt: should be a string"),
        ("/v1/completions", {"prompt": ""}, "prompt: is empty"),
        ("/v1/completions", {"prompt": []}, "prompt: is empty"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "128 at most"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of: "),
        ("/completion", {"prompt": "a", "n_probs": 999}, "n_probs: "),
        ("/v1/jobs", {}, "either `messages` or `prompt`"),
        ("/v1/jobs", {"prompt": "a", "messages": user("a")}, "either `messages` or `prompt`"),
        ("/tokenize", {"content": 1}, "content: "),
        ("/detokenize", {"tokens": [768]}, "tokens: unknown token id 768"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_of_one_route(api, path, body, cause):
    assert cause in refusal(api, path, json.dumps(body))["message"]


def test_a_number_too_large_to_be_finite(api):
    assert "finite" in refusal(api, "/completion", '{"prompt": "a", "min_p": 1e999}')["message"]


def test_text_that_the_tokenizer_gives_up_on(api):
    assert "white space" in refusal(api, "/tokenize", json.dumps({"content": " " * 2_000_000 + "a"}))["message"]


def test_an_overlong_prompt(api):
    error = refusal(api, "/completion", json.dumps({"prompt": [5] * 8192, "stream": True}))
    assert error["message"].startswith("prompt is too long")
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 8192, 8192)
    assert refusal(api, CHAT, json.dumps({"messages": user("x" * 9000)}))["n_prompt_tokens"] > 9000


def test_a_body_over_the_limit(api):
    assert "8 MiB" in refusal(api, CHAT, b" " * (MAX_BODY_BYTES + 1), 413)["message"]
    unannounced = (b" " * (1 << 20) for _ in range(9))
    assert "8 MiB" in refusal(api, CHAT, unannounced, 413)["message"]


def test_a_body_of_too_many_parts(api):
    assert "250,000 strings" in refusal(api, CHAT, json.dumps({"unused": [[]] * MAX_PARTS}), 413)["message"]
    assert "250,000 strings" in refusal(api, CHAT, json.dumps({"unused": ["\\"] * MAX_PARTS}), 413)["message"]
    at_the_limit = {"unused": [[]] * (MAX_PARTS - 5), "text": '{"\\[' * MAX_PARTS}
    assert parse_json(json.dumps(at_the_limit).encode()) == at_the_limit


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"tool_calls": [{"function": {"arguments": json.dumps([[]] * 1000)}}] * 300}]},
        {"input": [{"type": "function_call", "arguments": json.dumps([0] * MAX_VALUES)}]},
        {"messages": [{"content": [{"type": "tool_use", "input": json.dumps([0] * MAX_VALUES)}]}]},
        {"messages": [{"content": [{"type": "tool_use", "input": {"prompt": [0] * MAX_VALUES}}]}]},
        {"dry_sequence_breakers": json.dumps([0] * MAX_VALUES)},
        {"samplers": "k;" * MAX_VALUES},
    ],
)
def test_numbers_and_json_inside_strings_count_as_values(api, fields):
    assert "500,000 values" in refusal(api, CHAT, json.dumps(fields), 413)["message"]


def test_token_ids_and_plain_text_do_not():
    fields = {"prompt": [1] * MAX_VALUES, "tokens": [1] * MAX_VALUES, "input": "," * MAX_VALUES}
    assert parse_json(json.dumps(fields).encode()) == fields


def test_unknown_routes_and_methods(api):
    assert refusal(api, "/v1/moderations", b"{}", 404)["type"] == "not_found_error"
    assert api.http.get(CHAT).json()["error"]["code"] == 405


DIALECTS = [Chat, Completions, Llama, LlamaInfill, Messages, Responses, OllamaChat, OllamaGenerate]
WORDS = st.sampled_from(["", "a", "type", "text", "role", "user", "content", "schema", "value", "token", "\0", "5"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def assert_served_or_refused_by_name(dialect, name, value):
    plain = {"input": "Hi"} if dialect is Responses else {"prompt": "Hi", "messages": user("Hi")}
    body = json.dumps({**plain, "input_prefix": "a", "input_suffix": "b", name: value}).encode()
    try:
        generations = dialect(dialect.request_type.parse(parse_json(body)), coder()).generations
    except (InvalidRequest, ApiError) as error:
        # As a word of its own: `n` is a letter of any sentence.
        assert re.search(rf"(^|[ `]){name}\b", str(error))
    else:
        assert generations
        assert [Generation.unpack(generation.pack()) for generation in generations] == generations


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(max_examples=200)
@given(data=st.data())
def test_any_value_in_any_field_is_served_or_refused(dialect, data):
    name = data.draw(st.sampled_from(sorted(dialect.request_type.model_fields)))
    assert_served_or_refused_by_name(dialect, name, data.draw(VALUES))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_field_with_a_value_of_each_kind(dialect):
    """Random draws may never come to a field."""
    for name in dialect.request_type.model_fields:
        for value in ("a", -7, True, [None], {"type": "a"}):
            assert_served_or_refused_by_name(dialect, name, value)
