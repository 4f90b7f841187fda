"""The shape of replies, whole and streamed."""

import json
import math

import anthropic
import openai
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.completions import Completions, CompletionsRequest
from bonsaiq.api.dialects.llama import Llama, LlamaRequest
from bonsaiq.api.dialects.usage import timings, usage
from bonsaiq.protocol.events import Done, Logprobs, Progress, Tokens
from tests.api.harness import ANSWER, BREAK, ENDLESS, RAW_REPLY, THOUGHT
from tests.api.served import IM_END, REFERENCE, served, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def encode(text):
    return served().tokenizer.encode(text, parse_special=True)


def test_a_whole_chat(api):
    reply = api.whole(CHAT, messages=user("What is the capital of Peru?"), model="any")
    count = len(encode(RAW_REPLY)) + 1
    assert reply["id"].startswith("chatcmpl-")
    assert (reply["object"], reply["model"]) == ("chat.completion", "sapling")
    message = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
    assert reply["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    assert reply["usage"] == {
        "prompt_tokens": 17,
        "completion_tokens": count,
        "total_tokens": 17 + count,
        "prompt_tokens_details": {"cached_tokens": 0, "moved_tokens": 0, "cache_write_tokens": 17},
        "completion_tokens_details": {"reasoning_tokens": len(encode(f"{THOUGHT}\n</think>"))},
    }
    assert (reply["timings"]["prompt_per_second"], reply["timings"]["predicted_n"]) == (1700, count)


def test_the_order_of_a_chat_stream(api):
    *chunks, costs, end = api.stream(CHAT, messages=user("Hi"), stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert (deltas[0]["role"], deltas[-1], end) == ("assistant", {}, "[DONE]")
    assert all(len(delta) == 1 and all(delta.values()) for delta in deltas[1:-1])
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
    assert "".join(delta.get("content", "") for delta in deltas) == ANSWER
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(costs["id"], "chat.completion.chunk")}
    assert (costs["choices"], costs["usage"]) == ([], api.whole(CHAT, messages=user("Hi"))["usage"])


def test_without_include_usage_every_chunk_has_a_choice(api):
    *chunks, _ = api.stream(CHAT, messages=user("Hi"))
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    assert "timings" in chunks[-1]


def test_continuous_usage(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = api.stream(COMPLETIONS, prompt="Hi", max_tokens=3, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3, 3]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/completion"])
def test_timings_per_token(api, path):
    body = {"messages": user("What is the capital of Peru?"), "prompt": [1] * 17, "max_tokens": 4}
    first, *_ = api.stream(path, **body)
    assert "timings" not in first
    *so_far, last = [
        chunk["timings"] for chunk in api.stream(path, timings_per_token=True, **body) if chunk != "[DONE]"
    ]
    assert {(timing["prompt_n"], timing["prompt_ms"], timing["cache_n"]) for timing in so_far} == {(17, 1, 0)}
    assert sorted({timing["predicted_n"] for timing in so_far}) == [1, 2, 3, 4]
    assert (last["predicted_n"], last["predicted_ms"]) == (4, 20)


def test_reasoning_format_none_leaves_the_tags(api):
    message = api.whole(CHAT, messages=user("Hi"), reasoning_format="none")["choices"][0]["message"]
    assert message == {"role": "assistant", "content": RAW_REPLY}


def test_cached_tokens_and_drafts_are_reported():
    counts = {"prompt_tokens": 10, "cached_tokens": 6, "moved_tokens": 2, "draft_tokens": 4, "accepted_draft_tokens": 3}
    done = Done(reason="eos", completion_tokens=5, prompt_ms=8, predicted_ms=1, **counts)
    assert usage([done, done], 2)["prompt_tokens_details"] == {"cached_tokens": 6, "moved_tokens": 2}
    expected = {
        "cache_n": 6,
        "moved_n": 2,
        "prompt_n": 4,
        "prompt_per_token_ms": 2,
        "draft_n": 4,
        "draft_n_accepted": 3,
        "prefill_workers": 1,
    }
    assert expected.items() <= timings(done).items()


def test_no_tokens_at_all(api):
    reply = api.whole(CHAT, messages=user("Hi"), max_tokens=0)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("", "length")
    first, last, _ = api.stream(CHAT, messages=user("Hi"), max_tokens=0)
    assert (first["choices"][0]["delta"]["role"], last["choices"][0]["finish_reason"]) == ("assistant", "length")


def test_chat_logprobs(api):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2, "enable_thinking": False}
    entries = api.whole(CHAT, **body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == ANSWER
    assert entries[0]["top_logprobs"] == [
        {"token": "H", "bytes": [72], "logprob": -0.5},
        {"token": '"', "bytes": [34], "logprob": -2.0},
    ]
    streamed = [chunk["choices"][0].get("logprobs") for chunk in api.stream(CHAT, **body)[:-1]]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs["content"]] == entries


