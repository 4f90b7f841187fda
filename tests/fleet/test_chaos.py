"""Seeded runs of many faults at once. The seed fixes the jobs and the faults, though not where each one lands."""

import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.scripts import run_script
from tests.fleet.harness import Fleet, reply_of, request
from tests.fleet.saboteur import Saboteur, store_folder
from tests.support.redis_server import wait_until

TENANTS = ("ann", "bob", "cat")
# Only computed prompt tokens are charged, so only tenants without the cache have a total that is known beforehand.
CACHING_TENANT = "cat"
FAULTS = ["kill_worker", "freeze_worker", "restart_api", "drop_connections", "restart_redis"]
# Each of these waits for a split prefill, and strikes in the middle of it.
SPLIT_FAULTS = [
    *("kill partner", "freeze partner", "drain partner", "cut_off partner", "kill owner", "freeze owner"),
    *("cancel job", "park job", "restart_redis fleet", "fill_redis fleet"),
]


def make_job(draw, seed, repeats, priority):
    body = request(seed, draw.randint(20, 80), logprobs=1, priority=priority)
    body["prompt"] *= repeats
    if draw.random() < 0.3:
        body |= {"grammar": "", "ignore_eos": True, "stop": ["e the"]}
    tenant = draw.choice(TENANTS)
    return body | {"cache_prompt": tenant == CACHING_TENANT}, tenant


class Customers:
    """Runs jobs, and adds up what their replies say that they used."""

    def __init__(self, fleet, pool):
        self.fleet, self.pool = fleet, pool
        self._usages = []

    def follow(self, job_id, tenant, replica=0):
        events = list(self.fleet.events(job_id, tenant, replica))
        reply = reply_of(events)
        self._usages.append((tenant, events[-1][1]["usage"]))
        assert self.fleet.job(job_id, tenant)["tokens"] == [token for event in reply[0] for token in event["tokens"]]
        return reply

    def run(self, body, tenant="default", replica=0):
        return self.follow(self.fleet.submit(body, tenant), tenant, replica)

    def cancel(self, job_id, tenant):
        self._usages.append((tenant, self.fleet.call("DELETE", f"/v1/jobs/{job_id}", tenant).json()["usage"]))

    def park(self, job_id, workers):
        """By as many urgent jobs as the fleet has slots."""
        bodies = [request(seed, 80) for seed in range(2 * workers)]
        urgent = [self.pool.submit(self.run, body) for body in bodies]
        wait_until(lambda: self.fleet.redis.client.hget(f"rq:job:{job_id}", "parked") == b"1", "the job to be parked")
        for future in urgent:
            future.result()

    def sums(self):
        sums = defaultdict(Counter)
        for tenant, usage in self._usages:
            tokens = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
            sums[tenant].update(tokens, requests=1, cached_tokens=usage["prompt_tokens_details"]["cached_tokens"])
        return {tenant: dict(counts) for tenant, counts in sums.items()}


def strike_a_line(fault, job, saboteur, customers):
    """Returns the id of a job that has the reply, and whether the fault met a line."""
    (body, tenant), (action, target) = job, fault.split()
    saboteur.wait_until_all_are_idle()
    job_id = customers.fleet.submit(body, tenant)
    if not (line := saboteur.line_of(job_id, tenant)):
        return job_id, False
    if action == "cancel":
        customers.cancel(job_id, tenant)
        job_id = customers.fleet.submit(body, tenant)
    elif action == "park":
        customers.park(job_id, len(saboteur.workers))
    elif target == "fleet":
        getattr(saboteur, action)()
    else:
        getattr(saboteur, action)(getattr(line, target))
    return job_id, True


def assert_books_agree(fleet, sums):
    rows = [
        row for name in sums for row in fleet.call("GET", f"/v1/usage?by=tenant&tenant={name}", name).json()["data"]
    ]
    assert {row.pop("tenant"): row for row in rows} == sums and sums.keys() == {*TENANTS, "default"}
    charged = {row["name"]: row for row in run_script(fleet.redis.client, "loads", cursors={"tenants": "0"})["tenants"]}
    for name in TENANTS:
        assert charged[name]["completion_tokens"] == sums[name]["completion_tokens"]
        assert charged[name]["prompt_tokens"] <= sums[name]["prompt_tokens"]
        assert charged[name]["prompt_tokens"] == sums[name]["prompt_tokens"] or name == CACHING_TENANT


