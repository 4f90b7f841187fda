"""Short ways to call a `bonsaiq serve`."""

import json

import openai

CHAT = "/v1/chat/completions"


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
