"""What `serve` has accepted outlives it and each of its processes."""

import contextlib
import itertools
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from rq.suspension import resume, suspend

from bonsaiq.api.access.config_file import hash_key
from bonsaiq.queue.connection import connect
from tests.api.batches.calls import await_batch, jsonl, line, rows, start
from tests.fleet.faulty_worker import POISON_SEED, under_serve
from tests.fleet.harness import Client, reply_of, request, take_tokens
from tests.fleet.test_serve import children, is_gone, refusal
from tests.support.paths import SAPLING
from tests.support.redis_server import files_holding, free_port, wait_until
from tests.support.service import Process, Serve

# A stop string is the part of a request that is stored as plain text.
PRIVATE = "qz7kw2vj"


class Machine(Client):
    """One port and one data folder, on which `serve` runs again and again."""

    def __init__(self, folder):
        super().__init__([free_port()])
        self.data = folder / "my data"
        self.options = ["--port", *self.ports, "--data-dir", self.data, "--threads", 1, "--ctx-size", 1024]
        self.environment = under_serve(folder)

    def start(self, *options, **keywords):
        self.serve = self.enter_context(Serve(*self.options, *options, environment=self.environment, **keywords))

    def stop(self, signum):
        self.serve.signal(signum)
        self.serve.wait()
        assert "Traceback" not in self.serve.log

    def child(self, word):
        [child] = children(self.serve, word)
        return child

    def post(self, body, tenant="default"):
        return self.http.post(self.url("/v1/jobs"), json=body, headers={"X-Tenant": tenant})


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def test_jobs_replies_and_debts_outlive_a_kill_and_prompts_do_not_outlive_their_jobs(machine, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[tenants.spender]\ntokens_per_minute = 10\n")
    machine.start("--config", config, "--slots", 1, "--lease", 600)
    body = request(1, stop=[PRIVATE])
    ended = machine.submit(body)
    expected = reply_of(machine.events(ended))
    spending = {"prompt": [5] * 300, "max_tokens": 1}
    wait_until(lambda: machine.post(spending, "spender").status_code == 429, "a debt", every_s=0.2)
    begun, queued = machine.submit(body), machine.submit(body)
    take_tokens(machine.events(begun), 3)
    machine.stop(signal.SIGKILL)
    assert files_holding(machine.data, PRIVATE)
    [folder] = machine.data.glob("queue-v1/*")
    (folder / "temp-rewriteaof-1.aof").write_text(PRIVATE)  # as a kill in mid-rewrite leaves it

    machine.environment["REWRITE_EVERY_S"] = "1"
    machine.start("--config", config)
    machine.child("valkey-server").kill()
    assert [reply_of(machine.events(job_id)) for job_id in (ended, begun, queued)] == [expected] * 3
    assert f"Job {begun} resumes at token" in machine.serve.log
    assert machine.post(spending, "spender").status_code == 429
    wait_until(lambda: not files_holding(machine.data, PRIVATE), "the prompts to leave the files", every_s=0.1)
    machine.stop(signal.SIGTERM)
    assert [path for path in (machine.data, *machine.data.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_a_frozen_worker_is_replaced_and_its_reply_goes_on(machine):
    machine.start("--lease", 1)
    expected = machine.run(request(2))
    events = machine.events(machine.submit(request(2)))
    seen, frozen = take_tokens(events, 3), machine.child(" worker ")
    frozen.suspend()
    machine.serve.wait_for_log("worker .* is frozen", timeout_s=60)
    assert reply_of([*seen, *events]) == expected and is_gone(frozen)


@pytest.mark.slow
def test_a_frozen_api_and_a_frozen_redis_are_replaced_and_the_worker_is_not(machine):
    machine.start("--lease", 1)
    expected = machine.run(request(3))
    worker, job_id = machine.child(" worker "), machine.submit(request(3))
    for word in (" api ", "valkey-server"):
        machine.child(word).suspend()
    machine.serve.wait_for_log(r"(?s)is frozen.*is frozen")
    assert reply_of(machine.events(job_id)) == expected
    assert machine.child(" worker ") == worker


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_jobs_that_a_stop_cuts_off_wait_for_their_own_model(machine, signum):
    machine.start("--drain-timeout", 0.1, "--slots", 1, "--name", "m")
    body = request(4, max_tokens=200, stop=[PRIVATE])
    expected = machine.run(body)
    begun, queued = machine.submit(body), machine.submit(body)
    take_tokens(machine.events(begun), 3)
    machine.stop(signum)

    machine.start("--name", "m", model=SAPLING.parents[1] / "checkpoints/llama3.gguf")
    machine.run({"prompt": "a", "max_tokens": 2})
    for job_id in (begun, queued):
        wait_until(lambda: machine.job(job_id).get("blocked"), "the job to say why it waits")  # noqa: B023
    machine.stop(signum)

    machine.start("--name", "m")
    assert [reply_of(machine.events(job_id)) for job_id in (begun, queued)] == [expected] * 2
    assert files_holding(machine.data, PRIVATE)
    machine.stop(signum)
    assert not files_holding(machine.data, PRIVATE)


@pytest.mark.slow
def test_a_stored_job_that_kills_workers_does_not_keep_serve_from_starting(machine):
    machine.start()
    with connect(machine.serve.redis_url) as client:
        suspend(client)
        poison = machine.submit(request(POISON_SEED))
        machine.child(" worker ").suspend()
        resume(client)
    machine.stop(signal.SIGKILL)
    machine.start()
    [(name, data)] = machine.events(poison)
    assert name == "error" and "Three workers" in data["error"]["message"]
    machine.run(request(5, max_tokens=3))


@pytest.mark.slow
def test_no_job_is_accepted_that_the_disk_had_no_room_for(machine):
    machine.start()
    expected = machine.run(request(6, max_tokens=3))
    with connect(machine.serve.redis_url) as client:
        suspend(client)
        room = client.info()["aof_current_size"] - client.info()["aof_base_size"] + 50_000
    # Our own processes alone get a limit. Each Redis that is started next inherits it from `serve`.
    redis = machine.child("valkey-server")
    for pid in (machine.serve.pid, redis.pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    accepted = []
    while (answer := machine.post(request(6, max_tokens=3))).status_code == 202:
        accepted.append(answer.json()["id"])
    assert answer.status_code == 503 and len(accepted) > 3
    machine.serve.wait_for_log("The Redis server died of .*File size limit")
    machine.stop(signal.SIGKILL)

    machine.start()
    with connect(machine.serve.redis_url) as client:
        resume(client)
    assert [reply_of(machine.events(job_id)) for job_id in accepted] == [expected] * len(accepted)


@pytest.mark.slow
def test_a_folder_in_use_or_damaged_is_one_line(machine):
    machine.start()
    second = ["serve", "--model", SAPLING, *machine.options]
    assert "another `serve`" in refusal(*second, "--host", "127.0.0.2")
    machine.stop(signal.SIGINT)
    [base] = machine.data.rglob("*.rdb")
    base.write_bytes(whole := base.read_bytes()[:1000])
    assert f"Its data is in {base.parents[1]}" in refusal(*second)
    assert base.read_bytes() == whole


@pytest.mark.slow
def test_twenty_kills_under_load_lose_and_change_no_accepted_job(machine):
    draw = random.Random(15)
    bodies = [request(seed, max_tokens=draw.randint(5, 60), logprobs=1) for seed in range(6)]
    machine.start("--slots", 4)
    expected = [machine.run(body) for body in bodies]
    accepted, stop = [], threading.Event()

    def keep_submitting(tenant):
        for index in itertools.cycle(range(len(bodies))):
            with contextlib.suppress(httpx.TransportError):
                if (answer := machine.post(bodies[index], tenant)).status_code == 202:
                    accepted.append((answer.json()["id"], tenant, index))
            if stop.wait(0.15):
                return

    logs = []
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_submitting, tenant) for tenant in ("ann", "bob", "cat")]
        try:
            for kill in range(20):
                time.sleep(draw.uniform(0, 0.6))
                machine.stop(signal.SIGKILL)
                logs.append(machine.serve.log)
                if kill % 4 == 1:  # the next kill comes while it starts
                    words = ("serve", "--model", SAPLING, *machine.options)
                    machine.serve = machine.enter_context(Process(*words, environment=machine.environment))
                    time.sleep(draw.uniform(0.3, 1.2))
                else:
                    machine.start("--slots", 4)
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert len(accepted) > 40 and "".join(logs).count("resumes at token") > 10
    for job_id, tenant, index in accepted:
        assert reply_of(machine.events(job_id, tenant)) == expected[index]


@pytest.mark.slow
def test_a_batch_with_a_bad_line_goes_on_after_a_kill_a_new_key_and_a_stop(machine, tmp_path):
    def start_with(key):
        config = tmp_path / "config.toml"
        config.write_text(f'defaults.max_queued = 16\n[[keys]]\nsha256 = "{hash_key(key)}"\ntenant = "ann"\n')
        machine.start("--config", config)
        http_client = machine.enter_context(openai.DefaultHttpxClient(trust_env=False))
        return openai.OpenAI(base_url=machine.url("/v1"), api_key=key, http_client=http_client)

    def get(path):
        return machine.http.get(machine.url(path), headers={"X-Api-Key": client.api_key}).json()["data"]

    client = start_with("old")
    with connect(machine.serve.redis_url) as redis:
        suspend(redis)
    good = [line(seed, prompt="Once", seed=seed, max_tokens=8, ignore_eos=True) for seed in range(12)]
    batch = start(client, jsonl(b"{oops\n", *good))
    await_batch(client, batch, lambda batch: batch.request_counts.failed and len(get("/v1/jobs")) == 4)
    machine.stop(signal.SIGKILL)

    client = start_with("new")
    with connect(machine.serve.redis_url) as redis:
        resume(redis)
    await_batch(client, batch, lambda batch: batch.request_counts.completed)
    machine.stop(signal.SIGTERM)

    client = start_with("new")
    batch = await_batch(client, batch)
    [error] = rows(client, batch.error_file_id)
    assert (batch.status, error["error"]["message"][:28]) == ("completed", "line 1: it is not valid JSON")
    [used] = get("/v1/usage?by=tenant")
    assert (used["requests"], used["completion_tokens"], batch.usage.output_tokens) == (12, 96, 96)
    for row, each in zip(rows(client, batch.output_file_id), good, strict=True):
        direct = client.post("/completions", body=each["body"], cast_to=object)
        assert (row["custom_id"], row["response"]["body"]["choices"]) == (each["custom_id"], direct["choices"])
