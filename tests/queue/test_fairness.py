"""The claim rule, counted in tokens and steps. The constants are those of docs/fleet.md."""

import random
from collections import Counter

import pytest

from bonsaiq.protocol.events import Tokens
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import FAKE_CARD, hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, tokens_of

pytestmark = pytest.mark.anyio

LEAD, TURN, QUANTUM = 64, 8, 256


def step_and_count(worker, served):
    """Adds each tenant's service: 1 for a prompt token and 2 for a reply token."""
    tenants = {job.job_id: job.tenant for job in worker.slots.held.values()}
    worker.turn()
    tenants |= {job.job_id: job.tenant for job in worker.slots.held.values()}
    for job_id, report in worker.slots.outbox.unsent.items():
        served[tenants[job_id]] += report.prefilled + 2 * sum(isinstance(event, Tokens) for event in report.events)


async def widest_gap(url, weights, sizes, fleet, service, seed=0, cached=False):
    """The most by which two backlogged tenants' weighted service differs over any stretch of the run."""
    draw = random.Random(seed)
    workers = [LockstepWorker(url, **fleet["worker"]) for _ in range(fleet["workers"])]
    served, differences = Counter(), [0.0]
    async with QueueClient(url) as queue:
        for name, weight, (prompt, reply) in zip("ab", weights, sizes, strict=True):
            count = int(service // (prompt + 2 * reply)) + 30
            jobs = [generation(reply, prompt).model_copy(update={"cache_prompt": cached})] * count
            await queue.enqueue(workers[0].fingerprint, Tenant(name=name, weight=weight, max_queued=count), jobs)
        while served.total() < service:
            step_and_count(draw.choice(workers), served)
            differences.append(served["a"] / weights[0] - served["b"] / weights[1])
        backlog = {load.tenant: load.queued for load in (await queue.snapshot()).queues}
    assert backlog["a"] > 0 and backlog["b"] > 0
    return max(differences) - min(differences), served


@pytest.mark.parametrize("seed", range(10))
async def test_backlogged_tenants_stay_within_the_bound(redis_server, seed):
    draw, chunk = random.Random(seed), 16
    workers, slots, cached = draw.randint(1, 2), draw.randint(1, 3), seed % 3 == 0
    weights = draw.choice([(1, 1), (0.5, 1), (3, 1), (1, 3)])
    if seed % 2:  # no job can be made to yield for sure, so long ones would make a bound that no short run could pass
        places, sizes = draw.randint(0, slots), [(draw.randint(1, 30), draw.choice([5, 20])) for _ in range(2)]
        stretch = max(prompt + 2 * reply for prompt, reply in sizes)
    else:
        places, sizes = slots + 1, [(draw.randint(1, 200), draw.choice([5, 60, 2000])) for _ in range(2)]
        stretch = 2 * TURN + chunk
    bound = 2 * (LEAD + QUANTUM * cached + workers * slots * stretch) / min(weights)

    # Serving only one of the two would end at twice the bound or more.
    service = 2 * bound * max(weights)
    fleet = {"workers": workers, "worker": {"slots": slots, "parking_places": places, "chunk": chunk}}
    gap, _ = await widest_gap(redis_server.url, weights, sizes, fleet, service, seed, cached)
    assert gap <= bound


async def test_ten_times_the_requests_ten_times_as_long_get_no_more(redis_server):
    fleet = {"workers": 1, "worker": {"chunk": 16}}
    gap, _ = await widest_gap(redis_server.url, (1, 1), [(100, 400), (10, 40)], fleet, service=6000)
    assert gap <= 2 * (LEAD + 2 * (2 * TURN + 16))


@pytest.mark.parametrize("cached", [False, True])
async def test_weights_three_to_one(redis_server, cached):
    fleet = {"workers": 2, "worker": {"chunk": 16}}
    _, served = await widest_gap(redis_server.url, (3, 1), [(20, 30), (100, 300)], fleet, 25_000, cached=cached)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("weight", "cached"), [(3, False), pytest.param(1, True, marks=pytest.mark.slow)])
