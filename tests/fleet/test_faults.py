"""One fault at a time, with real processes and Sapling."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import rq

from bonsaiq.queue.job import RqJob, RqQueue
from tests.fleet.faulty_worker import POISON_SEED
from tests.fleet.harness import SECRET, Fleet, reply_of, request, take_tokens
from tests.support.lockstep import generation
from tests.support.redis_server import wait_until

# Each test runs on both servers: one in `make test`, the other among the slow tests.
VALKEY_FIRST = pytest.mark.parametrize(
    "fleet", ["valkey", pytest.param("redis", marks=pytest.mark.slow)], indirect=True
)
REDIS_FIRST = pytest.mark.parametrize("fleet", ["redis", pytest.param("valkey", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def fleet(request):
    with Fleet(request.param) as fleet:
        yield fleet
        fleet.assert_clean_logs()


@REDIS_FIRST
def test_a_reply_goes_on_exactly_after_a_hang_a_freeze_and_a_kill(fleet):
    workers = {worker.name: worker for worker in fleet.start_workers(3)}
    body = request(1, max_tokens=150, logprobs=2)
    expected = fleet.run(body)
    assert expected != fleet.run(body | {"dry_multiplier": 0}), "DRY must matter for this test to show anything"

    job_id = fleet.submit(body)
    events, seen, holders = fleet.events(job_id), [], []
    for signum in (signal.SIGSTOP, signal.SIGKILL, signal.SIGUSR1):
        wait_until(lambda: fleet.job(job_id)["worker"] not in [None, *holders[-1:]], "another worker to take the job")
        holders.append(fleet.job(job_id)["worker"])
        seen += take_tokens(events, len(fleet.job(job_id)["tokens"]) + 5 - len(seen))
        workers[holders[-1]].signal(signum)
        if signum == signal.SIGKILL:
            workers[holders[0]].signal(signal.SIGCONT)  # it wakes believing that the job is still its own
    assert reply_of([*seen, *events]) == expected
    assert fleet.job(job_id)["worker"] != holders[-1]
    assert workers[holders[-1]].process.poll() is None, "the stuck worker was alive when it lost its lease"
    assert fleet.metric("bonsaiq_generation_tokens_total") == 3 * 150


@VALKEY_FIRST
def test_a_poison_job_fails_after_three_deaths_and_its_neighbour_ends_well(fleet):
    [worker] = fleet.start_workers(1)
    body = request(2, max_tokens=100)
    expected = fleet.run(body)
    neighbour = fleet.events(fleet.submit(body))
    seen = take_tokens(neighbour, 1)
    poison = fleet.submit(request(POISON_SEED))
    for _ in range(3):
        assert worker.wait() == -signal.SIGKILL
        worker = fleet.start_worker()
    [(name, data)] = fleet.events(poison)
    assert name == "error" and "Three workers" in data["error"]["message"]
    assert reply_of([*seen, *neighbour]) == expected
    assert fleet.run(body) == expected


@REDIS_FIRST
def test_a_rollout_under_load_fails_no_request_and_mixes_no_reply(fleet):
    bodies = [request(seed, max_tokens=30, logprobs=1) for seed in range(3)]
    old_workers = fleet.start_workers(2, "--drain-timeout", 0.05)
    old = [fleet.run(body) for body in bodies]
    replies, stop = [], []
    # The short replies may all end within the drain timeout. This one will not, so its worker is stopped first.
    long_job = fleet.submit(request(9, max_tokens=800))
    holder = wait_until(lambda: fleet.job(long_job)["worker"], "the long job to start")
    old_workers.sort(key=lambda worker: worker.name != holder)

    def keep_asking(number):
        for index in itertools.count(number):
            replies.append((index % 3, fleet.run(bodies[index % 3], f"tenant{number % 2}")))
            if stop:
                return

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(8)]
        try:
            new_worker = fleet.start_worker("--kv-type", "f16", "--slots", 4).ready()
            for worker in old_workers:
                worker.signal(signal.SIGTERM)
                assert worker.wait() == 0
        finally:
            stop.append(True)
        for client in clients:
            client.result()
    new = [fleet.run(body) for body in bodies]
    assert all(before != after for before, after in zip(old, new, strict=True))
    assert {[old[index], new[index]].index(reply) for index, reply in replies} == {0, 1}
    assert f"Job {long_job} resumes at token" in old_workers[1].log, "the first worker handed it over to the second"
    assert fleet.job(long_job)["status"] == "finished"
    assert "resumes at token" not in new_worker.log


@VALKEY_FIRST
def test_after_a_redis_that_comes_back_empty_streams_end_and_the_fleet_serves_again(fleet):
    fleet.start_workers(1)
    expected = fleet.run(request(3))
    events = fleet.events(fleet.submit(request(3, max_tokens=900)))
    take_tokens(events, 3)
    with fleet.http.stream("POST", fleet.url("/v1/completions"), json=request(4, 900, stream=True)) as dialect:
        lines = dialect.iter_lines()
        next(lines)
        fleet.redis.restart()
        assert "no longer holds this job" in [line for line in lines if line][-1]
    name, data = list(events)[-1]
    assert name == "error" and "no longer holds this job" in data["error"]["message"]
    assert fleet.run(request(3)) == expected


@VALKEY_FIRST
def test_a_real_worker_outlives_forged_and_unfit_jobs(fleet, tmp_path):
    fleet.start_workers(1)
    [name] = [queue.name for queue in rq.Queue.all(fleet.redis.client)]
    pickled = rq.Queue(name, fleet.redis.client).enqueue("os.mkdir", str(tmp_path / SECRET), description="x")
    queue = RqQueue(name, fleet.redis.client)
    unfit = [queue.enqueue("bonsaiq.generate", job.pack()) for job in (generation(5, first=10**9), generation(10**9))]
    for job in unfit:
        fleet.redis.client.hset(RqJob.key_for(job.id), "queued_at", 0)
    for job, cause in zip([pickled, *unfit], ["not queued by bonsaiq", "not among", "context"], strict=True):
        assert cause in list(fleet.events(job.id))[-1][1]["error"]["message"]
    assert list(tmp_path.iterdir()) == []
    fleet.run(request(5, max_tokens=3))
