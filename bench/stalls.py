"""How long one tenant's worst requests hold up another's stream. Run it as: python -m bench.stalls

The neighbour gets a token every 20 ms from a worker whose engine only waits. One API process takes every case in turn.
"""

import argparse
import asyncio
import json
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import pairwise
from typing import Any

import uvloop

from bonsaiq.api.http.body import MAX_PARTS
from tests.api.harness import Api
from tests.api.load import Connection, peak_memory_mb, timed_worker
from tests.api.served import user
from tests.support.redis_server import RedisServer

GAP_TARGET_MS = 100
MEMORY_TARGET_MB = 400
NEIGHBOUR_STEP_S = 0.02
# As many as one tenant has threads, and two that wait for them.
COPIES = 4
CROWD = 100
CROWD_STAYS_S = 5

CHAT = "/v1/chat/completions"
# A tenant and its model, and a model whose jobs only wait.
HEAVY, STOPPED = "heavy", "stopped"

Case = Callable[[], Coroutine[Any, Any, set[int]]]


def heavy_bodies(tokens: int) -> dict[str, tuple[str, dict[str, Any]]]:
    def chat(**fields: Any) -> tuple[str, dict[str, Any]]:
        return CHAT, {"messages": user("Hi"), "max_tokens": 0} | fields

    overlapping = [{"properties": {f"key{i}": {"minimum": i}}, "required": [f"key{i}"]} for i in range(400)]
    grammar = 'root ::= "a"' + " " * 1_000_000
    biases = [[token % 700, 0.5] for token in range(65_536)]
    tools = [{"function": {"name": f"f{i}", "parameters": {"type": "object"}}} for i in range(512)]
    alternatives = {"max_tokens": tokens, "logprobs": True, "top_logprobs": 256, "enable_thinking": False}
    return {
        "n = 128, a grammar of 1 MB": chat(n=128, grammar=grammar),
        "the same, on /completion": (
            "/completion",
            {"prompt": "a", "n": 128, "n_predict": 0, "grammar": grammar},
        ),
        "n = 128, 65,536 biases": chat(n=128, logit_bias=biases),
        "128 prompts of 8,000 ids": ("/v1/completions", {"prompt": [[700] * 8000] * 128, "max_tokens": 0}),
        "a grammar of 49,000 parts": chat(grammar="root ::= " + " | ".join(['"a"'] * 24_000)),
        "a oneOf of 400 overlapping objects": chat(json_schema={"oneOf": overlapping}),
        "an enum of 40,000 strings": chat(json_schema={"enum": [f"value {i}" for i in range(40_000)]}),
        "512 tools": chat(tools=tools),
        "16,384 messages": chat(messages=user("Hi") * 16_384),
        "a prompt of 7 MB": chat(messages=user("word " * 1_400_000 + "🌳")),
        "700,000 typed control tokens": chat(messages=user("<|im_end|>" * 700_000)),
        "4 million numbers": chat(unused=[0] * 4_000_000),
        "250,000 keys": chat(**{f"key {i}": i for i in range(MAX_PARTS - 100)}),
        "2.7 million arrays": chat(unused=[[]] * 2_700_000),
        "/tokenize of 2 million tokens": ("/tokenize", {"content": "盆" * 699_000, "with_pieces": True}),
        "/detokenize of a million ids": ("/detokenize", {"tokens": [700] * (1 << 20)}),
        "a whole reply with 256 alternatives": chat(**alternatives),
        "a stream with 256 alternatives": chat(stream=True, **alternatives),
    }


async def ask(port: int, method: str, path: str, body: bytes | None = None, copies: int = COPIES) -> set[int]:
    async def once() -> int:
        connection = await Connection.open(port)
        status: int = await connection.send(method, path, body, HEAVY)
        await connection.skip_body()
        connection.close()
        return status

    return set(await asyncio.gather(*(once() for _ in range(copies))))


async def crowd(port: int, head: str, body: bytes = b"") -> set[int]:
    """Clients that send this, and then neither send nor read."""
    request, loop = f"{head}\r\nX-Tenant: {HEAVY}\r\n\r\n".encode() + body, asyncio.get_running_loop()

    async def client() -> None:
        with socket.socket() as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", port))
            await loop.sock_sendall(connection, request)
            await asyncio.Future()

    clients = [asyncio.create_task(client()) for _ in range(CROWD)]
    await asyncio.sleep(CROWD_STAYS_S)
    assert all(task.cancel() for task in clients), "a client failed"
    return set()


