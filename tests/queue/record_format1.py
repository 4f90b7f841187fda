"""Records what the first release leaves in Redis, and the replies that it would go on to give.

python -m tests.queue.record_format1 PYTHON, where PYTHON has commit 4d2dda4 installed.
"""

import gzip
import sys

import httpx
import msgpack

from tests.support.paths import DATA, SAPLING
from tests.support.redis_server import RedisServer, wait_until
from tests.support.service import Process

RECORDING = DATA / "redis_format1.msgpack.gz"
# The host's name would be in the recording. -P keeps the current folder's bonsaiq off the path.
_START = (
    "import runpy, socket; socket.gethostname = lambda: 'host'; runpy.run_module('bonsaiq.cli', run_name='__main__')"
)


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "seed": 7, "max_tokens": 60} | fields


PERU = "What is the capital of Peru?"
SCHEMA = {"type": "object", "properties": {"capital": {"type": "string", "maxLength": 9}}, "required": ["capital"]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": CITY}}]
ENDED = {"finished": chat(PERU, logprobs=True, top_logprobs=2)}
BEGUN = {"begun": chat("Tell me a story.", ignore_eos=True, max_tokens=1200, enable_thinking=False)}
QUEUED = {
    "choices": chat("Tell me a story.", n=2, temperature=1.5, dry_multiplier=1, enable_thinking=False),
    "thought": chat(PERU, enable_thinking=True, reasoning_budget=5),
    "tool": chat("What is the weather in Oslo?", tools=TOOLS, tool_choice="required", max_tokens=150),
    "schema": chat(PERU, json_schema=SCHEMA),
    "background": {"prompt": "1, 2, 3,", "seed": 7, "max_tokens": 20, "stop": ["7"], "priority": "background"},
    "canceled": chat(PERU),
}


def headers(name):
    return {"X-Tenant": name, "Idempotency-Key": name}


def dump(client):
    """Plain values, since DUMP's form differs between servers."""
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"set": lambda key: sorted(client.smembers(key)),
        b"zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        b"stream": client.xrange,
    }
    return [(key, client.type(key), client.ttl(key), readers[client.type(key)](key)) for key in sorted(client.keys())]


def record(python):
    command = [python, "-P", "-c", _START]
    with RedisServer() as server, Process("api", "--redis-url", server.url, "--port", 0, command=command) as api:
        http = httpx.Client(base_url=api.wait_for_log(r"Listening on (\S+)\n")[1], trust_env=False)
        ids = {}

        def worker():
            options = ["--model", SAPLING, "--threads", 1, "--lease", 2, "--ctx-size", 2048]
            return Process("worker", "--redis-url", server.url, *options, command=command)

        def submit(bodies):
            for name, body in bodies.items():
                answer = http.post("/v1/jobs", json=body, headers=headers(name)).raise_for_status().json()
                ids[name] = answer.get("ids", [answer["id"]])

        def job(name, job_id):
            return http.get(f"/v1/jobs/{job_id}", headers=headers(name)).json()

        def ended(name):
            return all(job(name, job_id)["status"] in ("finished", "canceled") for job_id in ids[name])

        with worker():
            wait_until(lambda: http.get("/health").is_success)
            submit(ENDED)
            wait_until(lambda: ended("finished"))
            submit(BEGUN)
            wait_until(lambda: len(job("begun", *ids["begun"])["tokens"]) > 20)
        submit(QUEUED)
        http.delete(f"/v1/jobs/{ids['canceled'][0]}", headers=headers("canceled"))
        assert job("begun", *ids["begun"])["status"] == "running"
        recording = {"time": server.client.time()[0], "keys": dump(server.client)}
        with worker():
            wait_until(lambda: all(map(ended, ids)))
        recording["jobs"] = {name: [job(name, job_id) for job_id in ids[name]] for name in ids}
    RECORDING.write_bytes(gzip.compress(msgpack.packb(recording), mtime=0))


if __name__ == "__main__":
    record(sys.argv[1])