def test_several_prompts_with_several_choices(api, queued):
    body = {"prompt": ["One", [5, 6, 7, 8, 9]], "n": 2}
    generations = queued(COMPLETIONS, **body)
    one = tuple(encode("One"))
    assert [(job.prompt, job.choice) for job in generations] == [
        (one, 0),
        (one, 1),
        ((5, 6, 7, 8, 9), 0),
        ((5, 6, 7, 8, 9), 1),
    ]
    reply = api.whole(COMPLETIONS, **body)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [(i, ANSWER) for i in range(4)]
    assert reply["usage"]["prompt_tokens"] == len(one) + 5
    assert reply["usage"]["completion_tokens"] == 4 * (len(encode(ANSWER)) + 1)

    choices = [chunk["choices"][0] for chunk in api.stream(COMPLETIONS, **body)[:-1]]
    for index in range(4):
        own = [choice for choice in choices if choice["index"] == index]
        assert ("".join(choice["text"] for choice in own), own[-1]["finish_reason"]) == (ANSWER, "stop")


def test_completion_logprobs(api):
    logprobs = api.whole(COMPLETIONS, prompt="Hi", logprobs=1)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [-0.5] * (len(encode(ANSWER)) + 1)
    assert logprobs["top_logprobs"] == [{token: -0.5} for token in logprobs["tokens"]]
    first_byte = logprobs["tokens"].index("bytes:\\xe7")
    assert logprobs["text_offset"][first_byte : first_byte + 4] == [7, 7, 7, 8]
    assert logprobs["text_offset"][-1] == len(ANSWER)
    streamed = [chunk["choices"][0]["logprobs"] for chunk in api.stream(COMPLETIONS, prompt="Hi", logprobs=1)[:-2]]
    assert {name: [value for part in streamed for value in part[name]] for name in logprobs} == logprobs


def test_llama_completion(api):
    reply = api.whole("/completion", prompt=[749, "user", 198], return_tokens=True, n_probs=2, seed=7)
    assert (reply["content"], reply["tokens"]) == (ANSWER, [*encode(ANSWER), IM_END])
    assert (reply["prompt"], reply["tokens_evaluated"]) == ("<|im_start|>user\n", 3)
    assert (reply["stop"], reply["stop_type"], reply["truncated"]) == (True, "eos", False)
    assert reply["generation_settings"]["seed"] == 7
    assert [entry["id"] for entry in reply["completion_probabilities"]] == reply["tokens"]
    assert [other["logprob"] for other in reply["completion_probabilities"][0]["top_logprobs"]] == [-0.5, -2.0]


