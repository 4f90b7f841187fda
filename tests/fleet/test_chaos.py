"""Seeded runs of many faults at once. The seed fixes the jobs and the faults, though not where each one lands."""

import contextlib
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bonsaiq.queue.scripts import run_script
from tests.fleet.harness import LEASE_S, Fleet, reply_of, request
from tests.support.redis_server import wait_until

TENANTS = ("ann", "bob", "cat")
# Only computed prompt tokens are charged, so only tenants without the cache have a total that is known beforehand.
CACHING_TENANT = "cat"


def store_folder():
    return Path(os.environ["BONSAIQ_DATA_DIR"], "prompts-v1")


class Saboteur:
    def __init__(self, fleet, draw, workers):
        self.fleet, self.draw = fleet, draw
        self.workers = fleet.start_workers(workers, step_s=0.02)
        self.thaws = []

    def _busy_worker(self):
        """The index of one that is in mid-reply, if one soon is."""

        def in_mid_reply():
            client = self.fleet.redis.client
            for key in client.keys("*:held:*"):
                for job_id in client.hkeys(key):
                    tokens, prompt, need = client.hmget(b"rq:job:" + job_id, "tokens", "prompt_tokens", "context")
                    if 0 < int(tokens or 0) < int(need) - int(prompt) - 10:
                        return [index for index, worker in enumerate(self.workers) if worker.name in key.decode()]
            return None

        try:
            return wait_until(in_mid_reply, timeout_s=2 * LEASE_S)[0]
        except TimeoutError:
            return 0

    def kill_worker(self):
        index = self._busy_worker()
        self.workers[index].signal(signal.SIGKILL)
        self.workers[index] = self.fleet.start_worker(step_s=0.02).ready()

    def freeze_worker(self):
        worker = self.workers[self._busy_worker()]
        worker.signal(signal.SIGSTOP)
        self.thaws.append(threading.Timer(self.draw.choice([0.3, 1.2, 2.5]) * LEASE_S, worker.signal, [signal.SIGCONT]))
        self.thaws[-1].start()

    def restart_api(self):
        index = self.draw.randrange(len(self.fleet.apis))
        self.fleet.apis[index].signal(signal.SIGKILL)
        self.fleet.apis[index].wait()
        self.fleet.apis[index] = self.fleet.start_api(self.fleet.ports[index])
        self.fleet.apis[index].wait_for_log("Listening")

    def drop_connections(self):
        self.fleet.redis.drop_connections()

    def restart_redis(self):
        self.fleet.redis.restart()

    def harm_store(self):
        """Cuts, alters or deletes a part of its objects, or now and then deletes it whole."""
        store = store_folder()
        if self.draw.random() < 0.02:
            shutil.rmtree(store, ignore_errors=True)
        pick = random.Random(self.draw.random())
        for path in [Path(folder, name) for folder, _, names in os.walk(store) for name in names]:
            with contextlib.suppress(FileNotFoundError):
                data = path.read_bytes()
                if (harm := pick.random()) < 0.01:
                    path.unlink()
                elif harm < 0.2:
                    path.write_bytes(data[:-1] if harm < 0.1 else data[::-1])


def make_jobs(draw, count):
    jobs = []
    for seed in range(count):
        body = request(
            seed, draw.randint(20, 80), logprobs=1, priority=draw.choice(["interactive"] * 4 + ["background"])
        )
        body["prompt"] *= draw.choice([1, 1, 30])
        if draw.random() < 0.3:
            body |= {"grammar": "", "ignore_eos": True, "stop": ["e the"]}
        tenant = draw.choice(TENANTS)
        jobs.append((body | {"cache_prompt": tenant == CACHING_TENANT}, tenant))
    return jobs


@pytest.mark.parametrize(
    ("kind", "seed", "job_count", "fault_count"),
    [("redis", 1, 20, 5), pytest.param("valkey", 2, 200, 50, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
)
def test_every_job_ends_as_in_an_undisturbed_run(kind, seed, job_count, fault_count):
    draw = random.Random(seed)
    jobs = make_jobs(draw, job_count)
    with Fleet(kind, durable=True, apis=2) as fleet, ThreadPoolExecutor(job_count) as pool:
        calm = fleet.start_worker("--slots", 8, step_s=0).ready()
        witness = request(0, prompt="A stored prompt. " * 40)
        witness_reply = fleet.run(witness)
        witness_pages = wait_until(lambda: list(store_folder().glob("*/64/*.kv")))
        expected = list(ThreadPoolExecutor(8).map(lambda job: fleet.run(*job), jobs))
        calm.signal(signal.SIGTERM)
        assert calm.wait() == 0

        saboteur = Saboteur(fleet, draw, workers=2)
        # Whether a job meets the later harm is up to timing. This one must, since no worker has it in memory.
        for page in witness_pages:
            page.write_bytes(page.read_bytes()[::-1])
        assert fleet.run(witness) == witness_reply
        wait_until(lambda: any("is damaged, and is computed again" in worker.log for worker in saboteur.workers))
        kinds = ["kill_worker", "freeze_worker", "restart_api", "drop_connections", "restart_redis"]
        faults = draw.sample(kinds * (fault_count // 5), fault_count)

        def run(index):
            body, tenant = jobs[index]
            job_id = fleet.submit(body, tenant)
            return job_id, reply_of(fleet.events(job_id, tenant, replica=index))

        futures, in_flight = [], Counter()
        for fault in faults:
            futures += [pool.submit(run, len(futures) + offset) for offset in range(job_count // fault_count)]
            time.sleep(draw.uniform(0.15, 0.5))
            in_flight[fault] += not all(future.done() for future in futures)
            saboteur.harm_store()
            getattr(saboteur, fault)()

        for future, reply, (_, tenant) in zip(futures, expected, jobs, strict=True):
            job_id, streamed = future.result()
            assert streamed == reply
            assert fleet.job(job_id, tenant)["tokens"] == [token for event in reply[0] for token in event["tokens"]]
        for thaw in saboteur.thaws:
            thaw.cancel()
        loads = run_script(fleet.redis.client, "loads", cursors={"tenants": "0"})
        charged = {tenant["name"]: tenant for tenant in loads["tenants"]}
        for name in TENANTS:
            usages = [reply[2] for reply, (_, tenant) in zip(expected, jobs, strict=True) if tenant == name]
            prompt_tokens, completion_tokens = (2 * sum(column) for column in zip(*usages, strict=True))
            assert charged[name]["completion_tokens"] == completion_tokens
            assert charged[name]["prompt_tokens"] <= prompt_tokens
            assert charged[name]["prompt_tokens"] == prompt_tokens or name == CACHING_TENANT
        assert in_flight.total() >= 0.8 * fault_count, "the faults must land while jobs are under way"
        resumes = sum(process.log.count("resumes at token") for process in fleet.processes)
        assert resumes >= fault_count // 5
        lost = sum(process.log.count("is computed again") for process in fleet.processes)
        print(f"{job_count} jobs, {dict(in_flight)}, {resumes} replies resumed, {lost} stored objects lost")
        fleet.assert_clean_logs()
