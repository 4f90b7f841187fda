"""`previous_response_id`, `item_reference`, and the routes of a stored response."""

import asyncio

import openai
import pytest
from openai.types.responses import Response, ResponseItemList
from starlette.requests import Request

from bonsaiq.api.http.uploads import HUGE_BODY_BYTES, Uploads
from tests.api.calls import client_of
from tests.api.harness import ANSWER, THOUGHT, Api
from tests.api.served import served, user
from tests.support.redis_server import wait_until

PATH = "/v1/responses"


def prompt_of(queued, **body):
    [generation] = queued(PATH, **body)
    return served().tokenizer.decode(generation.prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_as_if_it_were_sent_whole(api, queued, stream):
    history, previous = [], None
    with client_of(api) as client:
        for text in ("One", "Two"):
            asking = {"model": "any", "input": text, "instructions": "Old.", "previous_response_id": previous}
            reply = client.responses.create(**asking, stream=stream)
            reply = list(reply)[-1].response if stream else reply
            assert (reply.store, reply.previous_response_id) == (True, previous)
            assert client.responses.retrieve(reply.id) == reply
            history += [*user(text), *(item.to_dict() for item in reply.output)]
            previous = reply.id

        whole = prompt_of(queued, input=[*history, *user("Three")])
        assert whole.count(ANSWER) == 2
        assert prompt_of(queued, input="Three", previous_response_id=previous) == whole
        references = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history]
        assert prompt_of(queued, input=[*references, *user("Three")]) == whole
        counted = client.responses.input_tokens.count(model="any", input="Three", previous_response_id=previous)
        assert counted.input_tokens == len(served().tokenizer.encode(whole, parse_special=True))


def test_a_reference_needs_no_type_and_may_name_an_input_item(api, queued):
    first = api.whole(PATH, input="One")
    [asked] = api.http.get(f"{PATH}/{first['id']}/input_items").json()["data"]
    prompt = prompt_of(queued, input=[{"id": asked["id"]}, {"id": first["output"][0]["id"]}])
    assert prompt.endswith(f"One<|im_end|>\n<|im_start|>assistant\n<think>\n{THOUGHT}")


def test_settings_and_tools_of_stored_items_still_hold(api, queued):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "later_tool"}]}
    first = api.whole(PATH, input=[update, tools, *user("One")])
    prompt = prompt_of(queued, input="Two", previous_response_id=first["id"])
    assert '"name": "later_tool"' in prompt
    assert prompt.endswith("<think>\n\n</think>\n\n")


def test_input_items_come_in_pages(api):
    texts = [str(number) for number in range(5)]
    messages = [{"role": ("user", "assistant")[int(text) % 2], "content": text} for text in texts]
    first = api.whole(PATH, input=messages)
    Response.model_validate(first)
    ResponseItemList.model_validate(api.http.get(f"{PATH}/{first['id']}/input_items").json())
    with client_of(api) as client:
        assert [item.content[0].text for item in client.responses.input_items.list(first["id"], limit=2)] == texts[::-1]
        assert [item.content[0].text for item in client.responses.input_items.list(first["id"], order="asc")] == texts
    for query in ("limit=0", "limit=101", "order=up", "after=none"):
        refusal = api.http.get(f"{PATH}/{first['id']}/input_items?{query}")
        assert (refusal.status_code, refusal.json()["error"]["message"].split(":")[0]) == (400, query.split("=")[0])


def assert_gone(api, response, headers=None):
    item = {"type": "item_reference", "id": response["output"][0]["id"]}
    for answer in [
        api.post(PATH, headers, input="Two", previous_response_id=response["id"]),
        api.post(PATH, headers, input=[item]),
        api.http.get(f"{PATH}/{response['id']}", headers=headers),
        api.http.get(f"{PATH}/{response['id']}/input_items", headers=headers),
        api.http.delete(f"{PATH}/{response['id']}", headers=headers),
    ]:
        assert answer.status_code == 404
        assert "has expired, was deleted or was never stored" in answer.json()["error"]["message"]


def test_a_response_is_its_tenants_alone(api):
    first = api.whole(PATH, input="One")
    assert_gone(api, first, {"X-Tenant": "other"})
    assert api.http.get(f"{PATH}/{first['id']}").json() == first


def test_what_is_not_stored(api):
    unstored = api.whole(PATH, input="One", store=False)
    assert unstored["store"] is False
    assert_gone(api, unstored)
    assert_gone(api, {"id": "resp_" + "x" * 999, "output": [{"id": "{a}\n"}]})


def test_deleting_a_response_or_its_job_erases_both(api):
    first, second = api.whole(PATH, input="One"), api.whole(PATH, input="One")
    later = api.whole(PATH, input="Two", previous_response_id=first["id"])
    with client_of(api) as client:
        client.responses.delete(first["id"])
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first["id"])
    assert api.http.get(f"/v1/jobs/{first['id'].removeprefix('resp_')}").status_code == 404
    api.http.delete(f"/v1/jobs/{second['id'].removeprefix('resp_')}")
    assert_gone(api, first)
    assert_gone(api, second)
    assert api.whole(PATH, input="Three", previous_response_id=later["id"])["status"] == "completed"


def test_a_response_expires_with_its_job(shared_redis, worker):
    with Api(shared_redis.url, "--result-ttl", 1) as api:
        first = api.whole(PATH, input="One")
        wait_until(lambda: api.http.get(f"{PATH}/{first['id']}").status_code == 404, "the response to expire")
        assert_gone(api, first)


def test_a_stored_conversation_is_no_larger_than_a_body(api):
    log = {"type": "computer_call_output", "output": {"text": "A" * (5 << 20)}}
    first = api.whole(PATH, input=[log, *user("One")])
    [_, stored] = api.http.get(f"{PATH}/{first['id']}/input_items").json()["data"]
    again = {
        "previous_response_id": first["id"],
        "input": [*user("Two"), {"type": "web_search_call", "x": "A" * (2 << 20)}],
    }
    assert api.whole(PATH, **again)["status"] == "completed"
    for body in [{"input": [log], "previous_response_id": first["id"]}, {"input": [{"id": stored["id"]}] * 999}]:
        refusal = api.post(PATH, **body)
        assert (refusal.status_code, refusal.json()["error"]["message"][-5:]) == (400, "8 MiB")


def test_small_bodies_that_stand_for_huge_conversations_take_turns():
    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def prepare(account):
        request = Request({"type": "http", "headers": []}, receive)
        async with uploads.read(request, account):
            await uploads.grow(request, account, HUGE_BODY_BYTES + 1)
            order.append(account)
            await asyncio.sleep(0)
            order.append(account)

    async def both():
        await asyncio.gather(prepare("a"), prepare("b"))

    uploads, order = Uploads(), []
    asyncio.run(both())
    assert order == ["a", "a", "b", "b"]