async def test_a_front_ends_users_share_its_weight_evenly(redis_server, weight, cached):
    worker, served = LockstepWorker(redis_server.url), Counter()
    users = [f"web.user{number}" for number in range(20)]
    job = generation(10, prompt_tokens=80).model_copy(update={"cache_prompt": cached})
    async with QueueClient(redis_server.url) as queue:
        await queue.enqueue(worker.fingerprint, Tenant(name="ann"), [job] * 300)
        for number, name in enumerate(users):
            await queue.enqueue(worker.fingerprint, Tenant(name=name, weight=weight), [job] * (15 if number else 300))
    while served.total() < 24_000:
        step_and_count(worker, served)
    shares = [served[name] for name in users]
    assert sum(shares) / served["ann"] == pytest.approx(weight, rel=0.1)
    assert max(shares) - min(shares) <= 100 + LEAD + QUANTUM * cached


@pytest.mark.parametrize("neighbour", [False, True])
async def test_a_users_short_request_does_not_wait_for_another_users_flood(server, queue, submit, neighbour):
    worker = LockstepWorker(server.url)
    await submit("web.flood", *[generation(5000)] * 4)
    if neighbour:
        await submit("ann", generation(5000))
    worker.step(60)
    for name in ("web.bob", "web.cat", "web"):
        [short] = await submit(name, generation(4))
        worker.step(LEAD)
        assert (await queue.status(name, short)).status == "finished"


@pytest.mark.parametrize("late", ["ann", "web.late"], ids=["another account", "the only account"])
async def test_many_users_leave_the_last_parking_place_to_whoever_has_nothing(server, queue, submit, late):
    worker = LockstepWorker(server.url)
    await submit(late, generation(1))
    for number in range(6 if late == "ann" else 2):
        await submit(f"web.user{number}", *[generation(5000)] * 2)
        worker.step(50)
    assert len(worker.parked) <= 2
    [short] = await submit(late, generation(4))
    worker.step(LEAD)
    assert (await queue.status(late, short)).status == "finished"


@pytest.mark.parametrize("flood", [generation(400), generation(4, prompt_tokens=50_000)], ids=["reply", "prompt"])
@pytest.mark.parametrize("weight", [1, 100])
async def test_a_short_request_does_not_wait_for_long_ones(server, queue, submit, flood, weight):
    worker = LockstepWorker(server.url)
    long_ids = await submit(Tenant(name="flood", weight=weight), *[flood] * 8)
    worker.step(50)
    for name in ("ann", "bob", "cat"):
        [short] = await submit(name, generation(4))
        worker.step(TURN + 6)
        assert (await queue.status(name, short)).status == "finished"
    assert sorted(worker.running) == sorted(long_ids[:2])
    assert len(worker.stepper.started) == 5, "a parked job was started again"


async def test_a_job_that_was_parked_gives_the_same_reply(server, queue, submit):
    worker = LockstepWorker(server.url, slots=1)
    [long] = await submit("ann", generation(200))
    worker.step(40)
    await submit("bob", generation(200, first=2))
    worker.step(2)
    status = await queue.status("ann", long)
    assert (status.status, status.parked) == ("running", True)
    worker.run_dry()
    assert tokens_of(await log_of(queue, "ann", long)) == hashed_tokens(generation(200))


async def test_two_floods_leave_a_parking_place_for_a_third_tenant(server, queue, submit):
    worker = LockstepWorker(server.url)
    await submit(Tenant(name="ann", weight=3), *[generation(5000)] * 5)
    worker.step(20)
    await submit("bob", *[generation(5000, prompt_tokens=3000)] * 5)
    for _ in range(5):
        worker.step(97)
        [short] = await submit("cat", generation(4))
        worker.step(LEAD)
        assert (await queue.status("cat", short)).status == "finished"


async def test_without_a_free_place_nothing_is_preempted(server, submit):
    worker = LockstepWorker(server.url, parking_places=0)
    long_ids = await submit("ann", generation(400), generation(400))
    worker.step(20)
    await submit("bob", generation(4))
    worker.step(100)
    assert sorted(worker.running) == sorted(long_ids)


@pytest.mark.parametrize("queued", [0, 40], ids=["uncontended", "backlogged"])
async def test_idling_earns_no_credit(server, submit, queued):
    worker = LockstepWorker(server.url)
    await submit("ann", *[generation(5000)] * (2 + queued))
    worker.step(600)
    await submit("bob", *[generation(5000)] * 10)
    served = Counter()
    for _ in range(300):
        step_and_count(worker, served)
    assert abs(served["ann"] - served["bob"]) <= 3 * LEAD


