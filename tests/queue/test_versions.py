"""Which version of a model answers a job: rollouts, restarts and routes."""

import pytest

from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.member import reset_fleet
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import FAKE_CARD, hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep_all, tokens_of, with_context

pytestmark = pytest.mark.anyio

OTHER_TEMPLATE = FAKE_CARD.model_copy(update={"chat_template": "other"})


@pytest.fixture
def server(redis_server):
    return redis_server


def drain(worker):
    worker.member.register(draining=True)
    worker.exchange("resumable")
    while worker.slots.busy:
        worker.slots.step()
        worker.exchange("resumable")
    worker.member.leave(died=False)


async def statuses(queue, tenant, ids):
    return [(await queue.status(tenant, job_id)).status for job_id in ids]


@pytest.mark.parametrize("ending", ["drained", "killed, its lease still running", "reset"])
async def test_after_a_restart_with_other_weights_old_jobs_wait_for_their_own(server, queue, submit, ending):
    old = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(5))
    if ending == "drained":
        drain(old)
    elif ending == "reset":
        reset_fleet(server.client)
    other = LockstepWorker(server.url, weights="2")
    other.member.renew()
    old.die()
    sweep_all(server.client)
    other.run_dry()
    status = await queue.status("ann", job_id)
    assert (status.status, other.stepper.started) == ("queued", []) and "No worker serves" in status.blocked

    drain(other)
    LockstepWorker(server.url).run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(generation(5))


async def test_a_client_that_waits_for_a_replaced_model_is_told_to_ask_again(server, queue, submit):
    drain(LockstepWorker(server.url))
    [waited_for] = await submit("ann", generation(5), attached=True)
    sweep_all(server.client)
    assert (await queue.status("ann", waited_for)).status == "queued", "its worker may come back"
    LockstepWorker(server.url, weights="2")
    sweep_all(server.client)
    final = (await queue.status("ann", waited_for)).final
    assert final.code == "unavailable" and "Send it again" in final.message


@pytest.mark.parametrize("change", ["a rollout of other weights", "a restart with another KV type"])
async def test_unstarted_jobs_that_fit_move_in_their_order(server, queue, submit, change):
    old = LockstepWorker(server.url, slots=1)
    jobs = [generation(9), generation(500), *(generation(1, first=number) for number in range(100))]
    begun, too_large, *moving = await submit("ann", *jobs)
    old.step(3)
    if change.startswith("a rollout"):
        new = LockstepWorker(server.url, with_context(100), weights="2", slots=1)
        old.member.renew()
    old.die()
    if change.startswith("a restart"):
        new = LockstepWorker(server.url, with_context(100), kv_type="f16", slots=1)
    sweep_all(server.client)
    new.run_dry()
    assert [job for _, job in new.stepper.started] == jobs[2:]
    assert await statuses(queue, "ann", [begun, too_large, moving[0]]) == ["queued", "queued", "finished"]


async def test_no_job_moves_to_a_version_that_reads_prompts_differently(server, queue, submit):
    old = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(9))
    new = LockstepWorker(server.url, OTHER_TEMPLATE)
    old.member.renew()
    old.die()
    sweep_all(server.client)
    assert (await queue.status("ann", job_id)).fingerprint == old.fingerprint
    assert (await queue.routes())["fake"].fingerprint == new.fingerprint


async def test_the_last_worker_empties_the_queue_if_the_new_version_cannot(server, queue, submit):
    old = LockstepWorker(server.url, chunk=1000)
    ids = await submit(Tenant(name="ann", tokens_per_minute=1), *[generation(3, prompt_tokens=100)] * 5)
    LockstepWorker(server.url, OTHER_TEMPLATE)
    drain(old)
    assert await statuses(queue, "ann", ids) == ["finished"] * 5


async def test_the_last_worker_finds_the_one_job_that_cannot_move_among_many_that_can(server, queue, submit):
    old = LockstepWorker(server.url)
    for number in range(40):
        await submit(f"early{number}", generation(5))
    *_, large = await submit("late", *[generation(5)] * 40, generation(200))
    LockstepWorker(server.url, with_context(100), weights="2")
    drain(old)
    assert await statuses(queue, "late", [large]) == ["finished"] and len(old.stepper.started) == 1


async def test_a_name_routes_to_its_least_loaded_version_else_to_its_last(server, queue, submit):
    one, two = LockstepWorker(server.url), LockstepWorker(server.url, weights="2")
    LockstepWorker(server.url, FAKE_CARD.model_copy(update={"name": "org/other: model"}))
    assert list(await queue.routes()) == ["fake", "org/other: model"]
    for busy, idle in ((one, two), (two, one)):
        await submit("ann", *[generation(1)] * (1 if busy is one else 2), fingerprint=busy.fingerprint)
        assert (await queue.routes())["fake"].fingerprint == idle.fingerprint
    one.member.leave(died=False)
    two.member.leave(died=False)
    route = (await queue.routes())["fake"]
    assert (route.fingerprint, route.ready) == (two.fingerprint, False)


async def test_a_reply_keeps_its_models_name_when_the_version_is_gone(server, queue, submit):
    old = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(1))
    old.run_dry()
    drain(old)
    LockstepWorker(server.url, weights="2")
    a_minute_passes = (
        "local m = cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1])) m.seen = m.seen - 61 "
        "redis.call('HSET', KEYS[1], ARGV[1], cmsgpack.pack(m))"
    )
    server.client.eval(a_minute_passes, 1, f"{OWN_PREFIX}models", old.fingerprint)
    sweep_all(server.client)
    assert old.fingerprint not in (await queue.snapshot()).models
    assert (await queue.status("ann", job_id)).model == "fake"