def assert_no_part_is_left(client):
    for pattern in ("*::parts*", f"{OWN_PREFIX}partners:*", f"{OWN_PREFIX}unread:*"):
        assert not client.keys(pattern)
    assert not [key for key in client.scan_iter("rq:job:*", _type="hash") if client.hget(key, "description") == b"part"]


@pytest.mark.parametrize(
    ("kind", "seed", "workers", "job_count", "fault_count", "split_faults"),
    [
        pytest.param("redis", 1, 2, 20, 5, ["kill partner", "cancel job"], id="short"),
        pytest.param(
            "valkey", 2, 3, 200, 50, SPLIT_FAULTS, id="long", marks=[pytest.mark.slow, pytest.mark.timeout(900)]
        ),
    ],
)
def test_every_job_ends_as_in_an_undisturbed_run(kind, seed, workers, job_count, fault_count, split_faults):
    draw, priorities = random.Random(seed), ["interactive"] * 4 + ["background"]
    jobs = [make_job(draw, number, draw.choice([1, 1, 30]), draw.choice(priorities)) for number in range(job_count)]
    long_jobs = [make_job(draw, job_count + number, 55, "background") for number in range(len(split_faults))]
    with Fleet(kind, durable=True, apis=2) as fleet, ThreadPoolExecutor(job_count + 20) as pool:
        customers = Customers(fleet, pool)
        calm = fleet.start_worker("--slots", 8, step_s=0).ready()
        witness = request(0, prompt="A stored prompt. " * 40)
        witness_reply = customers.run(witness)
        witness_pages = wait_until(lambda: list(store_folder().glob("*/64/*.kv")))
        # The store must not spare the long prompts their reading.
        uncached = [(body | {"cache_prompt": False}, tenant) for body, tenant in long_jobs]
        expected = list(ThreadPoolExecutor(8).map(lambda job: customers.run(*job), jobs + uncached))
        calm.signal(signal.SIGTERM)
        assert calm.wait() == 0

        saboteur = Saboteur(fleet, draw, workers)
        # Whether a job meets the later harm is up to timing. This one must, since no worker has it in memory.
        for page in witness_pages:
            page.write_bytes(page.read_bytes()[::-1])
        assert customers.run(witness) == witness_reply
        wait_until(lambda: any("is damaged, and is computed again" in worker.log for worker in saboteur.workers))

        futures, long_futures, in_flight, lines = [], [], Counter(), Counter()
        for fault in draw.sample(FAULTS * (fault_count // 5) + split_faults, fault_count + len(split_faults)):
            if fault in split_faults:
                job = long_jobs[len(long_futures)]
                job_id, lines[fault] = strike_a_line(fault, job, saboteur, customers)
                long_futures.append(pool.submit(customers.follow, job_id, job[1]))
                continue
            for index in range(len(futures), len(futures) + job_count // fault_count):
                futures.append(pool.submit(customers.run, *jobs[index], replica=index))
            time.sleep(draw.uniform(0.15, 0.5))
            in_flight[fault] += not all(future.done() for future in futures)
            saboteur.harm_store()
            getattr(saboteur, fault)()

        for future, reply in zip(futures + long_futures, expected, strict=True):
            assert future.result() == reply
        saboteur.wait_until_all_are_idle()
        assert_no_part_is_left(fleet.redis.client)
        assert_books_agree(fleet, customers.sums())
        assert in_flight.total() >= 0.8 * fault_count, "the faults must land while jobs are under way"
        assert lines.total() >= 0.8 * len(split_faults), f"the faults must land while a prompt is shared: {lines}"
        resumes, breaks, lost = (
            sum(process.log.count(words) for process in fleet.processes)
            for words in ("resumes at token", "goes on from token", "is computed again")
        )
        assert resumes >= fault_count // 5 and breaks
        print(f"{len(expected)} jobs, {dict(in_flight)}, {lines.total()} faults of a line")
        print(f"{resumes} replies resumed, {breaks} lines broken, {lost} stored objects lost")
        fleet.assert_clean_logs()