async def test_background_gets_only_slots_that_nobody_wants(server, queue, submit):
    worker = LockstepWorker(server.url)
    background = await submit("ann", *[generation(50)] * 3, priority="background")
    worker.step(2)
    assert sorted(worker.running) == sorted(background[:2])
    urgent = await submit("ann", *[generation(200)] * 3)
    worker.step()
    assert (sorted(worker.running), len(worker.parked)) == (sorted(urgent[:2]), 2)
    worker.step(205)
    assert urgent[2] in worker.running and len(worker.parked) == 1
    worker.run_dry()
    assert {job.status for job in (await queue.jobs("ann")).jobs} == {"finished"}


async def test_a_slot_cap_holds_across_workers_and_classes(server, queue, submit):
    workers = [LockstepWorker(server.url), LockstepWorker(server.url)]
    capped = Tenant(name="ann", max_slots=1)
    await submit(capped, *[generation(10)] * 3)
    await submit(capped, generation(10), priority="background")
    for _ in range(50):
        for worker in workers:
            worker.step()
            assert sum(len(worker.running) for worker in workers) <= 1
    assert {job.status for job in (await queue.jobs("ann")).jobs} == {"finished"}


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("cap", [1, 2])
async def test_at_its_slot_cap_a_tenants_background_yields_to_its_interactive_job(server, queue, submit, slots, cap):
    worker, capped = LockstepWorker(server.url, slots=slots), Tenant(name="ann", max_slots=cap)
    background = await submit(capped, *[generation(50)] * 3, priority="background")
    worker.step(2)
    [urgent] = await submit(capped, generation(5))
    worker.step()
    assert urgent in worker.running and (len(worker.running), len(worker.parked)) == (min(slots, cap), 1)
    worker.run_dry()
    assert len(worker.stepper.started) == 4
    for job_id in background:
        assert tokens_of([entry async for entry in queue.events("ann", job_id)]) == hashed_tokens(generation(50))


async def test_background_at_the_cap_runs_on_with_no_parking_place(server, queue, submit):
    worker, capped = LockstepWorker(server.url, parking_places=0), Tenant(name="ann", max_slots=1)
    background = await submit(capped, generation(50), priority="background")
    worker.step(2)
    await submit(capped, generation(5))
    worker.step(2)
    assert (worker.running, worker.parked) == (background, [])


async def test_background_leaves_the_cap_to_a_parked_interactive_job(server, queue, submit):
    first, second = (LockstepWorker(server.url, slots=1) for _ in range(2))
    capped = Tenant(name="ann", max_slots=1)
    urgent = await submit(capped, generation(500))
    first.step(60)
    await submit("carl", generation(2))
    second.step()
    await submit("bob", generation(4))
    first.step()
    assert first.parked == urgent
    await submit(capped, generation(50), generation(50), priority="background")
    second.step(5)
    first.step(6)
    assert (first.running, second.running) == (urgent, [])
    first.run_dry()
    assert {job.status for job in (await queue.jobs("ann")).jobs} == {"finished"}


async def test_background_leaves_the_cap_to_a_job_that_waits_for_its_cache(server, submit):
    warm, cold = (LockstepWorker(server.url, slots=1, chunk=4096) for _ in range(2))
    capped, cold.member.prompt_token_s = Tenant(name="ann", max_slots=1), 60
    await submit(capped, generation(2, 200))
    warm.run_dry()
    background = await submit(capped, generation(50, first=7), priority="background")
    cold.step(2)
    urgent = await submit(capped, generation(5, 300))
    cold.step(2)
    warm.step()
    assert (warm.running, cold.parked) == (urgent, background)

    with server.client.pubsub() as bell:
        bell.subscribe(f"rq:pubsub:{cold.name}")
        assert bell.get_message(timeout=5)["type"] == "subscribe"
        warm.run_dry()
        assert bell.get_message(timeout=5), "the idle worker hears that its parked job may go on"
    cold.step()
    assert cold.running == background


async def test_background_at_the_cap_yields_on_a_draining_worker(server, submit):
    leaving, staying = (LockstepWorker(server.url) for _ in range(2))
    capped = Tenant(name="ann", max_slots=1)
    background = await submit(capped, generation(50), priority="background")
    leaving.step(2)
    leaving.member.register(draining=True)
    urgent = await submit(capped, generation(5))
    leaving.step()
    staying.step()
    assert (staying.running, leaving.parked) == (urgent, background)


