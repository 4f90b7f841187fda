"""Parts in Redis: posted only for idle workers, gone as soon as anything else wants those, and never load."""

import subprocess
import sys

import pytest

from bonsaiq.protocol.part import Part
from bonsaiq.queue.crew import Call, Offer
from bonsaiq.queue.errors import JobNotFound
from bonsaiq.queue.keys import OWN_PREFIX
from tests.support.lockstep import LockstepWorker, generation, sweep_all, with_context
from tests.support.redis_server import wait_until

pytestmark = pytest.mark.anyio
PART = Part(line="line", owner="owner", context=500)


class Idler(LockstepWorker):
    def __init__(self, url, *arguments, listens=True):
        super().__init__(url, *arguments)
        self.wakeups = self.client.pubsub()
        if listens:
            self.wakeups.subscribe(f"rq:pubsub:{self.name}")
            wait_until(lambda: self.wakeups.get_message(timeout=1))
        self.offer()

    def offer(self):
        self.member.send({}, offer=Offer(self.name, 0.01))
        return self.member.receive()


@pytest.fixture
async def call(server, submit):
    """Of a worker that runs a job. It gives who can help, and how far each has come."""
    owner = LockstepWorker(server.url)
    (job_id,) = await submit("ann", generation(5, 500))
    owner.exchange()

    def call(*helpers):
        owner.member.send({}, call=Call(job_id, PART, [helper.name for helper in helpers]))
        owner.member.receive()
        return {h.worker: "joined" if h.joined else "invited" if h.part else "idle" for h in owner.member.crew}

    call.owner, call.job_id = owner, job_id
    return call


async def test_a_part_is_an_rq_job_that_is_no_load(server, queue, call):
    helper = Idler(server.url)
    before = await queue.snapshot()
    assert call() == {helper.name: "idle"} and call(helper) == call(helper) == {helper.name: "invited"}
    info = [sys.executable, "-m", "rq.cli", "info", "--url", server.url, "--raw", "--only-queues"]
    assert f"{helper.fingerprint}::parts 1" in subprocess.run(info, capture_output=True, text=True).stdout
    (holding,) = helper.offer()
    assert holding.is_part and helper.member.fetch(holding).job == PART
    sweep_all(server.client)
    assert helper.offer() == [holding] and call(helper) == {helper.name: "joined"}
    after = await queue.snapshot()
    assert [(q.tenant, q.queued, q.held) for q in after.queues] == [(q.tenant, q.queued, q.held) for q in before.queues]
    assert [(w.running, w.helping) for w in after.workers if w.name == helper.name] == [(0, True)]
    assert server.client.zscore(f"{OWN_PREFIX}free:{helper.fingerprint}", helper.name) == 2
    with pytest.raises(JobNotFound):
        await queue.status("ann", holding.job_id)
    assert call() == {helper.name: "idle"} and helper.offer() == []


@pytest.mark.parametrize("priority", ["interactive", "background"])
async def test_any_job_takes_a_partner_away(server, submit, call, priority):
    helper = Idler(server.url)
    call(helper), helper.offer()
    (job_id,) = await submit("bob", generation(5), priority=priority)
    assert [holding.job_id for holding in helper.offer()] == [job_id] and call(helper) == {}


async def test_a_call_on_a_busy_fleet_writes_nothing(server, submit, call):
    helper = Idler(server.url)
    await submit("bob", generation(5))
    helper.offer(), call()
    keys = {key: server.client.dump(key) for key in server.client.scan_iter()}
    assert call(helper) == {} and keys == {key: server.client.dump(key) for key in server.client.scan_iter()}


async def test_only_a_worker_that_listens_and_has_the_context_is_asked(server, call):
    small, deaf = Idler(server.url, with_context(499)), Idler(server.url, listens=False)
    assert call() == {deaf.name: "idle"} and call(small, deaf) == {}


async def test_a_suspended_fleet_shares_nothing(server, call):
    helper = Idler(server.url)
    call(helper), helper.offer()
    server.client.set("rq:suspended", 1)
    assert helper.offer() == [] and call(helper) == {}


async def test_the_first_releases_jobs_are_read_alone(server, call):
    Idler(server.url)
    server.client.hset(f"rq:job:{call.job_id}", "need", 505)
    assert call() == {}


async def test_prompt_tokens_wait_until_they_are_read_and_again_after_a_failover(server, queue, submit):
    async def waiting():
        return sum((await queue.snapshot()).unread_tokens.values())

    worker = LockstepWorker(server.url, slots=1, parking_places=0)
    *_, last = await submit("ann", generation(5, 200), generation(5, 30), generation(5, 7))
    assert await waiting() == 237
    worker.exchange(), worker.step()
    await queue.cancel("ann", last)
    assert await waiting() == 230 - 64
    worker.step(4)
    assert await waiting() == 30
    worker.die()
    assert await waiting() == 230
    worker = LockstepWorker(server.url, slots=1, parking_places=0)
    worker.exchange(), worker.step(4)
    assert await waiting() == 30
    worker.run_dry()
    assert await waiting() == 0 and not server.client.keys("*unread*")
