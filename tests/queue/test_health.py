"""A Redis that is demoted, full, out of disk or stingy with rights."""

import asyncio
import logging
import re
import resource
import signal
import socket

import pytest

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.connection import probe_redis
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.health import ACL_RULE, COMMANDS, Fault
from bonsaiq.queue.records import Tenant
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from tests.queue.test_connection import run_job
from tests.support.fake_worker import FakeWorker, hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, tokens_of
from tests.support.paths import ROOT
from tests.support.redis_server import RedisServer, free_port, wait_until

pytestmark = pytest.mark.anyio
KINDS = pytest.mark.parametrize("kind", ["valkey", pytest.param("redis", marks=pytest.mark.slow)])


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def reply(queue, worker):
    [job_id], _ = await queue.enqueue(worker.fingerprint, Tenant(), [generation(3)])
    return tokens_of([entry async for entry in queue.events("default", job_id)])


def as_user(server, rule):
    server.client.execute_command("ACL", "SETUSER", "ann", "reset", "resetchannels", "on", ">hunter2", *rule.split())
    return server.url.replace("//", "//ann:hunter2@")


@KINDS
def test_a_reply_survives_a_failover_that_leaves_connections_open(kind, tmp_path):
    """The link stands for a managed server's DNS name. The old primary stays up, and hears nothing more."""
    port, address = free_port(), tmp_path / "primary"
    with (
        RedisServer(kind, ["--port", port, "--bind", "127.0.0.1", "--repl-diskless-sync-delay", 0]) as old,
        RedisServer(kind, ["--replicaof", "127.0.0.1", port]) as new,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        wait_until(lambda: new.client.info()["master_link_status"] == "up", "replication")
        address.symlink_to(old.folder / "redis.sock")

        def fail_over(job_id):
            wait_until(lambda: new.client.keys(f"*log:{job_id}"), "the job to be replicated")
            old.client.replicaof(*silent.getsockname())
            new.client.replicaof("NO", "ONE")
            address.unlink()
            address.symlink_to(new.folder / "redis.sock")
            wait_until(lambda: len(old.client.client_list("pubsub")) == 0, "the subscriptions to move")

        assert tokens_of(run_job(f"unix://{address}", fail_over, tokens=40)) == hashed_tokens(generation(40))
        assert "read only" in str(probe_redis(old.url))


async def test_a_full_redis_is_seen_and_logged_though_nobody_asks(server, queue, caplog):
    caplog.set_level(logging.INFO)
    server.client.config_set("maxmemory", 1)
    await until(lambda: "is full" in caplog.text)
    assert await queue.fault() is Fault.OUT_OF_MEMORY
    assert probe_redis(server.url) is None, "a worker must start, to work the jobs off"
    server.client.config_set("maxmemory", 0)
    assert await queue.fault() is None
    assert (caplog.text.count("is full"), caplog.text.count("takes jobs again")) == (1, 1)


@KINDS
async def test_a_full_disk_is_seen_by_api_and_worker_until_there_is_room(kind, caplog):
    metrics = WorkerMetrics()
    # Only our own server runs out of room. Unless it ignores this signal, it would die of that.
    ignoring = ["/bin/sh", "-c", f'trap "" {signal.SIGXFSZ.value}; exec "$@"', "sh"]
    with RedisServer(kind, ["--appendonly", "yes", "--appendfsync", "no"], wrapper=ignoring) as server:
        async with QueueClient(server.url) as queue:
            with FakeWorker(server.url, metrics=metrics) as worker:
                resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
                await until(lambda: "cannot write to its disk" in caplog.text and metrics.state() == "connecting")
                assert await queue.fault() is Fault.DISK_FAILING
                with pytest.raises(Unavailable, match="disk"):
                    await reply(queue, worker)
                resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
                await until(lambda: metrics.state() == "serving")
                assert await reply(queue, worker) == hashed_tokens(generation(3))


async def test_asking_writes_nothing(server):
    assert await QueueClient(server.url).fault() is None and probe_redis(server.url) is None
    assert server.client.info()["rdb_changes_since_last_save"] == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("resetchannels", "lacks &rq:*;"),
        ("resetkeys ~rq:bq1:*", "lacks ~rq:*;"),
        ("-xadd -zrem", "lacks +xadd +zrem;"),
        ("-@scripting", "lacks +eval +evalsha;"),
        ("-info", "'info'"),
        ("-@transaction", "'multi'"),
    ],
)
def test_a_missing_right_is_named_at_the_start(redis_server, change, named):
    with pytest.raises(BonsaiqError, match=re.escape(named)) as refusal:
        probe_redis(as_user(redis_server, f"{ACL_RULE} {change}"))
    assert ACL_RULE in str(refusal.value) and "hunter2" not in str(refusal.value)
    assert redis_server.client.dbsize() == 0


async def test_the_documented_rights_suffice_and_losing_one_is_an_outage(server):
    assert ACL_RULE in (ROOT / "docs/commands.md").read_text()
    with pytest.raises(BonsaiqError, match=r"lacks &rq:\* \+xadd;"):
        probe_redis(as_user(server, f"{ACL_RULE} resetchannels -xadd"))
    url = as_user(server, ACL_RULE)
    assert probe_redis(url) is None
    async with QueueClient(url) as queue:
        with FakeWorker(url) as worker:
            assert await reply(queue, worker) == hashed_tokens(generation(3))
            for change in ("resetchannels", "resetkeys", "-@scripting"):
                as_user(server, f"{ACL_RULE} {change}")
                assert await queue.fault() is Fault.DENIED
            with pytest.raises(Unavailable, match="right"):
                await reply(queue, worker)
            as_user(server, ACL_RULE)
            assert await reply(queue, worker) == hashed_tokens(generation(3))


async def test_without_channels_no_job_is_taken_and_none_is_left_half_ended(server):
    async with QueueClient(url := as_user(server, ACL_RULE)) as queue:
        worker = LockstepWorker(url)
        [job_id], _ = await queue.enqueue(worker.fingerprint, Tenant(), [generation(9)])
        worker.step(3)
        server.client.execute_command("ACL", "SETUSER", "ann", "resetchannels")
        with pytest.raises(Unavailable, match="right"):
            await queue.enqueue(worker.fingerprint, Tenant(), [generation(9)])
        worker.run_dry()
        assert [job.id for job in (await queue.jobs("default")).jobs] == [job_id]
        assert tokens_of(await log_of(queue, "default", job_id)) == hashed_tokens(generation(9))


def test_rights_are_checked_for_every_command_of_the_scripts(redis_server):
    arities = {name.upper(): about["arity"] for name, about in redis_server.client.command().items()}
    scripts = "".join(path.read_text() for path in (ROOT / "bonsaiq/queue/lua").rglob("*.lua"))
    checked = {name: count for count, names in COMMANDS.items() for name in names.split()}
    used = set(re.findall(r"'([A-Z]+)'", scripts)) & set(arities)
    assert "XADD" in used and used <= set(checked), "add the command to health.COMMANDS"
    assert checked == {name: abs(arities[name]) - 1 for name in checked}
