"""Real models behind `bonsaiq serve`, called as users call them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from tests.api.harness import named_events
from tests.api.served import REFERENCE, user
from tests.support.paths import SMOLLM
from tests.support.service import Serve

CHAT = "/v1/chat/completions"
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "people": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["city", "people"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def smollm():
    with Serve("--ctx-size", 1024, "--threads", 1, model=SMOLLM, timeout_s=280) as server:
        yield server


@pytest.fixture(scope="module")
def sapling():
    with Serve("--ctx-size", 1024, "--threads", 1, "--kv-type", "f16") as server:
        yield server


def client_of(server):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http_client)


def whole(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def chunks(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


def streamed_message(server, **body):
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(server, CHAT, **body)]
    return {name: "".join(delta.get(name, "") for delta in deltas) for name in {name for d in deltas for name in d}}


def message(server, **body):
    return whole(server, CHAT, **body)["choices"][0]["message"]


def test_the_openai_client_streams_a_chat(smollm):
    with client_of(smollm) as client:
        [model] = client.models.list()
        request = {"model": model.id, "messages": user("What is the capital of France?"), "temperature": 0}
        *parts, last = client.chat.completions.create(
            **request, max_tokens=12, stream=True, stream_options={"include_usage": True}
        )
        reply = client.chat.completions.create(**request, max_completion_tokens=12)
    text = "".join(part.choices[0].delta.content or "" for part in parts)
    assert "Paris" in text
    assert len(parts) > 5
    assert (text, last.usage) == (reply.choices[0].message.content, reply.usage)


def test_the_openai_client_parses_structured_output(smollm):
    class Answer(pydantic.BaseModel):
        is_animal: bool
        legs: list[int] = pydantic.Field(max_length=2)

    with client_of(smollm) as client:
        reply = client.chat.completions.parse(
            model="any", messages=user("Describe a cat."), response_format=Answer, temperature=0, max_tokens=80
        )
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_a_grammar_constrained_dry_sampled_stream(smollm):
    body = {
        "messages": user("Say red eight times."),
        "grammar": 'root ::= colour (" " colour){7}\ncolour ::= "red" | "green" | "blue"',
        "temperature": 0,
    }
    plain = streamed_message(smollm, **body)["content"]
    varied = streamed_message(smollm, **body, dry_multiplier=100)["content"]
    assert re.fullmatch(r"(red|green|blue)( (red|green|blue)){7}", varied)
    assert "red red red red red" in plain
    assert "red red red red red" not in varied


def test_the_openai_client_raises_the_right_errors(sapling):
    with client_of(sapling) as client:
        with pytest.raises(openai.BadRequestError, match="prompt is too long"):
            client.chat.completions.create(model="any", messages=user("x" * 2000), stream=True)
        with pytest.raises(openai.BadRequestError, match="line 1"):
            client.chat.completions.create(model="any", messages=user("a"), extra_body={"grammar": "root ::= ("})


# The other recorded chats call tools, or have steps that are near ties.
@pytest.mark.parametrize("case", [REFERENCE[index] for index in (0, 1, 3, 4)], ids=lambda case: case["text"][-12:])
def test_replies_are_those_of_llama_cpp(sapling, case):
    assert message(sapling, **case["request"]) == streamed_message(sapling, **case["request"]) == case["message"]
    raw = whole(sapling, "/completion", prompt=case["prompt_ids"], temperature=0, return_tokens=True)
    assert (raw["tokens"], raw["content"], raw["stop_type"]) == (case["tokens"], case["text"], "eos")


def test_streamed_equals_whole_wherever_the_reply_is_cut(sapling):
    greeting = REFERENCE[3]["request"]
    for limit in range(12):
        body = greeting | {"max_tokens": limit}
        assert streamed_message(sapling, **body) == message(sapling, **body)
    assert message(sapling, **greeting | {"max_tokens": 8})["content"] == "こ\ufffd"
    for stop, content in [("ちは", "こんに"), ("栽 🌳", "こんにちは! 盆"), ("café.!", "こんにちは! 盆栽 🌳🌸 café.")]:
        assert streamed_message(sapling, **greeting, stop=stop) == message(sapling, **greeting, stop=stop)
        assert message(sapling, **greeting, stop=stop)["content"] == content


def test_a_schema_binds_the_answer_and_not_the_thought(sapling):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    body = {"messages": user("Tell a story about a otter."), "response_format": response_format, "max_tokens": 400}
    choices = whole(sapling, CHAT, **body, n=6, seed=1)["choices"]
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), CITY)
    assert any(choice["message"].get("reasoning_content", "").startswith("The story") for choice in choices)
    assert len({choice["message"]["content"] for choice in choices}) > 1


def test_a_regex_and_a_lazy_grammar(sapling):
    body = {"messages": user("What is the capital of Peru?"), "temperature": 0}
    assert re.fullmatch(r"[A-Z]{3}-\d\d", message(sapling, **body, regex=r"[A-Z]{3}-\d\d")["content"])
    lazy = {"grammar": 'root ::= "Peru" "!!"', "grammar_lazy": True, "grammar_triggers": [{"type": 1, "value": "Peru"}]}
    assert message(sapling, **body, **lazy)["content"] == "The capital of Peru!!"


def test_probabilities_before_and_after_the_samplers(sapling):
    case = REFERENCE[0]
    body = {"prompt": case["prompt_ids"], "n_predict": 1, "n_probs": 5, "top_k": 2, "temperature": 1}
    before = whole(sapling, "/completion", **body)["completion_probabilities"][0]["top_logprobs"]
    after = whole(sapling, "/completion", **body, post_sampling_probs=True)["completion_probabilities"][0]["top_probs"]
    assert [[entry["id"], entry["logprob"]] for entry in before[:2]] == [
        [token, pytest.approx(logprob, abs=0.1)] for token, logprob in case["top5"][0][:2]
    ]
    assert [entry["id"] for entry in after] == [entry["id"] for entry in before[:2]]
    assert sum(entry["prob"] for entry in after) == pytest.approx(1, abs=1e-5)


def test_one_seed_gives_one_reply_on_every_route_and_under_load(sapling):
    settings = {"max_tokens": 60, "temperature": 1.2, "dry_multiplier": 0.8, "ignore_eos": True}
    body = {"prompt": REFERENCE[2]["prompt_ids"], **settings}

    def reply(seed):
        result = whole(sapling, "/completion", **body, seed=seed, n_probs=2, return_tokens=True)
        return result["tokens"], result["content"], result["completion_probabilities"]

    def crowded(index):
        headers = {"X-Tenant": f"tenant-{index % 3}"}
        sapling.http.post("/v1/jobs", json={"prompt": [5] * (50 * index + 1), **settings}, headers=headers)
        return reply(index % 2)

    alone = [reply(0), reply(1)]
    assert alone[0][0] != alone[1][0]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(crowded, range(6))) == alone * 3

    tokens, text, _ = alone[1]
    assert whole(sapling, "/v1/completions", **body, seed=1)["choices"][0]["text"] == text
    job_id = whole(sapling, "/v1/jobs", **body, seed=1)["id"]
    events = named_events(sapling.http.get(f"/v1/jobs/{job_id}/events").iter_lines())
    assert [token for _, name, data in events if name == "token" for token in data["tokens"]] == tokens