async def queue_for_tenants(port: int, tenants: int) -> set[int]:
    connection, body = await Connection.open(port), {"model": STOPPED, "prompt": "a", "max_tokens": 1}
    statuses = set()
    for index in range(tenants):
        statuses.add(await connection.send("POST", "/v1/jobs", body, f"tenant-{index}"))
        await connection.skip_body()
    connection.close()
    return statuses


def cases(api: Api, tokens: int, tenants: int) -> dict[str, Case]:
    headers = {"X-Tenant": HEAVY}
    job_id = api.whole("/v1/jobs", headers=headers, model=HEAVY, prompt="a", max_tokens=tokens, logprobs=256)["id"]
    while api.jobs(headers)[0]["status"] != "finished":
        time.sleep(0.5)

    listed: dict[str, Case] = {}
    for name, (path, fields) in heavy_bodies(tokens).items():
        body = json.dumps(fields | {"model": HEAVY}, separators=(",", ":"), ensure_ascii=False).encode()
        listed[name] = partial(ask, api.port, "POST", path, body)
    job = f"/v1/jobs/{job_id}"
    return listed | {
        "GET of a job with 256 alternatives": partial(ask, api.port, "GET", job),
        f"{CROWD} such GETs that never read": partial(crowd, api.port, f"GET {job} HTTP/1.1"),
        f"{CROWD} followers that never read": partial(crowd, api.port, f"GET {job}/events HTTP/1.1"),
        f"{CROWD} uploads stalled at 7 MB": partial(
            crowd, api.port, f"POST {CHAT} HTTP/1.1\r\nContent-Length: 8000000", b" " * 7_000_000
        ),
        "a page of 1,000 jobs": partial(ask, api.port, "GET", "/v1/jobs?limit=1000"),
        f"{tenants:,} tenants queue a job each": partial(queue_for_tenants, api.port, tenants),
        "/metrics with those tenants": partial(ask, api.port, "GET", "/metrics"),
        "/v1/status with those tenants": partial(ask, api.port, "GET", "/v1/status"),
    }


async def longest_gap_ms(port: int, case: Case) -> tuple[float, set[int]]:
    stream = await Connection.open(port)
    assert await stream.send("POST", "/completion", {"model": "sapling", "prompt": "a", "stream": True}) == 200
    chunks = stream.chunks()
    await anext(chunks)
    # On a loop of its own, or the time that it spends sending would count as the neighbour's gap.
    arrivals, running = [time.perf_counter()], asyncio.create_task(asyncio.to_thread(uvloop.run, case()))
    while not running.done():
        await anext(chunks)
        arrivals.append(time.perf_counter())
    stream.close()
    return 1000 * max(later - earlier for earlier, later in pairwise(arrivals)), running.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000, help="Of the replies with 256 alternatives.")
    parser.add_argument("--tenants", type=int, default=9990, help="The fleet holds 10,000 at most.")
    parser.add_argument("--only", default="", help="Run the cases whose name holds this.")
    options = parser.parse_args()

    with (
        RedisServer() as redis,
        Api(redis.url) as api,
        timed_worker(redis.url, 2, NEIGHBOUR_STEP_S) as neighbour_goes,
        timed_worker(redis.url, 8, 0, HEAVY) as heavy_goes,
        timed_worker(redis.url, 1, 0, STOPPED),
    ):
        neighbour_goes.set()
        heavy_goes.set()
        api.http.get("/health").raise_for_status()
        print(f"{'':<40}{'status':>8}{'took, s':>9}{'longest gap, ms':>17}{'peak so far, MB':>17}")
        worst_ms = 0.0
        for name, case in cases(api, options.tokens, options.tenants).items():
            if options.only in name:
                began = time.perf_counter()
                gap_ms, statuses = uvloop.run(longest_gap_ms(api.port, case))
                took_s, status = time.perf_counter() - began, " ".join(map(str, sorted(statuses)))
                print(f"{name:<40}{status:>8}{took_s:>9.1f}{gap_ms:>17.0f}{peak_memory_mb(api):>17.0f}", flush=True)
                worst_ms = max(worst_ms, gap_ms)
        peak_mb = peak_memory_mb(api)
    print(f"Longest gap: {worst_ms:.0f} ms (target: under {GAP_TARGET_MS})")
    print(f"Peak memory: {peak_mb:.0f} MB (target: under {MEMORY_TARGET_MB})")
    sys.exit(worst_ms >= GAP_TARGET_MS or peak_mb >= MEMORY_TARGET_MB)


if __name__ == "__main__":
    main()
