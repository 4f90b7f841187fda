"""What large replies and crowds of clients make the API hold."""

import asyncio
import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from bonsaiq.api.access.quota import Quota
from bonsaiq.api.dialects import fold
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.routes.text import MAX_TOKENIZE_BYTES
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Logprobs
from bonsaiq.queue.errors import OverLimit
from tests.api.harness import ENDLESS, Api
from tests.api.load import peak_memory_mb, timed_worker
from tests.api.served import served, user
from tests.support.redis_server import wait_until


def test_a_quota_is_for_each_tenant_and_is_given_back():
    quota = Quota(10, "full")
    with quota.hold("ann", 6), quota.hold("ann", 4), quota.hold("bob", 99):
        for tenant in ("ann", "bob"):
            with pytest.raises(OverLimit, match="full"), quota.hold(tenant):
                pass
    with quota.hold("ann", 5), quota.hold("ann", 5):
        pass


def test_text_routes_across_the_cuts_between_pieces(api):
    text = '盆栽"' * 3000
    tokens = api.whole("/tokenize", content=text)["tokens"]
    assert tokens == served().tokenizer.encode(text, parse_special=True)
    assert api.whole("/detokenize", tokens=tokens[:-2])["content"] == served().tokenizer.decode(tokens[:-2])
    assert "2,097,152 bytes" in api.post("/tokenize", content="é" * (MAX_TOKENIZE_BYTES // 2 + 1)).text


def send(stack, api, head, body=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.port)))
    connection.sendall(f"{head} HTTP/1.1\r\nX-Tenant: crowd\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.slow
def test_a_tenants_open_requests_hold_bounded_memory(api):
    body = json.dumps({"prompt": ENDLESS, "stream": True, "unused": " " * 8_000_000}).encode()
    with ExitStack() as stack:
        statuses = [send(stack, api, "POST /completion", body).recv(12)[-3:] for _ in range(17)]
        assert statuses == [b"200"] * 16 + [b"429"]
    wait_until(lambda: api.post("/completion", {"X-Tenant": "crowd"}, prompt="Hi", unused=" " * 8_000_000).is_success)


@pytest.mark.slow
def test_replies_with_many_alternatives_are_never_whole_in_memory(redis_server):
    tokens, headers = 600, {"X-Tenant": "crowd"}
    with Api(redis_server.url) as api, timed_worker(redis_server.url, 2, 0) as go, ExitStack() as stack:
        go.set()
        api.whole("/completion", prompt="Hi", max_tokens=1)
        before = peak_memory_mb(api)
        for path, body in [
            ("/v1/chat/completions", {"messages": user("Hi"), "logprobs": True, "top_logprobs": 256}),
            ("/v1/completions", {"prompt": "Hi", "logprobs": 256}),
            ("/completion", {"prompt": "Hi", "n_probs": 256}),
        ]:
            assert api.post(path, headers, max_tokens=tokens, **body).content.count(b"-1.4142") == tokens

        job = f"/v1/jobs/{api.jobs(headers)[0]['id']}"
        for path in (job, f"{job}/events") * 4:
            send(stack, api, f"GET {path}")
        assert len(api.http.get(job, headers=headers).json()["logprobs"]) == tokens
        assert peak_memory_mb(api) - before < 20


def test_a_reply_that_is_held_whole_has_a_bound_on_its_alternatives(monkeypatch):
    monkeypatch.setattr(fold, "MAX_WHOLE_ALTERNATIVES", 4)
    delta = Delta("a", tokens=[5], logprobs=[Logprobs(chosen=-1, top=[(5, -1), (6, -2)])])

    async def updates(count):
        for index in range(count):
            yield index % 2, delta

    two_choices = SimpleNamespace(generations=[None, None])
    sums, _ = asyncio.run(fold.fold(two_choices, updates(2)))
    assert [list(each.logprobs) for each in sums] == [delta.logprobs] * 2
    with pytest.raises(InvalidRequest, match="more than 4 alternatives; stream it"):
        asyncio.run(fold.fold(two_choices, updates(3)))
