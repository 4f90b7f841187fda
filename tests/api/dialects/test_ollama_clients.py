"""Real models behind `bonsaiq serve`, through Ollama's Python client and LangChain's."""

import numpy as np
import ollama
import pytest

from tests.api.calls import CHAT, message, whole
from tests.api.dialects.test_clients import (
    ARGUMENTS,
    CAPITAL,
    COLD,
    DESCRIBE,
    ICELAND,
    THOUGHT,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    Country,
)
from tests.api.served import REFERENCE, served, user
from tests.support.paths import DATA, SAPLING, TINY_VISION
from tests.support.pictures import chat, noise, saved
from tests.support.service import Serve

LIMA = "The capital of Peru is Lima."
ASKING = {"model": "any", "options": COLD}


@pytest.fixture
def client(sapling):
    with ollama.Client(sapling.url, trust_env=False) as opened:
        yield opened


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "bonsaiq.toml"
    models = {"bert": DATA / "encoders/bert.gguf", "seer": TINY_VISION}
    config.write_text("".join(f'[models.{name}]\nmodel = "{path}"\n' for name, path in models.items()))
    with Serve("--config", config, "--threads", 1, model=None) as server:
        yield server


@pytest.fixture
def several_client(several):
    with ollama.Client(several.url, trust_env=False) as opened:
        yield opened


def test_chat_whole_and_streamed(client):
    reply = client.chat(messages=user(CAPITAL), think=False, **ASKING)
    assert (reply.message.content, reply.message.thinking, reply.done_reason) == (LIMA, None, "stop")
    assert reply.total_duration == reply.load_duration + reply.prompt_eval_duration + reply.eval_duration

    story = REFERENCE[2]
    options = COLD | {"num_predict": len(story["tokens"])}
    *parts, last = client.chat("any", story["request"]["messages"], options=options, think=True, stream=True)
    assert "".join(part.message.thinking or "" for part in parts) == story["message"]["reasoning_content"]
    assert "".join(part.message.content for part in parts) == story["message"]["content"]
    assert not any(part.done for part in parts)
    assert (last.done, last.prompt_eval_count, last.eval_count) == (
        True,
        len(story["prompt_ids"]),
        len(story["tokens"]),
    )


def test_a_seeded_reply_is_that_of_the_other_dialects(client, sapling):
    options = {"seed": 3, "temperature": 2.0, "top_k": 20, "min_p": 0, "repeat_penalty": 1.3}
    reply = client.chat("any", user("Hi"), options=options | {"num_predict": 20}, think=False, logprobs=True)
    body = {"messages": user("Hi"), "max_tokens": 20, "enable_thinking": False, "logprobs": True}
    [choice] = whole(sapling, CHAT, **body, **options)["choices"]
    assert reply.message.content == choice["message"]["content"]
    assert [each.logprob for each in reply.logprobs] == [each["logprob"] for each in choice["logprobs"]["content"]]


def test_tools(client):
    asked = client.chat(messages=user(WEATHER), tools=TOOLS, **ASKING).message
    [call] = asked.tool_calls
    assert (asked.thinking, call.function.name, call.function.arguments) == (THOUGHT, "get_weather", ARGUMENTS)
    history = [*user(WEATHER), asked, {"role": "tool", "tool_name": "get_weather", "content": "sunny"}]
    assert client.chat(messages=history, tools=TOOLS, **ASKING).message.content.startswith("It is ")

    parts = client.chat(messages=TWO_CALLS["request"]["messages"], tools=TOOLS, think=False, stream=True, **ASKING)
    assert [call.function.name for part in parts for call in part.message.tool_calls or ()] == ["get_weather"] * 2


def test_a_schema(client):
    asking = {"messages": user(DESCRIBE), "think": False, **ASKING}
    reply = client.chat(format=Country.model_json_schema(), **asking)
    assert Country.model_validate_json(reply.message.content) == ICELAND
    assert client.generate("any", CAPITAL, format="json", think=False, options={"num_predict": 3}).response[0] == "{"


def test_generate_goes_on_from_its_context(client, sapling):
    *parts, first = client.generate(prompt=CAPITAL, system="Be brief.", think=False, stream=True, **ASKING)
    second = client.generate(prompt="And of Chile?", context=first.context, think=False, **ASKING)
    answer = {"role": "assistant", "content": "".join(part.response for part in parts)}
    messages = [{"role": "system", "content": "Be brief."}, *user(CAPITAL), answer, *user("And of Chile?")]
    same = whole(sapling, CHAT, messages=messages, enable_thinking=False, **COLD)
    assert second.response == same["choices"][0]["message"]["content"]
    assert second.prompt_eval_count == same["usage"]["prompt_tokens"]


