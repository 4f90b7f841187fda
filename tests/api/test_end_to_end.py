"""Real models behind `bonsaiq serve`, called as users call them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from tests.api.calls import CHAT, chunks, client_of, message, streamed_message, whole
from tests.api.harness import named_events
from tests.api.served import REFERENCE, user

CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "people": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["city", "people"],
    "additionalProperties": False,
}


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
    assert (text, last.usage.total_tokens) == (reply.choices[0].message.content, reply.usage.total_tokens)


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

    def tokens(**dry):
        logprobs = (chunk["choices"][0].get("logprobs") for chunk in chunks(smollm, CHAT, **body, **dry, logprobs=True))
        return [entry["token"] for part in logprobs if part for entry in part["content"]]

    # DRY forbids three tokens in a row to come twice. The model may still write the word in other pieces.
    plain, varied = tokens(), tokens(dry_multiplier=100)
    assert re.fullmatch(r"(red|green|blue)( (red|green|blue)){7}", "".join(varied))
    runs = [list(zip(drawn, drawn[1:], drawn[2:], strict=False)) for drawn in (plain, varied)]
    assert [len(set(triples)) < len(triples) for triples in runs] == [True, False]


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


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]{3}"}])
def test_a_reasoning_budget_closes_the_thought_and_the_answer_comes(sapling, constraint):
    body = REFERENCE[2]["request"] | {"max_tokens": 16, **constraint}
    assert message(sapling, **body)["reasoning_content"] == "The story needs a fox and a tree."
    cut = message(sapling, **body, reasoning_budget=3)
    assert cut == streamed_message(sapling, **body, reasoning_budget=3)
    assert cut["reasoning_content"] == "The story needs"
    assert cut["content"]
    assert message(sapling, **body, reasoning_budget=50) == message(sapling, **body)
    assert "reasoning_content" not in message(sapling, **body, reasoning_budget=0)


def test_echo_scores_a_prompt_as_if_the_model_had_written_it(sapling):
    case, path = REFERENCE[1], "/v1/completions"
    written = whole(sapling, path, prompt=case["prompt_ids"], max_tokens=60, temperature=0, logprobs=2)["choices"][0]
    body = {"prompt": case["prompt_ids"] + case["tokens"][:59], "echo": True, "logprobs": 2, "temperature": 0}
    echoed, scored = (whole(sapling, path, **body, max_tokens=limit)["choices"][0] for limit in (1, 0))
    assert echoed["text"] == case["prompt"] + written["text"]
    assert echoed["logprobs"]["text_offset"][-60] == len(case["prompt"])
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert echoed["logprobs"][name][-60:] == written["logprobs"][name]
        assert scored["logprobs"][name] == echoed["logprobs"][name][:-1]
    assert echoed["logprobs"]["token_logprobs"].count(None) == echoed["logprobs"]["token_logprobs"].index(None) + 1
    body |= {"logprobs": 200, "max_tokens": 2}
    [choice], parts = whole(sapling, path, **body)["choices"], [c["choices"][0] for c in chunks(sapling, path, **body)]
    assert "".join(part["text"] for part in parts) == choice["text"]
    scores = [part["logprobs"] for part in parts if part["logprobs"]]
    assert {name: [value for part in scores for value in part[name]] for name in scores[0]} == choice["logprobs"]
    assert max(len(part["tokens"]) for part in scores) == 20
    assert whole(sapling, path, prompt="Hi", echo=True, max_tokens=0)["choices"][0]["text"] == "Hi"
