"""Enqueueing, limits, describing and cancelling."""

import asyncio
import functools

import pytest

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue import client
from bonsaiq.queue.errors import IdempotencyConflict, JobNotFound, OverLimit, Unavailable
from bonsaiq.queue.records import Idempotency, ModelTotals, Tenant
from tests.support.fake_worker import FAKE_CARD, hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep, tokens_of
from tests.support.redis_server import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def worker(server):
    return LockstepWorker(server.url)


async def test_a_job_runs_and_is_described(queue, submit, worker):
    assert await queue.card((await queue.routes())["fake"]) == FAKE_CARD
    [job_id] = await submit("ann", generation(700, prompt_tokens=200))
    worker.step(3)
    status = await queue.status("ann", job_id)
    assert (status.status, status.progress.processed, status.place) == ("running", 128, None)

    worker.run_dry()
    entries = await log_of(queue, "ann", job_id)
    assert tokens_of(entries) == hashed_tokens(generation(700, prompt_tokens=200))
    assert [entry.id for entry in (*entries[:6], entries[-1])] == ["0-1", "0-2", "0-3", "0-4", "1-1", "2-1", "700-2"]
    status = await queue.status("ann", job_id)
    assert (status.status, status.worker, status.model) == ("finished", worker.name, "fake")
    assert (status.final, status.completion_tokens) == (entries[-1].event, 700)
    snapshot = await queue.snapshot()
    assert [(ann.prompt_tokens, ann.completion_tokens) for ann in snapshot.tenants] == [(200, 700)]
    assert snapshot.totals == {"fake": ModelTotals(prompt_tokens=200, completion_tokens=700, finished=1)}


async def test_jobs_are_listed_newest_first_with_their_places(queue, submit, worker):
    ids = await submit("ann", *[generation(1)] * 5)
    await submit("bob", generation(1))
    pages = [await queue.jobs("ann", limit=2)]
    while pages[-1].cursor:
        pages.append(await queue.jobs("ann", limit=2, cursor=pages[-1].cursor))
    assert [len(page.jobs) for page in pages] == [2, 2, 1]
    assert [(job.place, job.id) for page in pages for job in page.jobs] == list(enumerate(ids))[::-1]
    with pytest.raises(InvalidRequest, match="cursor"):
        await queue.jobs("ann", cursor="(1")


async def test_one_tenant_cannot_see_or_cancel_anothers_job(queue, submit, worker):
    [job_id] = await submit("ann", generation(1))
    for call in (queue.status, queue.cancel, functools.partial(log_of, queue)):
        with pytest.raises(JobNotFound):
            await call("bob", job_id)
    follower = asyncio.ensure_future(anext(queue.events("bob", job_id)))
    await asyncio.sleep(0)
    worker.run_dry()
    assert (await follower).event.code == "unavailable"
    assert (await queue.status("ann", job_id)).status == "finished"


async def test_a_cancel_frees_the_slot_within_one_step(queue, submit, worker):
    first, second, third, fourth = await submit("ann", *[generation(100)] * 4)
    worker.step(5)
    assert (await queue.cancel("ann", third)).status == "canceled"
    cancelled = await queue.cancel("ann", first)
    worker.step()
    assert sorted(worker.running) == sorted(worker.stepper.jobs) == sorted([second, fourth])
    entries = await log_of(queue, "ann", first)
    assert (len(tokens_of(entries)), entries[-1].event.code) == (4, "canceled")
    assert await queue.cancel("ann", first) == cancelled


async def test_the_queue_cap_refuses_a_request_whole(queue, submit, worker):
    ann = Tenant(name="ann", max_queued=3)
    await submit(ann, generation(1), generation(1))
    with pytest.raises(OverLimit, match="at most 3"):
        await submit(ann, generation(1), generation(1))
    with pytest.raises(InvalidRequest, match="4 choices"):
        await submit(ann, *[generation(1)] * 4)
    assert len((await queue.jobs("ann")).jobs) == 2
    await submit(ann, generation(1), generation(1), priority="background")


async def test_a_tenant_over_its_token_rate_is_refused_and_its_queue_waits(server, queue, submit):
    worker = LockstepWorker(server.url, slots=1, chunk=10_000)
    ann = Tenant(name="ann", tokens_per_minute=6000)
    _, second = await submit(ann, generation(1, prompt_tokens=6080), generation(1))
    worker.run_dry()
    with pytest.raises(OverLimit, match="6000 tokens a minute") as refusal:
        await submit(ann, generation(1))
    assert refusal.value.retry_after_s == 1
    assert (await queue.status("ann", second)).status == "queued"
    wait_until(lambda: (sweep(server.client), worker.step(), worker.running)[-1], "the rate to allow it")
    await submit(ann, generation(1))


async def test_tenants_are_capped_in_number(submit, worker, monkeypatch):
    monkeypatch.setattr(client, "MAX_TENANTS", 2)
    for name in ("ann", "bob", "ann"):
        await submit(name, generation(1))
    with pytest.raises(OverLimit, match="2 tenants"):
        await submit("cat", generation(1))


async def test_an_idempotency_key_names_one_request_of_one_tenant(queue, worker):
    async def send(tenant, body):
        key = Idempotency("k \n*", body)
        return await queue.enqueue(worker.fingerprint, Tenant(name=tenant), [generation(1)] * 2, idempotency=key)

    racing = await asyncio.gather(*[send("ann", b"same") for _ in range(5)])
    assert sum(accepted.created for accepted in racing) == 1
    worker.run_dry()
    assert {tuple(accepted.job_ids) for accepted in racing} == {tuple((await send("ann", b"same")).job_ids)}
    with pytest.raises(IdempotencyConflict):
        await send("ann", b"other")
    assert (await send("bob", b"other")).created


async def test_deadlines_end_queued_and_running_jobs(server, queue, submit):
    worker = LockstepWorker(server.url, slots=1)
    ids = await submit("ann", generation(9), generation(9), generation(FAKE_CARD.context_limit), deadline_s=0.5)
    worker.step()
    finals = [[entry async for entry in queue.events("ann", job_id)][-1].event for job_id in ids]
    assert [final.code for final in finals] == ["deadline", "deadline", "unavailable"]
    worker.step()
    assert worker.stepper.jobs == {}


async def test_jobs_attached_to_a_dead_api_are_cancelled(server, queue, submit, worker):
    [attached] = await submit("ann", generation(9), attached=True)
    [detached] = await submit("ann", generation(9))
    [clients] = server.client.keys("*:clients")
    server.client.zadd(clients, {server.client.zrange(clients, 0, 0)[0]: 0})
    sweep(server.client, connected_s=60)
    assert [(await queue.status("ann", job)).status for job in (attached, detached)] == ["canceled", "queued"]


async def test_an_unknown_model_and_a_dead_redis_are_unavailable(server, queue, submit):
    with pytest.raises(Unavailable, match="No worker has published"):
        await submit("ann", generation(1))
    assert await queue.fault() is None
    server.stop()
    assert await queue.fault() == "unreachable"
