"""What the API costs, with workers whose engine only waits. Run it as: python -m bench.api_load"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from tests.api.harness import Api
from tests.api.load import Connection, hold_and_stream, timed_worker
from tests.api.served import user
from tests.support.redis_server import RedisServer

CHAT = "/v1/chat/completions"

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


PARTS = {"streams": streams, "first-token": first_token}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="Run this part. It may be repeated.")
    for name in parser.parse_args().only or PARTS:
        print(PARTS[name].__doc__)
        for label, value in PARTS[name]().items():
            print(f"  {label:<70} {value:>10,.1f}")


if __name__ == "__main__":
    main()
