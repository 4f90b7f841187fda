"""Leases, fencing, the poison rule, and draining."""

import pytest

from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.keys import OWN_PREFIX
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep, tokens_of

pytestmark = pytest.mark.anyio


def lapse(server, worker):
    server.client.zadd(f"{OWN_PREFIX}leases", {worker.name: 0})


async def test_a_reaped_worker_is_fenced_and_usage_counts_once(server, queue, submit):
    stale, successor = LockstepWorker(server.url), LockstepWorker(server.url)
    job = generation(30, prompt_tokens=100)
    [job_id] = await submit("ann", job)
    stale.step(10)
    lapse(server, stale)
    assert sweep(server.client, connected_s=3599)["reaped"] == [], "a reaper must first be connected for a lease"
    assert sweep(server.client, connected_s=3600)["reaped"] == [stale.name]
    successor.step(6)
    logged = await log_of(queue, "ann", job_id)
    stale.step()
    assert stale.running == [] and await log_of(queue, "ann", job_id) == logged
    successor.run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(job)
    snapshot = await queue.snapshot()
    assert (snapshot.totals["fake"].prompt_tokens, snapshot.totals["fake"].completion_tokens) == (100, 30)
    assert len(snapshot.workers) == 2, "the stale worker lists itself again"


async def test_cached_tokens_are_not_usage_however_long_the_reply_and_wherever_it_ends(server, queue, submit):
    warm, cold = LockstepWorker(server.url), LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(60, prompt_tokens=100))
    warm.exchange()
    warm.stepper.jobs[job_id].unread = 10
    warm.step(30)
    warm.die()
    cold.run_dry()
    totals = (await queue.snapshot()).totals["fake"]
    assert (totals.prompt_tokens, totals.completion_tokens) == (10, 60)


async def test_a_full_redis_refuses_new_jobs_and_works_off_the_old(server, queue, submit):
    first = LockstepWorker(server.url)
    job = generation(8)
    *kept, unwanted = await submit("ann", *[job] * 4)
    first.step(3)
    server.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(Unavailable, match="is full"):
            await submit("ann", job)
        assert (await queue.cancel("ann", unwanted)).status == "canceled"
        first.member.renew()
        first.die()
        sweep(server.client)
        LockstepWorker(server.url).run_dry()
        for job_id in kept:
            assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(job)
    finally:
        server.client.config_set("maxmemory", 0)


async def test_a_call_whose_reply_was_lost_can_be_repeated(server, queue, submit):
    worker = LockstepWorker(server.url)
    ids = await submit("ann", *[generation(5)] * 3)
    for _ in range(14):
        worker.member.send(worker.slots.outbox.unsent)
        worker.member.receive()
        worker.exchange()
        if worker.slots.busy:
            worker.slots.step()
    for job_id in ids:
        assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(generation(5))
    assert (await queue.snapshot()).totals["fake"].completion_tokens == 15


@pytest.mark.parametrize("lost_steps", [5, 30], ids=["in mid-reply", "with its end"])
async def test_writes_lost_in_a_redis_failover_are_made_again(server, queue, submit, lost_steps):
    worker = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(20))
    worker.step(4)
    server.client.save()
    worker.step(lost_steps)
    server.restart()
    assert len(tokens_of(await log_of(queue, "ann", job_id))) == 3
    worker.run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(generation(20))


async def test_a_job_that_kills_three_workers_fails_and_its_neighbour_does_not(server, queue, submit):
    worker = LockstepWorker(server.url)
    poison, innocent = await submit("ann", generation(9), generation(9, first=2))
    for _ in range(2):
        worker.step()
        assert len(worker.running) == 2
        worker.die()
        worker = LockstepWorker(server.url)
    for _ in range(30):
        worker.step()
        if poison in worker.running:
            assert worker.running == [poison]
            worker.die()
            worker = LockstepWorker(server.url)
    assert "Three workers" in (await queue.status("ann", poison)).final.message
    assert tokens_of(await log_of(queue, "ann", innocent)) == hashed_tokens(generation(9, first=2))


async def test_deaths_do_not_count_while_a_job_gets_further(server, queue, submit):
    worker = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(3, prompt_tokens=1000))
    for steps in range(2, 9):
        worker.step(steps)
        worker.die()
        worker = LockstepWorker(server.url)
    worker.run_dry()
    assert (await queue.status("ann", job_id)).status == "finished"


async def test_one_worker_empties_itself_for_a_suspect_and_the_others_go_on(server, queue, submit):
    host, other = LockstepWorker(server.url, slots=3), LockstepWorker(server.url, slots=3)
    for worker in (host, other):
        await submit("ann", generation(10))
        worker.step()
    [suspect] = await submit("ann", generation(10))
    for _ in range(2):
        victim = LockstepWorker(server.url)
        victim.step()
        victim.die()
    [later] = await submit("ann", generation(100))
    host.step()
    other.step()
    assert (len(host.running), later in other.running) == (1, True)
    host.step(11)
    assert host.running == [suspect]


async def test_a_draining_worker_hands_over_only_what_another_can_go_on_with(server, queue, submit):
    first, last = LockstepWorker(server.url), LockstepWorker(server.url)
    [begun] = await submit("ann", generation(30))
    first.step(5)
    first.member.register(draining=True)
    [unstarted] = await submit("ann", generation(30))
    first.step()
    assert first.running == [begun]
    first.exchange("resumable")
    assert first.running == []

    last.member.register(draining=True)
    last.exchange("resumable")
    last.exchange("resumable")
    assert last.running == [begun]
    last.run_dry()
    assert tokens_of(await log_of(queue, "ann", begun)) == hashed_tokens(generation(30))
    assert (await queue.status("ann", unstarted)).status == "queued"