def test_llama_stream(api):
    body = {"prompt": [5] * 100, "return_progress": True, "n_probs": 1, "post_sampling_probs": True}
    *chunks, last = api.stream("/completion", **body)
    assert [chunk["prompt_progress"]["processed"] for chunk in chunks[:2]] == [64, 100]
    assert "".join(chunk["content"] for chunk in chunks) == ANSWER
    assert [token for chunk in chunks for token in chunk["tokens"]] == [*encode(ANSWER), IM_END]
    assert chunks[2]["completion_probabilities"][0]["top_probs"][0]["prob"] == math.exp(-0.5)
    assert {chunk["stop"] for chunk in chunks} == {False}
    assert (last["stop"], last["content"], last["timings"]["prompt_n"]) == (True, "", 100)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_return_progress_and_n_probs_on_openais_routes(api, path):
    body = {"messages": user("x" * 70), "prompt": [5] * 80, "max_tokens": 2, "enable_thinking": False, "n_probs": 3}
    assert not any("prompt_progress" in chunk for chunk in api.stream(path, **body))
    chunks = api.stream(path, return_progress=True, **body)[:-1]
    first, last = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert (first["processed"], last["processed"]) == (64, last["total"])
    logprobs = chunks[-2]["choices"][0]["logprobs"]
    assert len(logprobs["content"][0]["top_logprobs"] if path == CHAT else logprobs["top_logprobs"][0]) == 3


def test_llama_response_fields_and_logprobs(api):
    fields = ["content", "generation_settings/n_probs", "generation_settings/none", "content/deeper", "none"]
    body = {"prompt": {"prompt_string": "Hi"}, "logprobs": 2, "response_fields": fields}
    assert api.whole("/completion", **body) == {"content": ANSWER, "generation_settings/n_probs": 2}
    assert api.stream("/completion", **body)[-1] == {"content": "", "generation_settings/n_probs": 2}
    refusal = api.post("/completion", prompt=[{"prompt_string": "Hi", "multimodal_data": ["AAAA"]}])
    assert refusal.json()["error"]["message"] == (
        "prompt[0].multimodal_data: only text is read here; images go in a chat's messages"
    )


def test_llama_has_new_line():
    dialect = Llama(LlamaRequest.parse({"prompt": "Hi", "n": 2}), served())
    for index, text in [(0, "a"), (1, "a\n"), (1, "b")]:
        dialect.read(index, Tokens(tokens=(5,), text=text))
    done = Done(reason="eos", prompt_tokens=1, completion_tokens=2, prompt_ms=1, predicted_ms=1)
    assert [result["has_new_line"] for result in dialect.whole([Delta()] * 2, [done] * 2)] == [False, True]


def test_an_echo_scores_each_token_once_though_its_job_moves():
    dialect = Completions(CompletionsRequest.parse({"prompt": [5] * 6, "echo": True, "logprobs": 0}), served())
    frames = []
    for start, end in [(0, 3), (0, 2), (2, 4), (4, 6)]:
        scores = [Logprobs(chosen=-place) for place in range(start + 1, min(end + 1, 6))]
        progress = Progress(processed=end, total=6, elapsed_ms=1, logprobs=scores)
        dialect.read_progress(0, progress)
        frames += dialect.progress_frames(0, progress)
    parts = [json.loads(frame[6:])["choices"][0]["logprobs"]["token_logprobs"] for frame in frames]
    assert parts == [[None, -1, -2, -3], [-4], [-5]]


def test_replies_have_all_that_the_sdks_require(api):
    thinking = {"messages": user("Hi"), "thinking": {"type": "adaptive"}}
    thought_tokens = len(encode(f"{THOUGHT}\n</think>"))
    chat = openai.types.chat.ChatCompletion.model_validate(api.whole(CHAT, n=2, cache_prompt=False, **thinking))
    assert chat.usage.completion_tokens_details.reasoning_tokens == 2 * thought_tokens
    assert chat.usage.prompt_tokens_details.cache_write_tokens == 0
    openai.types.Completion.model_validate(api.whole(COMPLETIONS, prompt="Hi"))
    usage = openai.types.responses.Response.model_validate(api.whole("/v1/responses", input="Hi")).usage
    assert usage.input_tokens_details.cache_write_tokens == usage.input_tokens
    message = anthropic.types.Message.model_validate(api.whole("/v1/messages", **thinking))
    assert message.usage.output_tokens_details.thinking_tokens == thought_tokens

    for path, body, event_type in [
        ("/v1/responses", {"input": "Hi"}, openai.types.responses.ResponseStreamEvent),
        ("/v1/messages", thinking, anthropic.types.RawMessageStreamEvent),
    ]:
        events = [line[6:] for line in api.post(path, stream=True, **body).text.splitlines() if line[:6] == "data: "]
        assert len(TypeAdapter(list[event_type]).validate_json(f"[{','.join(events)}]")) > 9

    models = api.http.get("/v1/models").json()
    assert (models["has_more"], models["first_id"], models["last_id"]) == (False, "sapling", "sapling")
    assert openai.types.Model.model_validate(models["data"][0]).id == "sapling"
    assert anthropic.types.ModelInfo.model_validate(models["data"][0]).max_input_tokens == 8192


