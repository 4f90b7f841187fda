"""Passwords, TLS and Sentinel, each through a worker and a client."""

import asyncio
import contextlib
import shutil
import subprocess
import threading

import pytest
import redis
from rq.command import send_stop_job_command

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.connection import connect, probe_redis, redact
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import FakeStepper, FakeWorker, hashed_reply, hashed_tokens
from tests.support.lockstep import generation, tokens_of
from tests.support.redis_server import RedisServer, free_port, server_binary, wait_until


def run_job(url, midway=lambda job_id: None, tokens=3):
    """The second half of the reply waits until `midway` has returned."""
    past_midway = threading.Event()

    def reply(generation):
        for position, event in enumerate(hashed_reply(generation)):
            if position == tokens // 2:
                past_midway.wait()
            yield event

    async def run(fingerprint):
        async with QueueClient(url) as queue:
            [job_id], _ = await queue.enqueue(fingerprint, Tenant(), [generation(tokens)])
            events = queue.events("default", job_id)
            first = await anext(events)
            await asyncio.to_thread(midway, job_id)
            past_midway.set()
            return [first, *[entry async for entry in events]]

    with FakeWorker(url, FakeStepper(reply, step_s=0.005)) as worker:
        try:
            return asyncio.run(run(worker.fingerprint))
        finally:
            past_midway.set()


def test_a_password_is_used_and_never_shown():
    port = free_port()
    with RedisServer(options=["--port", port, "--bind", "127.0.0.1", "--requirepass", "s3@cret"]):
        assert tokens_of(run_job(f"redis://:s3%40cret@127.0.0.1:{port}/2")) == hashed_tokens(generation(3))
        for credentials in ("", ":hunter2@"):
            with pytest.raises(BonsaiqError, match=r"(?i)password|auth") as refusal:
                probe_redis(f"redis://{credentials}127.0.0.1:{port}")
            assert "hunter2" not in str(refusal.value)


def test_tls_checks_the_certificate(tmp_path):
    openssl = shutil.which("openssl") or pytest.skip("openssl is not installed")
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    words = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([openssl, *words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    with RedisServer("redis", ["--tls-port", port, "--bind", "127.0.0.1", "--tls-auth-clients", "no", *files]):
        assert run_job(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}")[-1].event.kind == "done"
        with pytest.raises(BonsaiqError, match="certificate"):
            probe_redis(f"rediss://127.0.0.1:{port}")


def test_a_reply_survives_a_sentinel_failover(tmp_path):
    first, second, sentinel_port, unused = (free_port() for _ in range(4))
    common = ["--bind", "127.0.0.1", "--repl-diskless-sync-delay", 0]
    config = tmp_path / "sentinel.conf"
    config.write_text(
        f"port {sentinel_port}\nbind 127.0.0.1\ndir {tmp_path}\nrequirepass watch\n"
        f"sentinel monitor main 127.0.0.1 {first} 1\nsentinel down-after-milliseconds main 500\n"
    )
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(RedisServer("redis", [*common, "--port", first]))
        replica = stack.enter_context(
            RedisServer("redis", [*common, "--port", second, "--replicaof", "127.0.0.1", first])
        )
        wait_until(lambda: replica.client.info()["master_link_status"] == "up", "replication")
        sentinel = stack.enter_context(
            subprocess.Popen([server_binary("redis"), config, "--sentinel"], stdout=subprocess.DEVNULL)
        )
        stack.callback(sentinel.kill)
        url = f"redis+sentinel://127.0.0.1:{unused},127.0.0.1:{sentinel_port}/main/1?sentinel_password=watch"
        wait_until(lambda: probe_redis(url) is None, "the sentinel")
        watcher = redis.Redis("127.0.0.1", sentinel_port, password="watch")
        wait_until(lambda: [found["master-link-status"] for found in watcher.sentinel_slaves("main")] == ["ok"])

        def fail_over(job_id):
            wait_until(lambda: "db1" in replica.client.info() and replica.client.info()["db1"]["keys"] > 15)
            master.stop()

        assert tokens_of(run_job(url, fail_over, tokens=100)) == hashed_tokens(generation(100))
        assert replica.client.info()["role"] == "master"


def test_rqs_stop_command_cancels_a_job(redis_server):
    entries = run_job(redis_server.url, lambda job_id: send_stop_job_command(redis_server.client, job_id), tokens=10**4)
    assert entries[-1].event.code == "canceled"


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:hunter2@example.invalid",
        "redis://:hunter2@example.invalid:port",
        "redis://example.invalid?no_such_option=1&password=hunter2",
        "redis+sentinel://:hunter2@example.invalid",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(BonsaiqError, match="Redis URL") as refusal:
        connect(url)
    assert "hunter2" not in str(refusal.value)


def test_redacting_keeps_the_address():
    assert (
        redact("rediss://user:p@ss@host:1/2?sentinel_password=x&a=b")
        == "rediss://***@host:1/2?sentinel_password=***&a=b"
    )
