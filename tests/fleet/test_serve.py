"""`bonsaiq serve` and `bonsaiq worker` as a user runs them."""

import importlib.metadata
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from rq.suspension import suspend

from bonsaiq.queue.connection import connect
from tests.support.paths import SAPLING
from tests.support.redis_server import RedisServer, free_port, wait_until
from tests.support.service import BONSAIQ, Serve, Worker

REQUEST = {"prompt": "Once", "max_tokens": 8, "seed": 1, "return_tokens": True}


def children(serve, word=""):
    found = []
    for child in psutil.Process(serve.pid).children(recursive=True):
        try:
            if word in " ".join(child.cmdline()):
                found.append(child)
        except psutil.NoSuchProcess:
            continue
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tokens(serve):
    def answer():
        try:
            return serve.http.post("/completion", json=REQUEST).json().get("tokens")
        except httpx.TransportError:
            return None

    return wait_until(answer, "an answer", every_s=0.1)


def assert_nothing_is_left(serve, signum, status):
    family = children(serve)
    serve.signal(signum)
    assert serve.wait() == status
    wait_until(lambda: all(map(is_gone, family)), "every child to be gone")
    assert not Path(serve.redis_url.removeprefix("unix://")).parent.exists()
    assert "Traceback" not in serve.log


def test_the_printed_commands_work_and_dead_children_come_back(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("")
    for name in ("valkey-server", "redis-server"):  # only the packaged server may be used
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    with Serve("--workers", 2, "--lease", 600, "--config", config, environment={"PATH": str(tmp_path)}) as serve:
        curl, rq_info = (
            subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout
            for line in serve.log.splitlines()
            if line.startswith("  ")
        )
        assert curl.endswith("data: [DONE]\n\n")
        assert "1 finished" in rq_info and "2 workers, 1 queues" in rq_info

        expected = tokens(serve)
        with serve.http.stream(
            "POST", "/completion", json=REQUEST | {"max_tokens": 1500, "ignore_eos": True, "stream": True}
        ) as stream:
            lines = stream.iter_lines()
            next(lines)
            for worker in children(serve, " worker "):
                worker.kill()
            assert '"tokens_predicted":1500' in [line for line in lines if line][-1], "long before the lease is over"
        for word in (" api ", "valkey-server"):
            [child] = children(serve, word)
            child.kill()
            wait_until(lambda: is_gone(child))  # noqa: B023
            assert tokens(serve) == expected

        key = subprocess.run([*BONSAIQ, "key", "ann", "--config", config], capture_output=True, check=True).stdout
        serve.signal(signal.SIGHUP)
        wait_until(lambda: serve.http.get("/v1/jobs").status_code == 401, "the API to reload")
        assert serve.http.get("/v1/jobs", headers={"x-api-key": key.strip()}).is_success
        assert key.strip().decode() not in serve.log
        assert_nothing_is_left(serve, signal.SIGINT, 0)


def test_sigterm_lets_an_open_reply_and_a_jobs_stream_finish():
    with Serve() as serve:
        body = REQUEST | {"max_tokens": 1000, "ignore_eos": True}
        job_id = serve.http.post("/v1/jobs", json=body).json()["id"]
        with (
            serve.http.stream("GET", f"/v1/jobs/{job_id}/events") as events,
            serve.http.stream("POST", "/completion", json=body | {"stream": True}) as stream,
        ):
            lines = stream.iter_lines()
            next(lines)
            assert_nothing_is_left(serve, signal.SIGTERM, 0)
            assert '"tokens_predicted":1000' in [line for line in lines if line][-1]
            assert b"event: done" in events.read()


def test_sigterm_gives_a_request_that_is_still_queued_an_error():
    with Serve() as serve, connect(serve.redis_url) as client, ThreadPoolExecutor(1) as pool:
        suspend(client)
        answer = pool.submit(serve.http.post, "/completion", json=REQUEST)
        wait_until(lambda: client.keys("rq:job:*"), "the job to be queued")
        assert_nothing_is_left(serve, signal.SIGTERM, 0)
        assert answer.result().status_code == 503


def test_even_sigkill_leaves_no_process_behind():
    with Serve() as serve:
        assert len(children(serve)) == 4
        assert_nothing_is_left(serve, signal.SIGKILL, -signal.SIGKILL)


def refusal(*words):
    done = subprocess.run([*BONSAIQ, *map(str, words)], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("workers", [1, 2])
def test_what_cannot_start_is_one_line(tmp_path, workers):
    serve = ["serve", "--port", 0, "--workers", workers, "--model"]
    assert "no such file" in refusal(*serve, tmp_path / "missing.gguf")
    assert "are available" in refusal(*serve, SAPLING, "--ctx-size", 2**40)
    assert "missing.toml" in refusal(*serve, SAPLING, "--config", tmp_path / "missing.toml")
    (tmp_path / "broken.jinja").write_text("{{ messages }}{% if %}")
    assert "line 1" in refusal(*serve, SAPLING, "--chat-template", tmp_path / "broken.jinja")
    assert "Redis URL" in refusal("worker", "--model", SAPLING, "--redis-url", "nonsense")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(*serve, SAPLING, "--port", taken.getsockname()[1])


def test_a_worker_refuses_a_second_model():
    assert "one model" in refusal("worker", "--redis-url", "nonsense", "--model", SAPLING, f"--model={SAPLING}")


def test_the_version_names_the_kernels_in_use():
    environment = os.environ | {"BONSAIQ_ISA": "scalar"}
    done = subprocess.run([*BONSAIQ, "--version"], capture_output=True, text=True, check=True, env=environment)
    assert done.stdout == f"bonsaiq {importlib.metadata.version('bonsaiq')} (scalar)\n"


def test_the_address_is_announced_only_once_all_is_ready_and_port_0_keeps_no_queue(tmp_path):
    with Serve("--threads", 1, "--data-dir", tmp_path) as serve:
        assert "http://127.0.0.1" in serve.log and "Listening" not in serve.log
        assert "no job outlives" in serve.log and not any(tmp_path.glob("queue*"))


def test_a_worker_waits_for_redis_serves_metrics_and_sleeps_when_idle():
    port = free_port()
    with RedisServer() as redis:
        redis.stop()
        with Worker(redis.url, "--metrics-port", port, "--threads", 2) as worker:
            worker.wait_for_log("Waiting for Redis")
            redis.start()
            worker.ready()
            metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            assert "bonsaiq_worker_num_requests_running 0.0" in metrics
            assert 'bonsaiq_worker_stage_seconds_total{stage="sampling"}' in metrics
            assert psutil.Process(worker.pid).cpu_percent(interval=1.5) < 5
            redis.client.publish(f"rq:pubsub:{worker.name}", '{"command": "shutdown"}')
            assert worker.wait() == 0
            assert redis.client.smembers("rq:workers") == set()
