"""What a request's fields become in the queue."""

import codecs
import json

import pytest

from bonsaiq.api.dialects.anthropic import MessagesRequest
from bonsaiq.api.dialects.llama import LlamaRequest
from bonsaiq.api.dialects.responses import ResponsesRequest
from bonsaiq.grammar.schema.compile import regex_source, schema_source
from bonsaiq.protocol.constraint import GbnfSource, Trigger
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.markup import Reasoning
from bonsaiq.protocol.sampling import Sampling
from tests.api.harness import ANSWER
from tests.api.served import END_THINK, served, user

CHAT = "/v1/chat/completions"
GRAMMAR = 'root ::= "yes" | "no"'

# Every setting, each with a value of its own that is not the default.
SETTINGS = {
    "seed": 11,
    "logit_bias": [[5, 1.5]],
    "ignore_eos": True,
    "samplers": ["xtc", "temperature"],
    "temperature": 0.11,
    "dynatemp_range": 0.12,
    "dynatemp_exponent": 0.13,
    "top_k": 14,
    "top_p": 0.15,
    "min_p": 0.16,
    "typical_p": 0.17,
    "top_n_sigma": 0.18,
    "xtc_probability": 0.19,
    "xtc_threshold": 0.2,
    "min_keep": 21,
    "mirostat": 2,
    "mirostat_tau": 2.2,
    "mirostat_eta": 0.23,
    "repeat_penalty": 1.24,
    "repeat_last_n": 25,
    "presence_penalty": 0.26,
    "frequency_penalty": 0.27,
    "dry_multiplier": 0.28,
    "dry_base": 1.29,
    "dry_allowed_length": 30,
    "dry_penalty_last_n": 31,
    "dry_sequence_breakers": ["|"],
}


def generation_of(model=None, **body):
    [generation] = LlamaRequest.parse({"prompt": [5, 6]} | body).plan(model or served()).generations
    return generation


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_every_setting_reaches_the_worker(queued, path):
    assert set(SETTINGS) == set(Sampling.model_fields)
    [generation] = queued(path, prompt="Hi", messages=user("Hi"), stop="x", post_sampling_probs=True, **SETTINGS)
    assert generation.sampling == Sampling(**SETTINGS)
    assert (generation.stop, generation.post_sampling_probs) == (("x",), True)


def test_null_is_absent_and_the_model_has_a_say_in_defaults():
    model = served()
    card = model.card.model_copy(update={"sampling_defaults": {"temperature": 1.0, "top_k": 20}})
    text = type(model.text)(card)
    nulls = dict.fromkeys([*SETTINGS, "stop", "grammar", "json_schema", "n", "max_tokens", "response_format"])
    generation = generation_of(type(model)(text, model.route), **nulls | {"seed": 1, "top_k": 3.0})
    assert generation.sampling == Sampling(seed=1, temperature=1.0, top_k=3)
    assert (generation.max_tokens, generation.constraint) == (8190, None)


@pytest.mark.parametrize(
    ("body", "max_tokens"),
    [
        ({"n_predict": 1, "max_completion_tokens": 2, "max_tokens": 3}, 1),
        ({"n_predict": None, "max_completion_tokens": 2, "max_tokens": 3}, 2),
        ({"n_predict": -1, "max_tokens": 3}, 8190),
        ({"max_tokens": 10**100}, 8190),
        ({"max_tokens": 0, "prompt": [5] * 8192}, 0),
    ],
)
def test_the_token_limit(body, max_tokens):
    assert generation_of(**body).max_tokens == max_tokens


def test_a_job_says_whether_its_request_set_a_limit_within_the_context():
    limits = [{}, {"n_predict": -1}, {"n_predict": 10**9}, {"n_predict": 0}, {"n_predict": 5}]
    assert [generation_of(**limit).open_ended for limit in limits] == [True, True, True, False, False]


def test_seeds():
    for random in ({}, {"seed": -1}, {"seed": 4294967295}):
        assert len({generation_of(**random).sampling.seed for _ in range(3)}) > 1
    assert [generation_of(seed=seed).sampling.seed for seed in (0, -2, 2**63)] == [0, 2**64 - 2, 2**63]


@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        ({"7": -100, "5": False}, ((5, None), (7, -100.0))),
        ([[7, 1], [7, 0.5], [" the", 2]], ((7, 1.5), (275, 2.0))),
        ({" the": False, "275": 9}, ((275, None),)),
        ([[7, -(10**400)]], ((7, -1e30),)),
        ([], ()),
    ],
)
def test_logit_bias(bias, expected):
    assert generation_of(logit_bias=bias).sampling.logit_bias == expected


@pytest.mark.parametrize(
    "order",
    [
        ["top_k", "tfs_z", "typical_p", "temp"],
        "kyt",
        "top-k; typ_p;temperature;",
        "typical_p,top_k,typ_p,temperature,adaptive_p",
    ],
)
def test_the_order_of_samplers(order):
    assert generation_of(samplers=order).sampling.samplers == ("top_k", "typ_p", "temperature")


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (["top_k", "top_q"], "samplers: there is no stage 'top_q'; the stages are penalties, dry,"),
        (["dry"] * 32, "samplers: dry is listed twice"),
        ("kdk", "samplers: top_k is listed twice"),
        (["temp", "temperature"], "samplers: temperature is listed twice"),
    ],
)
def test_an_unknown_or_repeated_stage_is_refused(order, cause):
    with pytest.raises(InvalidRequest, match=cause):
        generation_of(samplers=order)


