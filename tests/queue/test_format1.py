"""What the first release left in Redis opens, and its jobs get the replies that it would have given."""

import gzip

import msgpack
import pytest

from bonsaiq.queue.keys import OWN_PREFIX
from tests.api.harness import Api, named_events
from tests.queue.record_format1 import BEGUN, ENDED, QUEUED, RECORDING, headers
from tests.support.redis_server import RedisServer
from tests.support.service import Worker

RECORDED = msgpack.unpackb(gzip.decompress(RECORDING.read_bytes()))
REQUESTS = ENDED | BEGUN | QUEUED


def restore(client):
    """As if it had been recorded just now: deadlines and expiries are scores."""
    age_s = client.time()[0] - RECORDED["time"]
    for key, kind, ttl_s, value in RECORDED["keys"]:
        match kind:
            case b"string":
                client.set(key, value)
            case b"hash":
                client.hset(key, mapping=value)
            case b"list":
                client.rpush(key, *value)
            case b"set":
                client.sadd(key, *value)
            case b"zset":
                client.zadd(key, {member: score + age_s * (score > 1e9) for member, score in value.items()})
            case b"stream":
                for event_id, fields in value:
                    client.xadd(key, fields, id=event_id)
        if ttl_s > 0:
            client.expire(key, ttl_s)


@pytest.fixture(scope="module")
def upgraded():
    with RedisServer() as server:
        restore(server.client)
        with Worker(server.url, "--ctx-size", 2048) as worker, Api(server.url) as api:
            worker.ready()
            yield api, server


@pytest.mark.parametrize("name", REQUESTS)
def test_a_job_ends_as_it_would_have(upgraded, name):
    api, _ = upgraded
    for expected in RECORDED["jobs"][name]:
        job = api.await_status(expected["id"], expected["status"], headers(name))
        for field in ("text", "tokens", "logprobs", "finish_reason", "model", "priority", "created", "error"):
            assert job.get(field) == expected.get(field), field
        lines = api.http.get(f"/v1/jobs/{job['id']}/events", headers=headers(name)).text.split("\n")
        assert "".join(data["text"] for _, kind, data in named_events(lines) if kind == "token") == expected["text"]


def test_an_idempotency_key_still_names_its_jobs(upgraded):
    api, _ = upgraded
    answer = api.post("/v1/jobs", headers("choices"), **QUEUED["choices"]).json()
    assert answer["ids"] == [job["id"] for job in RECORDED["jobs"]["choices"]]


def test_the_recording_has_a_begun_job_under_a_fingerprint_that_no_worker_has_now(upgraded):
    _, server = upgraded
    values = {key.decode(): value for key, _, _, value in RECORDED["keys"]}
    [begun] = RECORDED["jobs"]["begun"]
    assert 0 < int(values[f"rq:job:{begun['id']}"][b"tokens"]) < len(begun["tokens"])
    assert server.client.hvals(f"{OWN_PREFIX}latest") != list(values[f"{OWN_PREFIX}latest"].values())