def test_a_list_of_prompts_gets_a_list(api):
    assert [reply["index"] for reply in api.whole("/completion", prompt=["a", "b"])] == [0, 1]
    assert [reply["content"] for reply in api.whole("/completion", prompt=["a"])] == [ANSWER]


@pytest.mark.parametrize(("n_predict", "truncated"), [(-1, True), (10**30, True), (2, False)])
def test_a_full_context_truncates(api, n_predict, truncated):
    reply = api.whole("/completion", prompt=[5] * (served().card.context_limit - 3), n_predict=n_predict)
    assert (reply["stop_type"], reply["truncated"]) == ("limit", truncated)
    assert reply["tokens_predicted"] == (3 if truncated else 2)


def test_a_job_that_fails_is_one_error_and_cancels_its_siblings(api):
    error = {"message": "the grammar allows no token", "type": "invalid_request_error", "code": 400}
    assert api.stream(COMPLETIONS, prompt=BREAK)[-1] == {"error": error}
    headers = {"X-Tenant": "siblings"}
    response = api.post(COMPLETIONS, headers, prompt=f"{BREAK} {ENDLESS}", n=3)
    assert (response.status_code, response.json()) == (400, {"error": error})
    for job in api.jobs(headers)[:2]:
        api.await_status(job["id"], "canceled", headers)


def test_tokenize_and_detokenize(api):
    text = "<|im_start|>盆 the"
    tokens = api.whole("/tokenize", content=text)["tokens"]
    assert tokens == [749, 163, 249, 228, 275]
    assert api.whole("/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    pieces = api.whole("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in pieces] == ["<|im_start|>", [0xE7], [0x9B], [0x86], " the"]
    assert 749 not in api.whole("/tokenize", content=text, parse_special=False)["tokens"]


def test_models(api):
    [model] = api.http.get("/v1/models").json()["data"]
    assert (model["id"], model["object"], model["meta"]["n_ctx"], model["max_model_len"]) == (
        "sapling",
        "model",
        8192,
        8192,
    )
    assert api.http.get("/v1/models/sapling").json() == model


def test_props_slots_and_templates(api):
    props = api.http.get("/props").json()
    assert (props["total_slots"], props["eos_token"], props["model_alias"]) == (2, "<|im_end|>", "sapling")
    thought = {"start": "<think>", "end": "</think>"}
    assert props["chat_format"] == {"tool_calls": "qwen-xml", "fallback": False, "thought": thought, "wrappers": []}
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (
        8192,
        served().card.chat_template,
    )
    case = REFERENCE[6]
    assert api.whole("/apply-template", **case["request"]) == {"prompt": case["prompt"]}

    job_ids = []
    for busy, status in (([True, False], 200), ([True, True], 503)):
        job_ids.append(api.whole("/v1/jobs", prompt=ENDLESS)["id"])
        api.await_status(job_ids[-1], "running")
        assert [slot["is_processing"] for slot in api.http.get("/slots").json()] == busy
        assert api.http.get("/slots?fail_on_no_slot=1").status_code == status
    for job_id in job_ids:
        api.http.delete(f"/v1/jobs/{job_id}")


def test_cors(api):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    preflight = api.http.options(CHAT, headers=headers | {"Access-Control-Request-Headers": "authorization"})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert api.post(CHAT, {"Origin": "http://localhost:3000"}).headers["access-control-allow-origin"] == "*"