def test_strict_reaches_the_grammar_from_every_dialect():
    schema = {"properties": {"reasoning": {}, "answer": {}}}
    flat = {"type": "json_schema", "schema": schema}
    chat = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    strict = schema_source(schema, strict=True)
    assert strict != schema_source(schema)
    for request in [
        LlamaRequest.parse({"prompt": "Hi", "response_format": chat}),
        ResponsesRequest.parse({"input": "Hi", "text": {"format": flat | {"strict": True}}}),
        MessagesRequest.parse({"messages": user("Hi"), "output_config": {"format": flat}}),
    ]:
        assert request.plan(served()).generations[0].constraint == strict


def test_the_ways_to_send_a_schema():
    schema = {"type": "array", "items": {"type": "integer"}}
    for body, meant in [
        ({"json_schema": schema}, schema),
        ({"response_format": {"type": "json_object", "schema": schema}}, schema),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}, schema),
        ({"response_format": {"type": "json_object"}, "grammar": "", "json_schema": ""}, {"type": "object"}),
        ({"json_schema": {}}, {"type": "object"}),
    ]:
        assert generation_of(**body).constraint == schema_source(meant)
    assert generation_of(response_format={"type": "text"}).constraint is None
    assert generation_of(regex="[0-9]+").constraint == regex_source("[0-9]+")


def test_lazy_grammars():
    triggers = [{"type": 0, "token": 751}, {"type": 0, "value": "<think>"}]
    triggers += [{"type": kind, "value": "y"} for kind in (1, 2, 3)]
    body = {"grammar": 'start ::= "yes"', "grammar_root": "start", "grammar_triggers": triggers}
    assert generation_of(**body).constraint == GbnfSource(text=body["grammar"], root="start")
    assert generation_of(**body, grammar_lazy=True).constraint.triggers == (
        Trigger(kind="token", value=751),
        Trigger(kind="token", value=755),
        *(Trigger(kind=kind, value="y") for kind in ("word", "pattern", "pattern_full")),
    )


def test_a_constraint_binds_the_answer_of_a_thinking_model(queued):
    [generation] = queued(CHAT, messages=user("Hi"), grammar=GRAMMAR)
    assert (generation.constraint.text, generation.reasoning) == (GRAMMAR, Reasoning(end=[END_THINK], closing=[198]))
    assert queued(CHAT, messages=user("Hi"), grammar=GRAMMAR, enable_thinking=False)[0].reasoning is None


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_saved_on_windows_and_sent_by_curl(api, content_type):
    body = codecs.BOM_UTF8 + json.dumps({"prompt": "Hi"}, indent=1).replace("\n", "\r\n").encode()
    response = api.http.post("/completion?x=1", content=body, headers={"Content-Type": content_type})
    assert response.json()["content"] == ANSWER


def test_sillytavern(queued):
    body = {
        "prompt": "<|im_start|>user\nHi",
        "stream": True,
        "n_predict": 5,
        "max_tokens": 5,
        "max_new_tokens": 5,
        "num_predict": 5,
        "stop": ["\nAnn:", ""],
        "stopping_strings": ["\nAnn:", ""],
        "grammar": "",
        "grammar_string": "",
        "logit_bias": [],
        "rep_pen": 1.1,
        "repeat_penalty": 1.1,
        "repetition_penalty": 1.1,
        "repeat_last_n": 0,
        "top_k": 0,
        "top_a": 0,
        "adaptive_target": -0.01,
        "tfs_z": 1,
        "typical_p": 1,
        "top_n_sigma": 0,
        "mirostat": 0,
        "mirostat_mode": 0,
        "dynatemp_range": 0,
        "seed": -1,
        "logprobs": 10,
        "n_probs": 10,
        "cache_prompt": True,
        "ignore_eos": False,
        "dry_multiplier": 0,
        "dry_penalty_last_n": 0,
        "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
        "samplers": ["dry", "top_k", "tfs_z", "typical_p", "top_p", "min_p", "xtc", "temperature"],
        "sampler_order": [6, 0, 1, 3, 4, 2, 5],
        "banned_strings": [],
        "api_type": "llamacpp",
    }
    [generation] = queued("/completion", **body)
    assert (generation.prompt[0], generation.max_tokens, generation.stop) == (749, 5, ("\nAnn:",))
    assert generation.sampling.dry_sequence_breakers == ("\n", ":", '"', "*")
    assert (generation.constraint, generation.top_logprobs) == (None, 10)


PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
USAGE = {"include_usage": True, "continuous_usage_stats": True}


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"messages": PARTS, "stop": None, "ignore_eos": True, "stream_options": USAGE}, id="guidellm"),
        pytest.param({"messages": PARTS, "logprobs": None, "repetition_penalty": 1.0}, id="vllm bench"),
        pytest.param({"messages": [{"role": "system", "content": ""}, *user("Hi")]}, id="llmperf"),
        pytest.param({"messages": user("Hi"), "max_completion_tokens": 99, "n": 1, "tools": []}, id="LangChain"),
        pytest.param({"messages": user("Hi"), "user": "ann", "metadata": {"task": "title"}}, id="Open WebUI"),
    ],
)
def test_chat_clients(api, body):
    chunks = api.stream("/chat/completions", model="gpt-4o", **body)[:-1]
    assert "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"]) == ANSWER
