"""Every limit, class, context and mishap at once: each job ends as it should, and no index is left behind."""

import random

import pytest

from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep_all, tokens_of, with_context

pytestmark = pytest.mark.anyio

TENANTS = [
    Tenant(name="ann", weight=3),
    Tenant(name="capped", max_slots=1),
    Tenant(name="web"),
    *(Tenant(name=f"web.user{number}", tokens_per_minute=60, max_slots=number or None) for number in range(3)),
]
ONLY_FOR_UNENDED_JOBS = {"needs", "unstarted", "resumable", "flexible", "awaited", "least", "waiting", "live", "held"}


@pytest.fixture
def server(redis_server):
    return redis_server


def forgive_debts(server):
    for key in server.client.keys(f"{OWN_PREFIX}tenant:*"):
        server.client.hset(key, "paid_until", 0)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
async def test_every_job_ends_as_it_should(server, queue, submit, seed):
    draw = random.Random(seed)

    def new_worker(context):
        return LockstepWorker(
            server.url, with_context(context), slots=draw.randint(1, 3), parking_places=draw.randint(0, 3)
        )

    workers, jobs, canceled = [new_worker(60), new_worker(200)], {}, set()
    for _ in range(8):
        forgive_debts(server)
        for tenant in draw.choices(TENANTS, k=6):
            job = generation(draw.choice([2, 30, 150]), first=len(jobs)).model_copy(update={"cache_prompt": False})
            options = {"priority": draw.choice(["interactive", "interactive", "background"]), "attached": True}
            [job_id] = await submit(tenant, job, **options)
            jobs[job_id] = tenant.name, job
        for worker in draw.choices(workers, k=80):
            worker.step()
            info = worker.member.info
            assert len(worker.running) <= info.slots and len(worker.parked) <= info.parking_places
        victim = draw.choice(list(jobs))
        if (await queue.cancel(jobs[victim][0], victim)).status == "canceled":
            canceled.add(victim)
        leaving = workers.pop(draw.randrange(2))
        leaving.member.leave(died=False)
        workers.append(new_worker(leaving.member.info.context_limit))

    for _ in range(200):
        forgive_debts(server)
        sweep_all(server.client)
        for worker in workers:
            worker.run_dry()
        if not (await queue.routes())["fake"].jobs:
            break
    for job_id, (tenant, job) in jobs.items():
        assert job_id in canceled or tokens_of(await log_of(queue, tenant, job_id)) == hashed_tokens(job)
    assert not {key.decode().split(":")[2] for key in server.client.keys(f"{OWN_PREFIX}*")} & ONLY_FOR_UNENDED_JOBS
