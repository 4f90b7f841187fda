"""A token rate holds inside one request. The rate is a token a second, and the tests move the tenant's clock."""

import time

import pytest

from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep_all, tokens_of

pytestmark = pytest.mark.anyio

ANN = Tenant(name="ann", tokens_per_minute=60)
BURST, GRACE = 60, 10


@pytest.fixture
def server(redis_server):
    return redis_server


def let_pass(server, seconds, tenant="ann"):
    server.client.hincrbyfloat(f"{OWN_PREFIX}tenant:{tenant}", "paid_until", -seconds)
    sweep_all(server.client)


async def used(queue):
    return sum(tenant.prompt_tokens + tenant.completion_tokens for tenant in (await queue.snapshot()).tenants)


@pytest.mark.parametrize("places", [3, 0])
@pytest.mark.parametrize("job", [generation(200), generation(4, prompt_tokens=200)], ids=["reply", "prompt"])
async def test_one_request_keeps_to_the_rate_and_gives_the_same_reply(server, queue, submit, job, places):
    worker, began = LockstepWorker(server.url, parking_places=places, chunk=4), time.monotonic()
    [job_id] = await submit(ANN, job)
    for passed_s in (0, 50, 100):
        worker.run_dry()
        most = BURST + passed_s + time.monotonic() - began + worker.stepper.chunk + (0 if places else GRACE)
        assert BURST + passed_s <= await used(queue) <= most
        let_pass(server, 50)
    worker.run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(job)
    assert len(worker.stepper.started) == (1 if places else 4), "a job that can be parked keeps what was computed"


async def test_a_paused_prompt_that_goes_on_from_the_cache_pays_for_the_rest(server, queue, submit):
    worker = LockstepWorker(server.url, parking_places=0, chunk=4)
    [job_id] = await submit(ANN, generation(1, prompt_tokens=120))
    worker.run_dry()
    read = await used(queue)
    assert read < 100
    let_pass(server, 200)
    worker.exchange()
    worker.stepper.jobs[job_id].unread -= read
    worker.run_dry()
    assert (await queue.snapshot()).totals["fake"].prompt_tokens == 120


async def test_paused_jobs_cost_others_neither_slots_nor_parking_places(server, queue, submit):
    worker = LockstepWorker(server.url, slots=1, parking_places=2)
    for name in ("ann", "amy", "abe"):
        await submit(Tenant(name=name, tokens_per_minute=1), generation(500))
        worker.run_dry()
    assert (worker.running, len(worker.parked)) == ([], 2)
    flood = await submit("flood", generation(5000))
    worker.step(50)
    assert worker.running == flood
    [short] = await submit("bob", generation(4))
    for _ in range(8):
        worker.step()
        assert len(worker.parked) <= 2
    assert (await queue.status("bob", short)).status == "finished"


async def test_a_pause_earns_no_credit_for_whoever_comes_next(server, submit):
    worker = LockstepWorker(server.url, slots=1)
    await submit(Tenant(name="ann", tokens_per_minute=1), generation(500))
    early = await submit("bob", generation(5000))
    worker.step(400)
    await submit("cat", generation(5000))
    turns = [(worker.step(), worker.running == early)[1] for _ in range(200)]
    assert sum(turns) > 50


async def test_a_draining_worker_does_not_pause_a_reply_that_can_end_nowhere_else(server, queue, submit):
    worker = LockstepWorker(server.url)
    [job_id] = await submit(ANN, generation(300))
    worker.run_dry()
    assert worker.parked == [job_id]
    worker.member.register(draining=True)
    worker.run_dry()
    assert (await queue.status("ann", job_id)).status == "finished"
