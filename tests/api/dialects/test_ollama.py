"""Ollama's dialect on the wire, with scripted workers."""

import json
from contextlib import closing, suppress

import ollama
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ollama._utils import convert_function_to_tool

from bonsaiq.api.dialects.llama import LlamaInfill
from bonsaiq.api.dialects.ollama import OllamaChat, OllamaEmbeddingsRequest, OllamaEmbedRequest, OllamaGenerate, Options
from bonsaiq.api.http.body import parse_json
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.uploads import MAX_BODY_BYTES
from bonsaiq.api.routes.ollama import template_of
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import InvalidRequest
from tests.api.access.test_tenants import entry, key
from tests.api.dialects.speakers import OllamaSpeaker
from tests.api.dialects.test_conversations import HI, THOUGHT_END, WEATHER, call
from tests.api.dialects.test_infill import QWEN_HOLE, dialect, prompt
from tests.api.harness import ANSWER, BREAK, ENDLESS, THOUGHT, Api, scripted_worker
from tests.api.http.test_bad_input import VALUES
from tests.api.served import coder, served, user
from tests.support.encoding import served_encoder
from tests.support.paths import DATA
from tests.support.redis_server import RedisServer, wait_until
from tests.support.scripted_model import END, run

CHAT, GENERATE = "/api/chat", "/api/generate"
CONFIG = """
[tenants.limited]
models = ["brief"]

[presets.brief]
model = "sapling"
max_tokens = 3
temperature = 0.25
stop = ["\\n"]
"""


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "bonsaiq.toml"
    config.write_text(CONFIG + entry("ann") + entry("limited"))
    with (
        RedisServer() as redis,
        scripted_worker(redis.url) as worker,
        Api(redis.url, "--config", config, "--keep-alive", 1) as running,
    ):
        running.started = worker.stepper.started
        yield running


