"""Erasing a reply, revoking a key, and what a restart or `rq empty` leaves."""

import pytest

from bonsaiq.queue.errors import IdempotencyConflict, JobNotFound
from bonsaiq.queue.job import RqQueue
from bonsaiq.queue.keys import OWN_PREFIX, attachment_key, log_key
from bonsaiq.queue.member import reset_fleet
from bonsaiq.queue.records import Idempotency, Tenant
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep, tokens_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def worker(server):
    return LockstepWorker(server.url, chunk=4096)


def traces_of(client, job_id):
    """The keys that name the job's request, or hold its name, but for the timer that ends its tenant's usage."""
    client.config_set("rdbcompression", "no")
    keys = set(client.scan_iter()) - {f"{OWN_PREFIX}due".encode()}
    return [key for key in keys if job_id[:-4].encode() in key + (client.dump(key) or b"")]


@pytest.mark.parametrize("steps", [0, 3, 20], ids=["queued", "running", "finished"])
async def test_nothing_of_an_erased_job_is_left(server, queue, submit, worker, steps):
    options = {"idempotency": Idempotency("key", b""), "attached": True, "store": False, "key_id": "abc"}
    [job_id] = await submit("ann", generation(9, prompt_tokens=3000), **options)
    worker.step(steps)
    await queue.attach("ann", job_id, b"items")
    assert await queue.erase("bob", job_id) is None and traces_of(server.client, job_id)

    assert (await queue.erase("ann", job_id)).status == ("finished" if steps == 20 else "canceled")
    worker.step(2)
    assert traces_of(server.client, job_id) == [] and worker.running == []
    assert await queue.erase("ann", job_id) is None


async def test_an_unstored_reply_goes_with_the_api_that_did_not_erase_it(server, queue, submit, worker):
    [stored] = await submit("ann", generation(1), attached=True)
    unstored = await submit("ann", *[generation(1)] * 100, generation(500), attached=True, store=False)
    worker.step(60)
    [client] = server.client.zrange(f"{OWN_PREFIX}clients", 0, -1)
    while True:
        server.client.zadd(f"{OWN_PREFIX}clients", {client: 0}, xx=True)
        if not sweep(server.client, connected_s=60)["unfinished"] and not server.client.exists(f"{OWN_PREFIX}clients"):
            break
    assert [(job.id, job.status) for job in (await queue.jobs("ann")).jobs] == [(stored, "finished")]
    assert traces_of(server.client, unstored[0]) == []


async def test_an_attachment_is_its_tenants_and_lives_as_long_as_the_reply(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(1), result_ttl_s=5000)
    worker.run_dry()
    for tenant, data in (("ann", b"\xff items"), ("bob", b"forged")):
        await queue.attach(tenant, job_id, data)
    assert await queue.attachment("ann", job_id) == b"\xff items"
    lifetimes = [server.client.ttl(key) for key in (attachment_key("ann", job_id), log_key(job_id))]
    assert lifetimes[0] == pytest.approx(lifetimes[1], abs=30)
    with pytest.raises(JobNotFound):
        await queue.attachment("bob", job_id)


async def test_revoking_a_key_cancels_its_jobs_in_every_tenant_and_no_others(queue, submit, worker):
    await submit("ann", generation(1), key_id="old")
    worker.run_dry()
    await submit("ann", *[generation(50)] * 90, key_id="old")
    [users] = await submit("ann.user", generation(50), key_id="old", priority="background")
    await submit("ann", generation(50), key_id="new")
    worker.step(3)
    assert [await queue.cancel_key("old") for _ in range(2)] == [91, 0]
    worker.run_dry()
    statuses = [job.status for job in (await queue.jobs("ann", limit=100)).jobs]
    assert statuses == ["finished", *["canceled"] * 90, "finished"]
    assert "revoked" in (await queue.status("ann.user", users)).final.message


async def test_an_idempotency_key_is_free_again_after_rq_empty(server, queue, worker):
    async def send(body):
        key = Idempotency("key", body)
        return await queue.enqueue(worker.fingerprint, Tenant(name="ann"), [generation(1)], idempotency=key)

    await send(b"first")
    RqQueue(f"{worker.fingerprint}:ann", server.client).empty()
    again = await send(b"first")
    assert again.created and (await queue.status("ann", again.job_ids[0])).status == "queued"
    with pytest.raises(IdempotencyConflict):
        await send(b"second")


async def test_a_reset_frees_jobs_without_blame_and_routes_to_no_old_model(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(30))
    waiting = await submit("bob", *[generation(30)] * 50, attached=True)
    for _ in range(4):
        worker.exchange()
        reset_fleet(server.client)
        assert await queue.routes() == {}
        worker = LockstepWorker(server.url)
    worker.run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(generation(30))
    assert [job.status for job in (await queue.jobs("bob", limit=99)).jobs] == ["canceled"] * len(waiting)


async def test_the_mark_that_a_fleet_had_keys_is_kept_until_it_is_cleared(queue):
    assert not await queue.had_keys(["a"])
    for had_keys in (True, False):
        await queue.set_had_keys(["a", "b"], had_keys)
        assert (await queue.had_keys(["c", "b"]), await queue.had_keys(["c"])) == (had_keys, False)
