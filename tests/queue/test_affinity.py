"""A job goes to the worker that has read its prefix, but not at any price."""

import time

import pytest

from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.affinity import HASH_BYTES, prefix_hashes
from tests.support.lockstep import LockstepWorker, generation

pytestmark = pytest.mark.anyio


def turn(chat, length, max_tokens=2, **fields):
    return Generation(prompt=(chat, *range(1, length)), max_tokens=max_tokens, **fields)


@pytest.fixture
def workers(server):
    return [LockstepWorker(server.url, slots=1, parking_places=0, chunk=4096) for _ in range(2)]


async def warm_up(submit, worker, tenant, chat, length=200):
    await submit(tenant, turn(chat, length))
    worker.run_dry()


def test_hashes_follow_prefix_and_tenant():
    def hashes(tenant, job):
        return prefix_hashes(tenant, job.cost().cacheable)

    short, long = hashes("ann", turn(0, 47)), hashes("ann", turn(0, 80))
    assert (len(short), len(long)) == (2 * HASH_BYTES, 5 * HASH_BYTES) and long.startswith(short)
    for other in (hashes("bob", turn(0, 80)), hashes("ann", turn(1, 80))):
        assert other[-HASH_BYTES:] != long[-HASH_BYTES:]
    assert hashes("ann", turn(0, 80, cache_prompt=False)) == b""


async def test_a_cold_worker_leaves_the_next_turn_for_a_while(submit, workers):
    warm, cold = workers
    await warm_up(submit, warm, "ann", chat=1)
    cold.member.prompt_token_s = 60
    ids = await submit("ann", turn(1, 300, max_tokens=100))
    cold.step()
    warm.step()
    assert (cold.running, warm.running) == ([], ids)

    ids = await submit("ann", turn(1, 400))
    cold.step()
    assert cold.running == [], "even a busy worker is worth waiting for"
    cold.member.prompt_token_s = 0
    time.sleep(0.1)
    cold.step()
    assert cold.running == ids


@pytest.mark.parametrize("case", ["other tenant", "short prefix", "draining", "dead"])
async def test_nobody_waits_for_a_cache_that_is_of_no_use(submit, workers, case):
    warm, cold = workers
    await warm_up(submit, warm, "ann", chat=1, length=40 if case == "short prefix" else 200)
    await submit("cat", generation(100), priority="background")
    warm.step()
    cold.member.prompt_token_s = 60
    ids = await submit("bob" if case == "other tenant" else "ann", turn(1, 300))
    if case == "draining":
        warm.member.register(draining=True)
    elif case == "dead":
        warm.die()
    cold.step()
    assert cold.running == ids


async def test_cached_jobs_pass_others_only_so_often(queue, submit, workers):
    worker = workers[0]
    await warm_up(submit, worker, "ann", chat=1)
    await submit("ann", turn(2, 200), *[turn(1, 200)] * 20)
    worker.run_dry()
    assert [job.prompt[0] for _, job in worker.stepper.started[1:]].index(2) == 8


async def test_cached_jobs_pass_another_tenant_only_within_the_quantum(submit, workers):
    worker = workers[0]
    await warm_up(submit, worker, "ann", chat=1, length=100)
    await submit("bob", *[turn(chat, 100) for chat in range(2, 12)])
    await submit("ann", *[turn(1, 100)] * 10)
    worker.run_dry()
    order = [tenant for tenant, _ in worker.stepper.started[1:]]
    leads = [order[:count].count("ann") - order[:count].count("bob") for count in range(len(order))]
    assert order[0] == "ann" and max(leads) * 104 <= 256 + 104
