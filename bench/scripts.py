"""The longest that each Lua script keeps Redis from every worker's step: python -m bench.scripts

The times are Redis's own, from its slow log. It exits with 1 if one is over the target.
"""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.events import Done, Logprobs, Tokens
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.member import reset_fleet
from bonsaiq.queue.records import Tenant
from tests.support.lockstep import LockstepWorker, generation, sweep_all, with_context
from tests.support.redis_server import RedisServer

TARGET_MS = 20
CONTEXT = 32768
_SLOW_LOG_ENTRIES = 100_000


class Bench:
    def __init__(self, server: RedisServer, queue: QueueClient) -> None:
        self.server, self.queue = server, queue
        self.worker = LockstepWorker(server.url, with_context(CONTEXT), chunk=CONTEXT)
        self.longest_ms: dict[str, float] = {}

    @contextmanager
    def timed(self, what: str) -> Iterator[None]:
        self.server.client.slowlog_reset()
        yield
        calls = self.server.client.slowlog_get(_SLOW_LOG_ENTRIES)
        times_ms = [call["duration"] / 1000 for call in calls if not call["command"].startswith(b"SLOWLOG")]
        self.longest_ms[what] = max(times_ms, default=0.0)

    async def fill(self, names: list[str], jobs: int) -> None:
        each = jobs // len(names)
        for name in names:
            for first in range(0, each, 128):
                batch = [generation(500, prompt_tokens=200)] * min(128, each - first)
                tenant = Tenant(name=name, max_queued=2 * jobs)
                await self.queue.enqueue(self.worker.fingerprint, tenant, batch, key_id="key", attached=True)


async def backlog(bench: Bench, names: list[str], jobs: int) -> None:
    queue, client, url = bench.queue, bench.server.client, bench.server.url
    with bench.timed("Enqueue"):
        await bench.fill(names, jobs)
    with bench.timed("List 1,000 jobs"):
        await queue.jobs(names[0], limit=1000)
    with bench.timed("Metrics and status"):
        await queue.snapshot()
    with bench.timed("Steps, claims and pre-emption"):
        bench.worker.step(600)
    with bench.timed("Upkeep, while no job fits"):
        bench.worker.die()
        small = LockstepWorker(url, with_context(300))
        small.step(20)
        sweep_all(client)
    with bench.timed("Move to another version"):
        small.die()
        bench.worker = LockstepWorker(url, with_context(CONTEXT), kv_type="f16")
        sweep_all(client)
    with bench.timed("Revoke a key"):
        await queue.cancel_key("key")
    with bench.timed("Expire results"):
        client.zunionstore(f"{OWN_PREFIX}bench", {f"{OWN_PREFIX}due": 0})
        client.rename(f"{OWN_PREFIX}bench", f"{OWN_PREFIX}due")
        client.slowlog_reset()
        sweep_all(client)
    await bench.fill(names, jobs)
    with bench.timed("Cancel a dead API's jobs"):
        reset_fleet(client)


async def large_request(bench: Bench) -> None:
    queue, worker = bench.queue, bench.worker
    first = generation(1, CONTEXT - 1).model_copy(update={"constraint": GbnfSource(text="#" * (7 << 20))})
    with bench.timed("128 choices of 32,767 tokens and a 7 MB grammar"):
        choices = [first.model_copy(update={"choice": choice}) for choice in range(128)]
        await queue.enqueue(worker.fingerprint, Tenant(), choices, key_id="key")
        worker.step(3)
        await queue.cancel_key("key")

    wide = Tokens(tokens=(1,), text="", logprobs=(Logprobs(chosen=-1, top=((1, -0.1),) * 256),))
    done = Done(reason="limit", prompt_tokens=4, completion_tokens=8000, prompt_ms=1, predicted_ms=1)
    worker.stepper.reply = lambda _: [*[wide] * 8000, done]
    [job_id], _ = await queue.enqueue(worker.fingerprint, Tenant(), [generation(8000)])
    with bench.timed("Log, read and erase 8,000 tokens with 256 alternatives"):
        worker.run_dry()
        async for _ in queue.read("default", job_id):
            pass
        await queue.erase("default", job_id)


async def measure(kind: str, workload: Callable[[Bench], Awaitable[None]]) -> dict[str, float]:
    options = ["--slowlog-log-slower-than", 500, "--slowlog-max-len", _SLOW_LOG_ENTRIES]
    with RedisServer(kind, options) as server:
        async with QueueClient(server.url) as queue:
            bench = Bench(server, queue)
            await workload(bench)
    return bench.longest_ms


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=["valkey", "redis"], default="valkey", help="the bundled or the system's")
    parser.add_argument("--jobs", type=int, default=10_000)
    options = parser.parse_args()
    jobs = options.jobs
    shapes = {
        "One tenant": ["ann"],
        "A tenant each": [f"tenant{number}" for number in range(jobs)],
        "A user each": [f"web.{number}" for number in range(jobs)],
    }
    columns = [await measure(options.server, lambda b, n=names: backlog(b, n, jobs)) for names in shapes.values()]
    print(f"| Longest call in ms, {jobs:,} jobs | {' | '.join(shapes)} |\n|---|---|---|---|")
    for what in columns[0]:
        print(f"| {what} | {' | '.join(f'{column[what]:.1f}' for column in columns)} |")
    columns.append(await measure(options.server, large_request))
    for what, longest_ms in columns[-1].items():
        print(f"{what}: {longest_ms:.1f} ms")
    longest_ms = max(value for column in columns for value in column.values())
    print(f"The longest is {longest_ms:.1f} ms; the target is {TARGET_MS}. Calls under 0.5 ms count as 0.")
    sys.exit(longest_ms > TARGET_MS)


if __name__ == "__main__":
    asyncio.run(main())
