"""The first release on the same Redis, as in a rolling upgrade or a rollback. The tests make its writes."""

import msgpack
import pytest

from bonsaiq.protocol.events import Done, Progress, Tokens
from bonsaiq.protocol.record import unpack_fields
from bonsaiq.queue.keys import OWN_PREFIX
from tests.api.harness import Api
from tests.support.fake_worker import FAKE_CARD, hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep_all, tokens_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def server(redis_server):
    return redis_server


def as_released(worker):
    """Leaves the worker listed as that release would have listed it."""
    client, fingerprint = worker.client, worker.fingerprint
    model = msgpack.unpackb(client.hget(f"{OWN_PREFIX}models", fingerprint))
    kept = {name: model[name] for name in ("name", "fingerprint", "family", "context_limit", "seen")}
    client.hset(f"{OWN_PREFIX}models", fingerprint, msgpack.packb(kept))
    client.delete(f"{OWN_PREFIX}ready:{fingerprint}")
    return worker


def upgraded_worker(server):
    return LockstepWorker(server.url, weights="same", format1_weights="1")


async def test_a_new_job_waits_out_of_an_old_workers_reach_and_runs_on_the_first_new_one(server, queue, submit):
    old, job = LockstepWorker(server.url), generation(5, prompt_tokens=64)
    await submit("ann", job)
    old.run_dry()
    as_released(old)
    [job_id] = await submit("ann", job)
    # That release claims a job if `need` fits, or if it is expected for its cached prompt.
    assert FAKE_CARD.context_limit < 2**40 < float(server.client.hget(f"rq:job:{job_id}", "need")) < 2**53
    assert not server.client.exists(f"{OWN_PREFIX}expected:{old.name}")

    new = upgraded_worker(server)
    assert (await queue.routes())["fake"].fingerprint == new.fingerprint
    sweep_all(server.client)
    new.run_dry()
    assert tokens_of(await log_of(queue, "ann", job_id)) == hashed_tokens(job, "same")


def test_an_api_is_not_ready_while_every_worker_is_old(server):
    old = as_released(LockstepWorker(server.url))
    with Api(server.url) as api:
        answer = api.http.get("/readyz")
        assert answer.status_code == 503 and "earlier release" in answer.text
        new = upgraded_worker(server)
        assert api.http.get("/readyz").status_code == 200
        new.die()
        old.die()
        assert api.http.get("/readyz").status_code == 200, "a fleet that is scaled to zero needs a job to wake it"


async def test_a_begun_job_that_moves_leaves_the_list_from_which_the_last_old_worker_claims(server, queue, submit):
    old = LockstepWorker(server.url)
    [job_id] = await submit("ann", generation(9))
    old.step(4)
    old.die()
    server.client.sadd(begun := f"{OWN_PREFIX}begun:{old.fingerprint}", job_id)
    new = upgraded_worker(server)
    sweep_all(server.client)
    assert (await queue.status("ann", job_id)).fingerprint == new.fingerprint
    assert not server.client.exists(begun)


async def test_in_a_rollback_the_last_new_worker_empties_its_queue(server, queue, submit):
    new = upgraded_worker(server)
    ids = await submit("ann", *[generation(3)] * 5, fingerprint=new.fingerprint)
    as_released(LockstepWorker(server.url))
    new.member.register(draining=True)
    new.run_dry()
    assert [(await queue.status("ann", job_id)).status for job_id in ids] == ["finished"] * 5


async def test_upkeep_removes_what_the_old_release_leaves_in_our_indexes(server, queue, submit):
    dead = LockstepWorker(server.url)
    [job_id] = await submit("shop.ann", generation(1))
    await queue.cancel("shop.ann", job_id)
    server.client.zadd(waiting := f"{OWN_PREFIX}waiting:{dead.fingerprint}", {"shop.ann": 0})
    server.client.hdel(f"{OWN_PREFIX}workers", dead.name)
    sweep_all(server.client)
    assert not server.client.exists(waiting, f"{OWN_PREFIX}ready:{dead.fingerprint}")


def test_an_old_api_knows_every_field_of_events_and_workers(server):
    counts = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_ms": 1, "predicted_ms": 1}
    worker = server.client.hget(f"{OWN_PREFIX}workers", LockstepWorker(server.url).name)
    events = Tokens(tokens=(1,), text=""), Progress(processed=1, total=1, elapsed_ms=1), Done(reason="eos", **counts)
    stored = [msgpack.unpackb(worker), *(unpack_fields(event.pack()) for event in events)]
    assert [" ".join(sorted(fields)) for fields in stored] == [
        "context_limit draining host lease_s model name parking_places pid slots",
        "elapsed_ms kind logprobs mirostat_mu text tokens",
        "cached elapsed_ms kind logprobs moved processed total",
        "accepted_draft_tokens cached_tokens completion_tokens draft_tokens kind moved_tokens predicted_ms prompt_ms "
        "prompt_tokens reason stop_word",
    ]
    assert Tokens.unpack(Tokens(tokens=(1,), text="", thought_cut=0).pack()).thought_cut == 0
