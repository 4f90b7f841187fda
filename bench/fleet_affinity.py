"""How often a chat's next turn meets its cache, on 3 workers with 12 chats at once: python -m bench.fleet_affinity"""

import argparse
import asyncio
import contextlib
import random
import time
from unittest import mock

from bonsaiq.protocol.events import Done, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.sampling import Sampling
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.records import Tenant
from tests.support.paths import SAPLING
from tests.support.redis_server import RedisServer
from tests.support.service import Worker

WORKERS, CHATS, TURNS = 3, 12, 6
OPENING_TOKENS, MESSAGE_TOKENS, REPLY_TOKENS = 400, 60, (10, 50)


async def chat(queue: QueueClient, fingerprint: str, tenant: str, seed: int) -> list[tuple[bool, int]]:
    """For each later turn: whether it reused 90% of the previous prompt, and the prompt tokens that it computed."""
    draw = random.Random(seed)
    prompt, previous, turns = draw.choices(range(100, 500), k=OPENING_TOKENS), 0, []
    for _ in range(TURNS):
        sampling = Sampling(seed=seed, ignore_eos=True)
        generation = Generation(prompt=tuple(prompt), max_tokens=draw.randint(*REPLY_TOKENS), sampling=sampling)
        [job_id], _ = await queue.enqueue(fingerprint, Tenant(name=tenant), [generation])
        *events, done = [event async for _, event in queue.events(tenant, job_id)]
        assert isinstance(done, Done), done
        turns.append((done.cached_tokens >= 0.9 * previous, len(prompt) - done.cached_tokens))
        previous = len(prompt)
        prompt += [token for event in events if isinstance(event, Tokens) for token in event.tokens]
        prompt += draw.choices(range(100, 500), k=MESSAGE_TOKENS)
    return turns[1:]


async def measure(url: str, tenants: int, affinity: bool) -> None:
    hashes = (
        contextlib.nullcontext() if affinity else mock.patch("bonsaiq.queue.requests.prefix_hashes", lambda *_: b"")
    )
    async with QueueClient(url) as queue:
        [route] = (await queue.routes()).values()
        began = time.perf_counter()
        with hashes:
            names = [f"{tenants}-{affinity}-{number % tenants}" for number in range(CHATS)]
            chats = await asyncio.gather(*(chat(queue, route.fingerprint, name, n) for n, name in enumerate(names)))
    hits, computed = (sum(column) for column in zip(*(turn for turns in chats for turn in turns), strict=True))
    later = CHATS * (TURNS - 1)
    print(
        f"| {tenants} | {'on' if affinity else 'off'} | {hits} of {later} ({hits / later:.0%}) | {computed:,} "
        f"| {time.perf_counter() - began:.1f} s |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SAPLING)
    model = parser.parse_args().model
    with RedisServer() as server, contextlib.ExitStack() as stack:
        for worker in [
            stack.enter_context(Worker(server.url, "--cache-store=none", model=model)) for _ in range(WORKERS)
        ]:
            worker.ready()
        print("| Tenants | Affinity | Later turns that reuse 90% | Their prompt tokens computed | All chats |")
        print("|---|---|---|---|---|")
        for tenants in (CHATS, 1):
            for affinity in (True, False):
                asyncio.run(measure(server.url, tenants, affinity))


if __name__ == "__main__":
    main()
