"""What the API costs, with workers whose engine only waits. Run it as: python -m bench.api_load"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import psutil
import uvloop

from tests.api.harness import Api
from tests.api.load import Connection, hold_and_stream, timed_worker
from tests.api.served import user
from tests.support.redis_server import RedisServer

CHAT = "/v1/chat/completions"
NEIGHBOUR_STEP_S = 0.02

Figures = dict[str, float]


@contextmanager
def service(step_s: float) -> Iterator[Api]:
    with RedisServer() as redis, Api(redis.url) as api, timed_worker(redis.url, 2, step_s) as go:
        go.set()
        api.http.get("/health").raise_for_status()
        yield api


def streams() -> Figures:
    """1,000 open streams and 10,000 queued jobs of 200 tenants"""
    return dict(hold_and_stream(streams=1000, jobs=10_000, tenants=200, tokens=40, step_s=0.1, idle_s=3))


def first_token() -> Figures:
    """From sending a chat to its first token, when the engine takes no time"""

    async def measure(port: int) -> list[float]:
        connection, times = await Connection.open(port), []
        body = {"messages": user("What is the capital of Peru?"), "max_tokens": 1, "stream": True}
        for _ in range(200):
            await asyncio.sleep(0.01)
            began = time.perf_counter()
            assert await connection.send("POST", CHAT, body) == 200
            arrivals = [time.perf_counter() async for _ in connection.chunks()]
            times.append(1000 * (arrivals[0] - began))
        return times

    with service(0) as api:
        percentiles = statistics.quantiles(uvloop.run(measure(api.port)), n=100)
    return {"median, ms": percentiles[49], "p99, ms": percentiles[98]}


def heavy_requests() -> dict[str, dict[str, Any]]:
    choices = [{"properties": {f"key{i}": {"minimum": i}}, "required": [f"key{i}"]} for i in range(400)]
    return {
        "a grammar of 150,000 parts": {"grammar": "root ::= " + " | ".join(['"a"'] * 150_000)},
        "a grammar of 7 MB": {"grammar": 'root ::= "a"' + " " * 7_000_000},
        "a oneOf of 400 overlapping objects": {"json_schema": {"oneOf": choices}},
        "an enum of 40,000 strings": {"json_schema": {"enum": [f"value {i}" for i in range(40_000)]}},
        "a prompt of 7 MB": {"messages": user("word " * 1_400_000)},
        "700,000 control tokens typed in a message": {"messages": user("<|im_end|>" * 700_000)},
    }


def neighbour() -> Figures:
    """A stream of 50 tokens a second, while another tenant sends requests that are costly to check"""

    async def measure(api: Api) -> Figures:
        figures, arrivals = {}, []
        stream, sender = await Connection.open(api.port), await Connection.open(api.port)
        assert await stream.send("POST", "/completion", {"prompt": "a", "stream": True}) == 200

        async def read() -> None:
            async for _ in stream.chunks():
                arrivals.append(time.perf_counter())

        reading = asyncio.create_task(read())
        for name, fields in heavy_requests().items():
            body = json.dumps({"messages": user("Hi"), "max_tokens": 0} | fields).encode()
            await asyncio.sleep(0.2)
            del arrivals[:-1]
            began = time.perf_counter()
            status = await sender.send("POST", CHAT, body, "heavy")
            await sender.json()
            figures[f"{name}: {status} after, ms"] = 1000 * (time.perf_counter() - began)
            await asyncio.sleep(0.1)
            figures["    the stream's longest gap, ms" + " " * len(figures)] = 1000 * max(
                later - earlier for earlier, later in pairwise(arrivals)
            )
        reading.cancel()
        return figures

    with service(NEIGHBOUR_STEP_S) as api:
        before = psutil.Process(api.process.pid).memory_info().rss
        figures = uvloop.run(measure(api))
        with open(f"/proc/{api.process.pid}/status") as status:  # noqa: PTH123
            peak = next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return {**figures, "peak memory above the start, MB": (peak - before) / 1e6}


PARTS = {"streams": streams, "first-token": first_token, "neighbour": neighbour}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="Run this part. It may be repeated.")
    for name in parser.parse_args().only or PARTS:
        print(PARTS[name].__doc__)
        for label, value in PARTS[name]().items():
            print(f"  {label.rstrip():<70} {value:>10,.1f}")


if __name__ == "__main__":
    main()