def test_a_raw_prompt(client):
    reply = client.generate(prompt=served().tokenizer.decode(REFERENCE[0]["prompt_ids"]), raw=True, **ASKING)
    assert (reply.response, reply.context) == (REFERENCE[0]["text"], None)


def test_listings(client):
    [listed], [running], shown = client.list().models, client.ps().models, client.show("any")
    assert (listed.model, listed.digest, listed.details) == (running.model, running.digest, shown.details)
    assert 0.5 < listed.size / SAPLING.stat().st_size <= 1
    assert (listed.details.format, listed.details.family, running.size_vram) == ("gguf", "qwen35", 0)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["qwen35.context_length"] == running.context_length == 1024
    assert shown.parameters.split()[:2] == ["num_ctx", "1024"]


def test_models_cannot_be_changed(client):
    for change in (client.pull, client.push, client.delete, client.create, lambda name: client.copy(name, "other")):
        with pytest.raises(ollama.ResponseError, match="bonsaiq serve --model") as refusal:
            change("any")
        assert refusal.value.status_code == 403


def test_langchain(sapling):
    from langchain_ollama import ChatOllama, OllamaLLM

    [name] = [model["id"] for model in sapling.http.get("/v1/models").json()["data"]]
    options = {"base_url": sapling.url, "model": name, "client_kwargs": {"trust_env": False}, **COLD}
    direct = ChatOllama(**options, reasoning=False, validate_model_on_init=True)
    assert direct.invoke(CAPITAL).content == "".join(chunk.content for chunk in direct.stream(CAPITAL)) == LIMA
    assert direct.with_structured_output(Country).invoke(DESCRIBE) == ICELAND
    assert OllamaLLM(**options, reasoning=False).invoke(CAPITAL) == LIMA

    model = ChatOllama(**options, reasoning=True).bind_tools(TOOLS)
    asked = model.invoke(WEATHER)
    [call] = asked.tool_calls
    assert (call["args"], asked.additional_kwargs["reasoning_content"]) == (ARGUMENTS, THOUGHT)
    history = [*user(WEATHER), asked, {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}]
    assert model.invoke(history).content.startswith("It is ")


def test_embeddings(several, several_client):
    from langchain_ollama import OllamaEmbeddings

    texts = ["A tree.", "A pot of soil. " * 500]
    expected = whole(several, "/v1/embeddings", input=texts, truncate=True, normalize=True)
    vectors = [each["embedding"] for each in expected["data"]]
    reply = several_client.embed("bert:latest", texts)
    assert (reply.embeddings, reply.prompt_eval_count) == (vectors, expected["usage"]["prompt_tokens"])
    langchain = OllamaEmbeddings(model="bert", base_url=several.url, client_kwargs={"trust_env": False})
    assert (langchain.embed_documents(texts), langchain.embed_query(texts[0])) == (vectors, vectors[0])

    unscaled = np.array(several_client.embeddings("bert", texts[0]).embedding)
    assert abs(np.linalg.norm(unscaled) - 1) > 0.1
    np.testing.assert_allclose(unscaled / np.linalg.norm(unscaled), vectors[0], atol=1e-6)
    [short] = several_client.embed("bert", texts[0], dimensions=8).embeddings
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
    assert several_client.embed("bert", []).embeddings == several_client.embeddings("bert").embedding == []
    with pytest.raises(ollama.ResponseError, match=r"input\[1\]: is too long"):
        several_client.embed("bert", texts, truncate=False)
    assert several_client.show("bert").capabilities == ["embedding"]
    assert [part.done_reason for part in several_client.generate("bert", keep_alive=0, stream=True)] == ["unload"]


def test_images(several, several_client):
    files, options = [saved(noise(40, 40, seed)) for seed in (1, 2)], {"seed": 1, "num_predict": 8}
    expected = message(several, messages=chat(*files, "Which?"), seed=1, max_tokens=8, enable_thinking=False)["content"]
    asked = [{"role": "user", "content": "Which?", "images": files}]
    assert several_client.chat("seer", asked, options=options, think=False).message.content == expected
    assert several_client.generate("seer", "Which?", images=files, options=options, think=False).response == expected
    assert "vision" in several_client.show("seer").capabilities
    with pytest.raises(ollama.ResponseError, match=r"messages\[0\]\.images\[1\]"):
        several_client.chat("seer", [{"role": "user", "images": [files[0], b"no image"]}])