def lines(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson"), response.text
    return [json.loads(line) for line in response.text.splitlines()]


def test_a_reply_is_a_stream_of_lines_unless_told_not_to(api):
    *parts, last = lines(api.post(CHAT, messages=user("Hi"), logprobs=True, top_logprobs=2))
    whole = api.whole(CHAT, messages=user("Hi"), logprobs=True, top_logprobs=2, stream=False)
    assert whole["message"] == {"role": "assistant", "content": ANSWER, "thinking": THOUGHT}
    assert "".join(part["message"]["content"] for part in parts) == ANSWER
    assert [entry for part in parts for entry in part["logprobs"]] == whole["logprobs"]
    assert (last["done_reason"], last["eval_count"], last["eval_duration"]) == ("stop", len(whole["logprobs"]), 2e7)


def test_keep_alives_are_lines_that_a_client_can_parse(keyed):
    """A background job waits while the tenant's others take both slots."""
    busy = keyed.post("/v1/jobs", key("ann"), model="sapling", prompt=ENDLESS, n=2).json()["ids"]
    for job_id in busy:
        keyed.await_status(job_id, "running", key("ann"))
    options = {"priority": "background"}
    with (
        ollama.Client(keyed.url, headers=key("ann"), trust_env=False) as client,
        closing(client.generate("sapling", ENDLESS, think=False, options=options, stream=True)) as parts,
    ):
        first = next(parts)
    for job_id in busy:
        keyed.http.delete(f"/v1/jobs/{job_id}", headers=key("ann"))
    assert (first.response, first.done) == ("", False)
    wait_until(lambda: keyed.jobs(key("ann"))[0]["status"] == "canceled", "the job to be cancelled")


def test_a_failure_in_a_stream_reaches_the_client(api):
    with (
        ollama.Client(api.url, trust_env=False) as client,
        pytest.raises(ollama.ResponseError, match="allows no token"),
    ):
        list(client.chat("any", user(BREAK), stream=True))


def test_options_become_the_job(queued):
    options = {"num_predict": 5, "seed": 4, "top_k": 3, "stop": ["x"], "mirostat": 2, "grammar": 'root ::= "a"'}
    [job] = queued(GENERATE, prompt="Hi", options=options | {"num_ctx": 9, "num_gpu": 1, "tfs_z": 1, "model": "no"})
    assert (job.max_tokens, job.sampling.seed, job.sampling.top_k, job.sampling.mirostat) == (5, 4, 3, 2)
    assert (job.stop, job.constraint.text) == (("x",), 'root ::= "a"')
    assert queued(GENERATE, prompt="Hi", options={"num_predict": -2})[0].open_ended


@pytest.mark.parametrize(("think", "shown"), [(None, "True|"), (True, "True|"), (False, "False|"), ("low", "True|low")])
def test_think(think, shown):
    model = served(chat_template="{{ enable_thinking }}|{{ reasoning_effort }}|{{ messages[-1].content }}")
    assert prompt(model, OllamaChat, messages=HI, think=think).startswith(f"{shown}|")


def test_a_request_that_says_nothing_loads_the_model(api, queued):
    for path in (CHAT, GENERATE):
        [job] = queued(path, keep_alive="5m")
        assert (len(job.prompt), job.max_tokens) == (1, 0)
        assert [(line["done"], line["done_reason"]) for line in lines(api.post(path))] == [(True, "load")]


@pytest.mark.parametrize("keep_alive", [0, 0.0, "0", "0s", "0m", "0ms"])
def test_a_request_to_unload_is_done_without_a_job(api, keep_alive):
    headers = {"X-Tenant": "leaving"}
    for path, said in [(CHAT, {"message": {"role": "assistant", "content": ""}}), (GENERATE, {"response": ""})]:
        reply = api.post(path, headers, keep_alive=keep_alive).json()
        assert reply.pop("created_at") and reply == {"model": "sapling", "done": True, "done_reason": "unload"} | said
    assert api.jobs(headers) == []
    assert api.whole(GENERATE, prompt="Hi", stream=False, keep_alive=keep_alive)["response"] == ANSWER
    assert api.whole(GENERATE, stream=False, keep_alive="0.5s")["done_reason"] == "load"


def test_a_suffix_is_filled_in():
    body = {"prompt": "def f():\n  ret", "suffix": "\n\nf()"}
    assert prompt(coder(), OllamaGenerate, **body) == prompt(coder(), OllamaGenerate, **body, raw=True) == QWEN_HOLE
    outcome = run(coder(), "\n\n <think> x \n<|file_sep|>", dialect=dialect(coder(), OllamaGenerate, **body))
    assert outcome.content == "\n\n <think> x \n"
    assert prompt(coder(), OllamaGenerate, prompt="a<|fim_pad|>", template="{{ .Prompt }}") == "a<|fim_pad|>"
    assert ".Suffix" in template_of(coder())
    assert template_of(served()) == served().card.chat_template


def test_a_call_that_is_cut_off_is_not_given():
    speaker, script = OllamaSpeaker(served()), f"Hm.{THOUGHT_END}{call(city='Oslo')}\n{call(city='Rome' * 50)}{END}"
    whole = speaker.whole(script, HI, [WEATHER], max_tokens=70)
    assert (speaker.hear(whole).calls, whole["done_reason"]) == ([("weather", {"city": "Oslo"})], "length")


def test_tools_as_clients_write_them():
    def weather(city: int | bool): ...

    tool = convert_function_to_tool(weather).model_dump(exclude_none=True)["function"]
    speaker = OllamaSpeaker(served())
    for sent in (7, True):
        script = f"Hm.{THOUGHT_END}{call(city=json.dumps(sent))}{END}"
        assert speaker.reply(script, HI, [tool]).calls == [("weather", {"city": sent})]
    assert speaker.reply(f"Hm.{THOUGHT_END}{call(city='Oslo')}{END}", HI, [tool]).calls != [
        ("weather", {"city": "Oslo"})
    ]
    empty = {"name": "weather", "parameters": {"type": "", "properties": None, "required": None}}
    assert speaker.reply(f"Hm.{THOUGHT_END}{call()}{END}", HI, [empty]).calls == [("weather", {})]


def test_results_bind_by_the_tools_name():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [{"role": "Tool", "tool_name": name, "content": name.upper()} for name in ("second", "first")]
    text = prompt(served(), OllamaChat, messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results])
    assert text.index("FIRST") < text.index("SECOND")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": HI, "options": {"top_k": "3"}}, "options.top_k: "),
        (CHAT, {"messages": HI, "options": {"temperature": "hot"}}, "options.temperature: "),
        (CHAT, {"messages": HI, "format": "yaml"}, 'format: should be "json"'),
        (CHAT, {"messages": HI, "format": {"type": "tree"}}, "format: "),
        (CHAT, {"messages": HI, "think": "much"}, "think: "),
        (CHAT, {"messages": [HI[0] | {"images": ["AAAA"]}]}, "messages[0].images[0]: has the type 'image', and only"),
        (CHAT, {"messages": user("x" * 9000)}, "prompt is too long"),
        (CHAT, {"keep_alive": [0]}, "keep_alive"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix: sapling has no fill-in-the-middle tokens"),
        (GENERATE, {"prompt": "a", "template": "{{ .System }}"}, "template: "),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "`system` need the template"),
        (GENERATE, {"prompt": "a", "context": [1, 2, 3]}, "context: should be that of an earlier reply"),
        (GENERATE, {"prompt": "a", "context": [-1]}, "context: unknown token id"),
        ("/api/embed", {"input": "a"}, "model: sapling is a chat model"),
        ("/api/show", {"model": 3}, "model: "),
    ],
)
def test_an_error_is_a_string_that_names_the_cause(api, path, body, cause):
    response = api.post(path, **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_images_do_not_count_toward_a_bodys_limit():
    half = "A" * (MAX_BODY_BYTES // 2)
    for indent in (None, 4):
        fields = {"messages": [{"images": [half, half, half]}]}
        assert parse_json(json.dumps(fields, indent=indent).encode()) == fields
    for images in (['a",', *[1] * (MAX_BODY_BYTES // 2), "b"], ["a", 1, half, half]):
        with pytest.raises(ApiError, match="8 MiB"):
            parse_json(json.dumps({"images": images}, separators=(",", ":")).encode())


@pytest.mark.parametrize(
    "route",
    [
        *(f"GET {path}" for path in ("/api/version", "/api/tags", "/api/ps", "/tokenizer_info")),
        *(f"POST /api/{name}" for name in ("chat", "generate", "embed", "embeddings", "show", "pull")),
        "POST /infill",
        "DELETE /api/delete",
    ],
)
def test_every_route_needs_a_key(keyed, route):
    assert keyed.http.request(*route.split(), json={}).status_code == 401


def test_a_tenant_sees_only_its_own_models(keyed):
    with ollama.Client(keyed.url, headers=key("limited"), trust_env=False) as client:
        assert [each.model for each in client.list().models] == [each.model for each in client.ps().models] == ["brief"]
        for use in (client.show, client.chat, client.generate, client.embed):
            for name in ("sapling", "sapling:latest"):
                with pytest.raises(ollama.ResponseError, match="may not use") as refusal:
                    use(name)
                assert refusal.value.status_code == 404
    hole = {"model": "sapling", "input_prefix": "", "input_suffix": ""}
    assert keyed.post("/infill", key("limited"), **hole).status_code == 404
    assert keyed.http.get("/tokenizer_info?model=sapling", headers=key("limited")).status_code == 404


def test_a_preset_is_a_model_and_options_override_it(keyed):
    with ollama.Client(keyed.url, headers=key("ann"), trust_env=False) as client:
        assert [each.model for each in client.list().models] == ["sapling", "brief"]
        assert [each.model for each in client.ps().models] == ["sapling"]
        shown = dict(line.split() for line in client.show("brief").parameters.splitlines())
        assert (shown["temperature"], shown["stop"]) == ("0.25", '"\\n"')
        assert client.generate("brief:latest", "Hi", options={"temperature": 1.5}).done_reason == "length"
    _, job = keyed.started[-1]
    assert (job.max_tokens, job.sampling.temperature) == (3, 1.5)


def test_the_command_finds_its_server(api):
    assert api.http.head("/").is_success
    assert api.http.get("/api/version").json()["version"].count(".") == 2
    assert api.http.get("/api/nothing").json() == {"error": "Not Found"}


OPTIONS = ("num_predict", *Options.model_fields)
MESSAGE_FIELDS = ("role", "content", "thinking", "images", "tool_calls", "tool_name", "tool_call_id")
# Where a value goes in a body.
PLACES = [
    *((OllamaChat, lambda value, name=name: {"messages": HI, "options": {name: value}}) for name in OPTIONS),
    *((OllamaChat, lambda value, name=name: {"messages": [HI[0] | {name: value}]}) for name in MESSAGE_FIELDS),
    *(
        (OllamaChat, lambda value, schema=schema: {"messages": HI, "tools": [WEATHER | {"parameters": schema(value)}]})
        for schema in (lambda value: {"properties": value}, lambda value: {"properties": {"a": {"type": value}}})
    ),
    (OllamaGenerate, lambda value: {"prompt": value}),
    (LlamaInfill, lambda value: {"input_prefix": "", "input_suffix": "", "input_extra": [value]}),
]


@settings(max_examples=600)
@given(place=st.sampled_from(PLACES), value=VALUES | st.sampled_from([",", "string, tree", ["AAAA"]]))
def test_any_value_deep_in_a_body_is_served_or_refused(place, value):
    dialect_type, body = place
    with suppress(InvalidRequest, ApiError):
        assert dialect(coder(), dialect_type, **body(value)).generations


@pytest.mark.parametrize("request_type", [OllamaEmbedRequest, OllamaEmbeddingsRequest])
def test_any_value_in_a_request_to_embed_is_served_or_refused(request_type):
    model = served_encoder(load_model(str(DATA / "encoders/bert.gguf")))
    for name in ("prompt", *request_type.model_fields):
        for value in ("a", -7, 0, True, [None], [""], [[]], {"type": "a"}):
            with suppress(InvalidRequest, ApiError):
                assert list(request_type.parse({"input": "a", "prompt": "a", name: value}).plan(model).jobs())
