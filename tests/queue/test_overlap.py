"""Short steps run while Redis logs those before, so the answer that the worker adopts is one report behind."""

import random

import pytest

from bonsaiq.worker.fleet import slots
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, tokens_of

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def every_step_is_short(monkeypatch):
    monkeypatch.setattr(slots, "SHORT_STEP_S", 3600)
    monkeypatch.setattr(slots, "REPORT_EVERY_S", 3600)


def overlaps(worker, is_calm=lambda: True):
    """Makes one call, and says how many steps ran during it."""
    before = worker.stepper.steps
    worker.exchange(is_calm=is_calm)
    return worker.stepper.steps - before


async def test_only_a_step_that_follows_a_short_decode_step_overlaps(server, submit, monkeypatch):
    worker = LockstepWorker(server.url)
    await submit("ann", generation(50, prompt_tokens=100))
    worker.exchange()
    for _ in range(2):
        worker.slots.step()
        assert not overlaps(worker), "the prompt was being read"
    worker.slots.step()
    assert overlaps(worker) and overlaps(worker)

    await submit("bob", generation(5))
    assert overlaps(worker) and len(worker.running) == 2
    assert not overlaps(worker), "the newcomer's prompt may take long"

    monkeypatch.setattr(slots, "SHORT_STEP_S", 0)
    for _ in range(3):
        worker.slots.step()
        assert not overlaps(worker)


async def test_a_report_is_sent_once_it_is_full_or_due_or_there_is_news(server, queue, submit, monkeypatch):
    worker = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(50))
    worker.exchange()
    worker.step(2)
    assert overlaps(worker) == slots.MOST_STEPS_PER_REPORT
    assert len(tokens_of(await log_of(queue, "ann", job_id))) == 2
    assert overlaps(worker, is_calm=iter([True, True, False]).__next__) == 2
    assert len(tokens_of(await log_of(queue, "ann", job_id))) == 2 + slots.MOST_STEPS_PER_REPORT

    monkeypatch.setattr(slots, "REPORT_EVERY_S", 0.015)
    worker.stepper.step_s = 0.01
    assert overlaps(worker) == 1, "a second step would end too late"


async def test_a_job_that_ends_meanwhile_is_not_started_again(server, queue, submit):
    worker = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(6))
    worker.turn(12)
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(generation(6))
    assert (await queue.status("ann", job_id)).status == "finished"
    assert len(worker.stepper.started) == 1


async def test_a_token_drawn_after_a_cancel_is_not_logged(server, queue, submit):
    worker = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(50))
    worker.turn(8)
    await queue.cancel("ann", job_id)
    logged = await log_of(queue, "ann", job_id)
    assert overlaps(worker) and worker.running == []
    worker.turn(2)
    assert await log_of(queue, "ann", job_id) == logged and not worker.slots.has_work


@pytest.mark.parametrize("seed", range(3))
async def test_no_token_is_lost_or_doubled_by_parking_or_a_dropped_answer(server, queue, submit, seed):
    draw, worker = random.Random(seed), LockstepWorker(server.url)
    jobs = [(f"tenant{index % 3}", generation(draw.randrange(1, 150), first=index)) for index in range(9)]
    ids = [(await submit(tenant, job))[0] for tenant, job in jobs]
    step = worker.stepper.step

    def step_while_the_link_may_fail():
        if draw.random() < 0.1:
            server.client.script_flush()
        if draw.random() < 0.2:
            worker.member._step_link._connection.disconnect()
        return step()

    worker.stepper.step = step_while_the_link_may_fail
    parked = set()
    worker.turn()
    while worker.slots.has_work:
        worker.turn()
        parked.update(worker.parked)

    for job_id, (tenant, job) in zip(ids, jobs, strict=True):
        assert tokens_of(await log_of(queue, tenant, job_id)) == hashed_tokens(job)
    assert parked and len(worker.stepper.started) == len(jobs)
    assert (await queue.snapshot()).totals["fake"].completion_tokens == sum(job.max_tokens for _, job in jobs)
