"""What lies in Redis: RQ can read it, a forgery runs nothing, and nothing stays behind."""

import os
import pickle
import socket
from datetime import UTC, datetime

import msgpack
import pytest
import rq
from rq.serializers import DefaultSerializer
from rq.suspension import resume, suspend

from bonsaiq.queue.job import ForeignJob, RqJob, RqQueue
from bonsaiq.queue.keys import log_key
from bonsaiq.queue.records import Idempotency, Tenant
from tests.support.lockstep import LockstepWorker, generation, sweep
from tests.support.lua import call_lua
from tests.support.redis_server import wait_until

pytestmark = pytest.mark.anyio

FUNCTION = "bonsaiq.generate"


@pytest.fixture
def worker(server):
    return LockstepWorker(server.url)


def rq_queue(server, worker, tenant="ann"):
    return RqQueue(f"{worker.fingerprint}:{tenant}", server.client)


async def test_rq_reads_the_job_without_pickle(server, submit, worker, monkeypatch):
    monkeypatch.setattr(DefaultSerializer, "loads", pytest.fail)
    monkeypatch.setattr(DefaultSerializer, "dumps", pytest.fail)
    [job_id] = await submit("ann", generation(3))
    [job] = rq_queue(server, worker).jobs
    assert (job.id, job.func_name, job.args, job.is_queued) == (job_id, FUNCTION, [generation(3).pack()], True)
    assert abs((datetime.now(UTC) - job.created_at).total_seconds()) < 60
    with pytest.raises(ForeignJob):
        job.perform()

    worker.step()
    [execution] = job.get_executions()
    assert (job.is_started, execution.worker_name) == (True, worker.name)
    assert rq_queue(server, worker).started_job_registry.get_job_ids() == [job_id]
    worker.run_dry()
    job.refresh()
    assert job.is_finished and job.get_executions() == []
    assert rq_queue(server, worker).finished_job_registry.get_job_ids() == [job_id]


@pytest.mark.parametrize(
    "moment", ["1970-01-01T00:00:00", "2028-02-29T23:59:59", "2100-03-01T00:00:00", "2026-12-31T12:34:56"]
)
def test_dates_are_written_as_rq_writes_them(redis_server, moment):
    seconds = int(datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp())
    assert call_lua(redis_server.client, "lib.rq", "date", seconds, 42) == f"{moment}.000042Z"


@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_rqs_own_cancel_and_delete_free_the_slot(server, queue, submit, worker, action):
    ids = await submit(Tenant(name="ann", max_slots=1), *[generation(9)] * 3)
    worker.step(2)
    for job_id in ids[:2]:
        getattr(RqJob.fetch(job_id, server.client), action)()
    worker.step()
    assert worker.running == ids[2:]
    for job_id in ids[:2]:
        last = [entry async for entry in queue.events("ann", job_id)][-1]
        assert last.event.code == {"cancel": "canceled", "delete": "unavailable"}[action]


async def test_rq_suspend_stops_claims(server, submit, worker):
    suspend(server.client)
    ids = await submit("ann", generation(9))
    worker.step()
    assert worker.running == []
    resume(server.client)
    worker.step()
    assert worker.running == ids


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


async def test_a_forged_job_is_failed_and_runs_nothing(server, queue, submit, worker, tmp_path):
    trace = tmp_path / "ran"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        webhook = f'[{{"url": "http://127.0.0.1:{listener.getsockname()[1]}/", "job_status": "failed"}}]'
        packed = generation(1).pack()
        forgeries = [
            {"data": msgpack.packb(["os.mkdir", None, [str(trace)], {}])},
            {"data": msgpack.packb(["os.mkdir", None, [packed], {}])},
            {"data": msgpack.packb([FUNCTION, "instance", [packed], {}])},
            {"data": msgpack.packb([FUNCTION, None, [packed], {"more": 1}])},
            {"data": msgpack.packb([FUNCTION, None, [msgpack.packb([1, {"prompt": "text"}])], {}])},
            {"data": pickle.dumps(MakesFolder(trace))},
            {"meta": pickle.dumps(MakesFolder(trace))},
            {"success_callback_name": "os.abort"},
            {"failure_callback_name": "os.abort"},
            {"stopped_callback_name": "os.abort"},
            {"webhooks": webhook},
            {"timeout": "soon", "context": "nan", "tokens": "-1", "result_ttl": "1e99", "deaths": "x"},
            {"created_at": "yesterday"},
        ]
        ids = await submit("ann", *[generation(1)] * (len(forgeries) + 2))
        for job_id, fields in zip(ids, forgeries, strict=False):
            server.client.hset(RqJob.key_for(job_id), mapping=fields)
        server.client.xadd(log_key(ids[-2]), {"e": b"junk"}, id="0-9")
        stock = rq.Queue(f"{worker.fingerprint}:eve", server.client).enqueue("os.mkdir", str(trace))
        server.client.set(RqJob.key_for("text"), "not a hash")
        server.client.lpush(rq_queue(server, worker).key, "text", "missing", b"\xff \n")
        sweep(server.client)
        worker.run_dry()

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not trace.exists()
    for tenant, job_id in [*(("ann", job_id) for job_id in ids[:-1]), ("eve", stock.id)]:
        assert "not queued by bonsaiq" in (await queue.status(tenant, job_id)).final.message
    assert (await queue.status("ann", ids[-1])).status == "finished"
    assert len(worker.stepper.started) == 1


async def test_the_prompt_goes_when_the_job_ends_and_the_rest_after_its_lifetime(server, queue, submit, worker):
    sweep(server.client)
    worker.step()
    before = set(server.client.keys())
    options = {"result_ttl_s": 1, "idempotency": Idempotency("key", b""), "attached": True}
    ids = await submit("ann", generation(40), generation(40), generation(40), **options)
    await submit("ann", generation(2), result_ttl_s=1, priority="background")
    worker.step(35)
    await submit(Tenant(name="bob", tokens_per_minute=6000, max_slots=1), generation(5), result_ttl_s=1)
    worker.step(2)
    assert worker.parked
    worker.die()
    await queue.cancel("ann", ids[2])
    worker.run_dry()
    assert [server.client.hget(RqJob.key_for(job_id), "data") for job_id in ids] == [b""] * 3

    def left():
        sweep(server.client)
        return {key.split(b":")[2] for key in set(server.client.keys()) - before}

    # What stays belongs to the model, the ledger or a live process.
    wait_until(lambda: left() <= {b"totals", b"counters", b"clients", b"usage"}, "the keys to go", every_s=0.1)
    assert all(server.client.hkeys(key) == [b"*"] for key in server.client.keys("*:counters:*"))
    assert server.client.scard("rq:queues") == 1
