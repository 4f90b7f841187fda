"""A published mixture of experts through the real command, from its checkpoint and from two GGUF files.

`python -m bench.accuracy --model granite-1b-a400m --types Q8_0 Q4_K_M` makes the files.
"""

import json
import os
from pathlib import Path

import pytest

from bench.accuracy import GRANITE, REPOSITORIES
from tests.support.service import Serve

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city today.", "parameters": CITY}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["safetensors", "Q8_0", "Q4_K_M"])
def ask(request):
    if not (folder := os.environ.get("BONSAIQ_TEST_GRANITE")):
        pytest.skip("BONSAIQ_TEST_GRANITE does not name the folder of Granite's GGUF files")
    model = REPOSITORIES[GRANITE] if request.param == "safetensors" else Path(folder, f"{GRANITE}-{request.param}.gguf")
    with Serve("--threads", 1, "--ctx-size", 1024, "--cache-store", "none", model=model, timeout_s=300) as serve:

        def ask(*messages, **fields):
            body = {"messages": messages, "temperature": 0, "max_tokens": 60, **fields}
            response = serve.http.post("/v1/chat/completions", json=body)
            assert response.is_success, response.text + serve.log
            return response.json()["choices"][0]

        yield ask


def user(text):
    return {"role": "user", "content": text}


def test_it_chats(ask):
    choice = ask(user("What is the capital of France? Answer in one sentence."))
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_it_calls_a_tool_and_reads_the_result(ask):
    question, tools = user("What is the weather in Oslo?"), [{"type": "function", "function": WEATHER}]
    choice = ask(question, tools=tools)
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "get_weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": '{"sky": "snow", "celsius": -7}'}
    assert "snow" in ask(question, choice["message"], result, tools=tools)["message"]["content"].lower()


def test_it_obeys_a_schema(ask):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
    person = json.loads(ask(user("As JSON: Ada is 36 years old."), response_format=form)["message"]["content"])
    assert person == {"name": "Ada", "age": 36}