@pytest.mark.parametrize("obstacle", ["fits no worker", "suspended", "can end nowhere else"])
async def test_background_at_the_cap_does_not_yield_in_vain(server, submit, obstacle):
    worker = LockstepWorker(server.url, FAKE_CARD.model_copy(update={"context_limit": 200}))
    capped = Tenant(name="ann", max_slots=1)
    background = await submit(capped, generation(150, 8), priority="background")
    worker.step(2)
    if obstacle == "fits no worker":
        larger = LockstepWorker(server.url, FAKE_CARD.model_copy(update={"context_limit": 1000}))
        await submit(capped, generation(500))
        larger.die()
    else:
        await submit(capped, generation(5))
    if obstacle == "suspended":
        server.client.set("rq:suspended", 1)
    if obstacle == "can end nowhere else":
        LockstepWorker(server.url, FAKE_CARD.model_copy(update={"context_limit": 100}))
        worker.member.register(draining=True)
    worker.step(4)
    assert worker.running == background


async def test_a_capped_tenants_backlog_adds_nothing_to_a_step(server, submit):
    worker, capped = LockstepWorker(server.url), Tenant(name="ann", max_slots=1)
    background = await submit(capped, generation(50), priority="background")
    worker.step(2)
    await submit(capped, generation(50), generation(50))
    worker.step(3)
    assert worker.parked == background

    def records_read_in_a_step():
        before = server.client.info("commandstats")["cmdstat_hmget"]["calls"]
        worker.step()
        return server.client.info("commandstats")["cmdstat_hmget"]["calls"] - before

    with_one_queued = records_read_in_a_step()
    await submit(capped, *[generation(50)] * 20)
    assert records_read_in_a_step() == with_one_queued


@pytest.mark.parametrize("seed", range(6))
async def test_capped_tenants_of_both_classes_keep_their_caps_and_all_finish(server, queue, submit, seed):
    draw = random.Random(seed)
    workers = [
        LockstepWorker(server.url, slots=draw.randint(2, 3), parking_places=draw.randint(0, 3)) for _ in range(3)
    ]
    tenants = [Tenant(name=f"cap{cap}", max_slots=cap) for cap in (1, 2, 3)]
    most_running = Counter()
    for _ in range(40):
        job = generation(draw.choice([3, 20, 90])).model_copy(update={"cache_prompt": False})
        await submit(draw.choice(tenants), job, priority=draw.choice(["interactive", "background"]))
        for worker in draw.choices(workers, k=draw.randint(0, 12)):
            worker.step()
            most_running |= Counter(job.tenant for w in workers for job in w.slots.held.values() if not job.parked)
    assert most_running == {tenant.name: tenant.max_slots for tenant in tenants}
    for _ in range(40):
        for worker in workers:
            worker.run_dry()
    assert [job.status for tenant in tenants for job in (await queue.jobs(tenant.name)).jobs] == ["finished"] * 40


async def test_short_jobs_that_are_slow_to_sample_keep_a_neighbour_out_for_no_longer_than_others(server, submit):
    worker = LockstepWorker(server.url, slots=1)
    [neighbour] = await submit("ann", generation(5000))
    worker.step(100)
    step = worker.stepper.step
    worker.stepper.step = lambda: [update._replace(surcharge=LEAD * (update.job_id != neighbour)) for update in step()]
    await submit("heavy", *[generation(1, prompt_tokens=1)] * 50)
    turns = "".join("n" if (worker.step(), worker.running == [neighbour])[1] else "h" for _ in range(200))
    assert "h" in turns and "hhh" not in turns


@pytest.mark.parametrize("slots", [2, 4])
async def test_a_front_end_whose_users_fill_every_place_still_shares_with_a_latecomer(server, queue, submit, slots):
    worker, job, served = LockstepWorker(server.url, slots=slots, parking_places=3), generation(400), Counter()
    first = [(f"web.{number}", *await submit(f"web.{number}", job)) for number in range(slots + 4)]
    worker.step(150)
    assert len(worker.parked) == 3
    await submit("bob", *[job] * 4)
    for _ in range(200):
        step_and_count(worker, served)
        assert len(worker.parked) <= 3
    assert 0.4 < served["bob"] / served.total() < 0.6
    assert len(worker.stepper.started) <= 2 * slots + 4, "no job is read again and again"
    worker.run_dry()
    assert all([tokens_of(await log_of(queue, *each)) == hashed_tokens(job) for each in first])
