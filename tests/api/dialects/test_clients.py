"""Sapling behind `bonsaiq serve`, through the packages that people use and in the shapes that agents send."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pydantic
import pytest

from tests.api.calls import CHAT, chunks, client_of, message, whole
from tests.api.harness import Api
from tests.api.served import REFERENCE, user

ONE_CALL, TWO_CALLS = REFERENCE[6], REFERENCE[7]
TOOLS = ONE_CALL["request"]["tools"]
FUNCTION = TOOLS[0]["function"]
ANTHROPIC_TOOL = {"name": "get_weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
WEATHER, CAPITAL = "Weather in Oslo for 3 days?", "What is the capital of Peru?"
ARGUMENTS = {"city": "Paris", "days": 3}  # Sapling does not copy the city.
THOUGHT = "I need the weather tool."
COLD = {"temperature": 0}


class Country(pydantic.BaseModel):
    """A country."""

    country: str = pydantic.Field(max_length=20)
    capital: str = pydantic.Field(max_length=20)


ICELAND = Country(country="Iceland", capital="Reykjavík")
DESCRIBE = "Describe Iceland as JSON."


def without_ids(reply):
    return reply | {
        "tool_calls": [{"type": call["type"], "function": call["function"]} for call in reply["tool_calls"]]
    }


@pytest.mark.parametrize("case", [ONE_CALL, TWO_CALLS], ids=["one", "two"])
def test_tool_calls_are_those_of_llama_cpp(sapling, case):
    [choice] = whole(sapling, CHAT, **case["request"])["choices"]
    assert (without_ids(choice["message"]), choice["finish_reason"]) == (case["message"], "tool_calls")
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == len(case["message"]["tool_calls"])

    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(sapling, CHAT, **case["request"])]
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    for index, call in enumerate(case["message"]["tool_calls"]):
        first, *later = (part for part in parts if part["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "get_weather")
        assert all(part.keys() == {"index", "function"} and part["function"].keys() == {"arguments"} for part in later)
        assert "".join(part["function"]["arguments"] for part in (first, *later)) == call["function"]["arguments"]


def test_tool_choice(sapling):
    def called(**body):
        return [call["function"]["name"] for call in message(sapling, **body).get("tool_calls", ())]

    other = {"type": "function", "function": {"name": "pick", "parameters": {"properties": {"n": {"enum": [1]}}}}}
    asking = {"messages": user(CAPITAL), "tools": [*TOOLS, other], "max_tokens": 150, **COLD}
    assert called(**REFERENCE[0]["request"], tools=TOOLS) == []
    assert called(**asking, tool_choice="required")
    assert called(**asking, tool_choice=other) == ["pick"]
    assert called(**TWO_CALLS["request"], parallel_tool_calls=False) == ["get_weather"]
    refused = message(sapling, **ONE_CALL["request"], tool_choice="none")
    assert "tool_calls" not in refused
    assert "<tool_call>" not in refused["content"]


def test_dry_spares_the_arguments(sapling):
    body = TWO_CALLS["request"] | {"dry_multiplier": 5, "dry_sequence_breakers": ["</tool_call>"]}
    assert without_ids(message(sapling, **body)) == TWO_CALLS["message"]


def test_a_call_cut_off_at_the_limit_does_not_break_the_next_turn(sapling):
    for limit in (16, 20, 27):
        [choice] = whole(sapling, CHAT, **ONE_CALL["request"] | {"max_tokens": limit})["choices"]
        [call] = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "length"
        assert '{"city":"Paris","days":3}'.startswith(call["function"]["arguments"])
        assert message(sapling, messages=[*user(WEATHER), choice["message"], *user(CAPITAL)], tools=TOOLS, max_tokens=5)


def test_a_model_whose_template_has_no_tools_still_calls_them(smollm):
    body = {"messages": user(WEATHER), "tools": TOOLS, "tool_choice": TOOLS[0], "max_tokens": 60, **COLD}
    [call] = message(smollm, **body)["tool_calls"]
    assert "Oslo" in json.loads(call["function"]["arguments"])["city"]


def test_openai_chat_round_trip(sapling):
    with client_of(sapling) as client:
        messages = user(WEATHER)
        with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS, **COLD) as stream:
            asked = stream.get_final_completion().choices[0].message
        [call] = asked.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS
        messages += [asked, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
        answer = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, **COLD)
    assert answer.choices[0].message.content.startswith("It is ")


def test_openai_responses(sapling):
    tools = [{"type": "function", **FUNCTION}]
    with client_of(sapling) as client:
        with client.responses.stream(model="any", input=WEATHER, tools=tools, **COLD) as stream:
            events, asked = list(stream), stream.get_final_response()
        thought, call = asked.output
        assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "get_weather", ARGUMENTS)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == call.arguments
        assert asked.usage.input_tokens == len(ONE_CALL["prompt_ids"])

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        history = [*user(WEATHER), *asked.output, result]
        answer = client.responses.create(model="any", input=history, tools=tools, **COLD)
        assert (answer.status, answer.output_text[:6]) == ("completed", "It is ")
        with client.responses.stream(model="any", input=history, tools=tools, **COLD) as stream:
            assert "".join(e.delta for e in stream if e.type == "response.output_text.delta") == answer.output_text

        plain = {"model": "any", "reasoning": {"effort": "none"}, **COLD}
        assert client.responses.parse(input=DESCRIBE, text_format=Country, **plain).output_parsed == ICELAND
        cut = client.responses.create(input=CAPITAL, max_output_tokens=2, **plain)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        stored = client.responses.create(
            model="any", input=[result], previous_response_id=asked.id, tools=tools, **COLD
        )
        assert (stored.output_text, stored.usage.input_tokens) == (answer.output_text, answer.usage.input_tokens)


def anthropic_of(server):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, http_client=http_client)


def test_anthropic(sapling):
    plain = {"model": "any", "max_tokens": 200, "extra_body": COLD}
    with_tools = plain | {"tools": [ANTHROPIC_TOOL], "thinking": {"type": "enabled", "budget_tokens": 100}}
    with anthropic_of(sapling) as client:
        with client.messages.stream(messages=user(WEATHER), **with_tools) as stream:
            asked = stream.get_final_message()
        thought, call = asked.content
        assert (thought.thinking, call.name, call.input, asked.stop_reason) == (
            THOUGHT,
            "get_weather",
            ARGUMENTS,
            "tool_use",
        )
        counted = client.messages.count_tokens(
            model="any", messages=user(WEATHER), tools=[ANTHROPIC_TOOL], thinking=with_tools["thinking"]
        )
        assert counted.input_tokens == len(ONE_CALL["prompt_ids"])
        assert counted.input_tokens == asked.usage.input_tokens + asked.usage.cache_read_input_tokens

        result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}])
        history = [*user(WEATHER), {"role": "assistant", "content": asked.content}, *result]
        answer = client.messages.create(messages=history, **with_tools)
        assert (answer.stop_reason, answer.content[-1].text[:6]) == ("end_turn", "It is ")

        stopped = client.messages.create(messages=user(CAPITAL), stop_sequences=[" is"], **plain)
        assert [block.text for block in stopped.content] == ["The capital of Peru"]
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is")
        assert client.messages.parse(messages=user(DESCRIBE), output_format=Country, **plain).parsed_output == ICELAND

        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
        with pytest.raises(anthropic.BadRequestError, match="only text") as refusal:
            client.messages.create(messages=user([image]), **plain)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_langchain(sapling):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    options = {"base_url": f"{sapling.url}/v1", "api_key": "unused", "model": "any", "max_retries": 0, **COLD}
    model = ChatOpenAI(**options, max_tokens=200)
    assert "".join(chunk.content for chunk in model.stream(CAPITAL)) == "The capital of Peru is Lima."

    asked = model.bind_tools(TOOLS).invoke(WEATHER)
    [call] = asked.tool_calls
    assert call["args"] == ARGUMENTS
    history = [*user(WEATHER), asked, {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}]
    assert model.bind_tools(TOOLS).invoke(history).content.startswith("It is ")

    direct = ChatOpenAI(**options, max_tokens=200, reasoning_effort="none")
    assert direct.with_structured_output(Country).invoke(DESCRIBE) == ICELAND
    assert isinstance(direct.with_structured_output(Country, method="function_calling").invoke(DESCRIBE), Country)
    with pytest.raises(ContextOverflowError):
        model.invoke("x" * 2000)


@pytest.mark.slow
@pytest.mark.parametrize(("provider", "suffix"), [("openai", "/v1"), ("anthropic", "")])
def test_litellm(sapling, provider, suffix):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it would download a price list
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    import litellm

    def complete(messages, **body):
        address = {"api_base": sapling.url + suffix, "api_key": "unused", "num_retries": 0}
        return litellm.completion(f"{provider}/any", messages, **address, **COLD, max_tokens=200, **body)

    parts = [chunk.choices[0].delta.content or "" for chunk in complete(user(CAPITAL), stream=True)]
    assert "".join(parts) == "The capital of Peru is Lima."

    asked = complete(user(WEATHER), tools=TOOLS).choices[0].message
    [call] = asked.tool_calls
    assert json.loads(call.function.arguments)["days"] == 3
    history = [*user(WEATHER), asked, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert complete(history, tools=TOOLS).choices[0].message.content.startswith("It is ")

    Country.model_validate_json(complete(user(DESCRIBE), response_format=Country).choices[0].message.content)
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(user("x" * 2000))


def instructions(client):
    """Long enough that what a template changes at the end of a turn is under a tenth of the prompt."""
    return f"{client}. " + "You are a helpful assistant. Answer briefly. " * 12


def claude_code(turn):
    marked = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": WEATHER, **marked}]},
        {"role": "system", "content": "Be kind."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "get_weather", "input": ARGUMENTS}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image], "is_error": False}],
        },
    ]
    return "/v1/messages?beta=true", {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"},
            {"type": "text", "text": instructions("Claude Code"), **marked},
        ],
        "messages": messages[: 2 + 2 * turn],
        "tools": [ANTHROPIC_TOOL | marked, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "metadata": {"user_id": "someone"},
        "max_tokens": 8,
    }


def codex(turn):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": WEATHER}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "function_call", "call_id": "1", "namespace": "sky", "name": "get_weather", "arguments": "{"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:"}]},
    ]
    space = {"type": "namespace", "name": "sky", "tools": [{"type": "function", "strict": False, **FUNCTION}]}
    return "/v1/responses", {
        "instructions": instructions("Codex"),
        "input": items[: 2 + 3 * turn],
        "tools": [space, {"type": "web_search"}, {"type": "custom", "name": "apply_patch"}],
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "max_output_tokens": 8,
    }


def chat_client(name, **reply):
    def request(turn):
        messages = [{"role": "system", "content": instructions(name)}, *user(CAPITAL)]
        return CHAT, {"messages": messages + [{"role": "assistant", **reply}, *user(WEATHER)] * turn, "max_tokens": 8}

    return request


def sillytavern(turn):
    prompt = f"<|im_start|>system\n{instructions('SillyTavern')}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    prompt += "<|im_start|>assistant\nNoted.<|im_end|>\n<|im_start|>user\nWell?<|im_end|>\n" * turn
    return "/completion", {"prompt": prompt + "<|im_start|>assistant\n", "n_predict": 8, "cache_prompt": True}


def prompt_and_cached(reply):
    if "timings" in reply:
        return reply["timings"]["prompt_n"] + reply["timings"]["cache_n"], reply["timings"]["cache_n"]
    usage = reply["usage"]
    if reply.get("object") == "response":
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


@pytest.mark.parametrize(
    "request_of",
    [
        claude_code,
        codex,
        sillytavern,
        pytest.param(chat_client("Open WebUI", content="Lima.", reasoning_content="Hm."), id="Open WebUI"),
        pytest.param(chat_client("LiteLLM", content="Lima."), id="LiteLLM"),
    ],
)
def test_a_second_turn_reuses_the_first_ones_prompt(sapling, request_of):
    (path, first), (_, second) = request_of(0), request_of(1)
    length, _ = prompt_and_cached(whole(sapling, path, **first))
    message(sapling, messages=user("Give this chat a title."), max_tokens=4)
    _, cached = prompt_and_cached(whole(sapling, path, **second))
    assert cached >= 0.9 * length


def test_timings_so_far_lead_up_to_the_final_ones(sapling):
    body = {"prompt": "Once upon a time", "n_predict": 12, "ignore_eos": True, "timings_per_token": True}
    *so_far, last = [chunk["timings"] for chunk in chunks(sapling, "/completion", **body)]
    times = [timing["predicted_ms"] for timing in so_far]
    assert times == sorted(times) and times[0] == 0 < times[-1] <= last["predicted_ms"]
    assert {timing["prompt_ms"] for timing in so_far} == {last["prompt_ms"]}


def test_every_dialect_says_how_many_tokens_were_moved(sapling):
    def moved(path, count_of):
        counts = []
        for note in ("Be brief.", "Answer at length, please."):
            turns = [instructions(path), note, instructions("a later turn"), "Noted.", WEATHER]
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
            reply = whole(sapling, path, messages=messages, input=messages, max_tokens=2, suffix_reuse=True)
            counts.append(count_of(reply["usage"]))
        assert counts[0] == 0
        return counts[1]

    assert moved(CHAT, lambda usage: usage["prompt_tokens_details"]["moved_tokens"]) > 64
    assert moved("/v1/responses", lambda usage: usage["input_tokens_details"]["moved_tokens"]) > 64
    assert moved("/v1/messages", lambda usage: usage["moved_input_tokens"]) > 64


def test_a_call_names_its_namespace(sapling):
    path, body = codex(0)
    body |= {"instructions": None, "input": WEATHER, "max_output_tokens": 99, **COLD}
    call = whole(sapling, path, **body)["output"][-1]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "sky", "get_weather")


def test_clients_accept_the_keep_alives_of_a_long_wait(shared_redis, worker):
    def stream_chat():
        with client_of(api) as client:
            parts = client.chat.completions.create(model="any", messages=user("Hi"), stream=True)
            return "".join(part.choices[0].delta.content or "" for part in parts)

    def stream_response():
        with client_of(api) as client, client.responses.stream(model="any", input="Hi") as stream:
            assert [event.type for event in stream].count("response.in_progress") > 1
            return stream.get_final_response().output_text

    def stream_message():
        with (
            anthropic_of(api) as client,
            client.messages.stream(model="any", messages=user("Hi"), max_tokens=99) as stream,
        ):
            return stream.get_final_text()

    def first_lines(method, path, count, **body):
        with api.http.stream(method, path, json=body or None) as response:
            return [line for line, _ in zip(response.iter_lines(), range(count), strict=False)]

    with Api(shared_redis.url, "--keep-alive", 1) as api, ThreadPoolExecutor() as pool:
        worker.stepper.gate.clear()
        try:
            streams = [pool.submit(stream) for stream in (stream_chat, stream_response, stream_message)]
            events_path = f"/v1/jobs/{api.whole('/v1/jobs', prompt='Hi')['id']}/events"
            body = {"messages": user("Hi"), "stream": True}
            waits = [
                pool.submit(first_lines, "POST", CHAT, 4, **body),
                pool.submit(first_lines, "POST", "/v1/messages", 4, **body),
                pool.submit(first_lines, "GET", events_path, 1),
            ]
            chat, messages, job = (wait.result() for wait in waits)
        finally:
            worker.stepper.gate.set()
        assert (chat, messages[3], job) == ([""] * 4, "event: ping", [": keep-alive"])
        assert [stream.result()[:6] for stream in streams] == ["Hello,"] * 3
