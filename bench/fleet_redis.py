"""What the queue costs Redis and a worker, with models that only pretend: python -m bench.fleet_redis"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from contextlib import ExitStack
from multiprocessing.synchronize import Event

from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import FakeStepper, FakeWorker, version_of
from tests.support.lockstep import LockstepWorker
from tests.support.redis_server import RedisServer

TENANTS, PROMPT_TOKENS = 200, 200
WORKERS, SLOTS, STEP_S, REPLY_TOKENS = 50, 2, 0.1, 100
WARM_UP_S, WINDOW_S = 1, 10


async def fill(queue: QueueClient, jobs: int, max_tokens: int) -> list[tuple[str, str]]:
    draw, queued = random.Random(0), []
    tenants = min(jobs, TENANTS)
    for number in range(tenants):
        tenant = Tenant(name=f"tenant{number}")
        generations = [
            Generation(prompt=tuple(draw.choices(range(49152), k=PROMPT_TOKENS)), max_tokens=max_tokens)
            for _ in range(jobs // tenants)
        ]
        accepted = await queue.enqueue(version_of().fingerprint, tenant, generations)
        queued += [(tenant.name, job_id) for job_id in accepted.job_ids]
    return queued


def timed_exchanges(worker: LockstepWorker, count: int) -> float:
    """The median microseconds of all that a step costs beside the model: Python, the socket and Redis."""
    times = []
    for _ in range(count):
        began = time.perf_counter()
        worker.step()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


async def backlog(kind: str, jobs: int, max_tokens: int, slots: int) -> tuple[float, float]:
    """Microseconds a step and bytes a job."""
    with RedisServer(kind) as server:
        worker = LockstepWorker(server.url, slots=slots, chunk=PROMPT_TOKENS)
        async with QueueClient(server.url) as queue:
            before = server.client.info("memory")["used_memory"]
            await fill(queue, jobs, max_tokens)
            job_bytes = (server.client.info("memory")["used_memory"] - before) / jobs
        return timed_exchanges(worker, 400), job_bytes


def run_workers(url: str, stop: Event) -> None:
    with ExitStack() as workers:
        for _ in range(WORKERS):
            workers.enter_context(FakeWorker(url, FakeStepper(step_s=STEP_S), slots=SLOTS))
        stop.wait()


async def fleet(kind: str) -> None:
    context = multiprocessing.get_context("spawn")
    with RedisServer(kind) as server:
        stop = context.Event()
        workers = context.Process(target=run_workers, args=(server.url, stop), daemon=True)
        workers.start()
        async with QueueClient(server.url) as queue:
            while len((await queue.snapshot()).workers) < WORKERS:
                await asyncio.sleep(0.2)

            async def follow(tenant: str, job_id: str) -> None:
                async for _ in queue.events(tenant, job_id):
                    pass

            async def reading() -> tuple[float, int, float]:
                cpu = server.client.info("cpu")
                tokens = (await queue.snapshot()).totals["fake"].completion_tokens
                return cpu["used_cpu_user"] + cpu["used_cpu_sys"], tokens, time.perf_counter()

            followers = [asyncio.create_task(follow(*job)) for job in await fill(queue, 1000, REPLY_TOKENS)]
            await asyncio.sleep(WARM_UP_S)
            first = await reading()
            await asyncio.sleep(WINDOW_S)
            cpu_s, tokens, seconds = (after - before for before, after in zip(first, await reading(), strict=True))
            for follower in followers:
                follower.cancel()
        workers.kill()
    print(
        f"{WORKERS} workers of {SLOTS} slots at {STEP_S * 1000:.0f} ms a step, 1,000 open streams: "
        f"{tokens / seconds:.0f} tokens/s take {cpu_s / seconds:.1%} of Redis's core, "
        f"{cpu_s / tokens * 1e6:.0f} µs a token"
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=["valkey", "redis"], default="valkey", help="the bundled or the system's")
    kind = parser.parse_args().server
    print("| Queued jobs | Ending a job and claiming the next | Memory per job |\n|---|---|---|")
    for jobs in (1000, 10_000):
        claim_us, job_bytes = await backlog(kind, jobs, max_tokens=0, slots=1)
        print(f"| {jobs:,} | {claim_us:.0f} µs | {job_bytes:,.0f} bytes |")
    for jobs in (SLOTS, 1000):
        step_us, _ = await backlog(kind, jobs, max_tokens=10_000, slots=SLOTS)
        print(f"A step of {SLOTS} slots costs the worker {step_us:.0f} µs with {jobs - SLOTS} other jobs waiting")
    await fleet(kind)


if __name__ == "__main__":
    asyncio.run(main())
