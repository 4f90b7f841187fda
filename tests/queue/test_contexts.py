"""Jobs that fit no worker, or only some, hold up no job that fits."""

import asyncio

import pytest

from bonsaiq.queue.job import RqQueue
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import hashed_tokens
from tests.support.lockstep import LockstepWorker, generation, log_of, sweep_all, tokens_of, with_context

pytestmark = pytest.mark.anyio

LARGE = generation(500)
TENANT = Tenant(name="web.late", max_queued=2000)


@pytest.fixture
def server(redis_server):
    return redis_server


def without_limit(context, prompt_tokens=4):
    return generation(context - prompt_tokens, prompt_tokens).model_copy(update={"open_ended": True})


async def test_a_worker_takes_only_what_fits_its_context(server, queue, submit):
    small, large = LockstepWorker(server.url, with_context(100)), LockstepWorker(server.url, with_context(1000))
    route = (await queue.routes())["fake"]
    assert (route.context_limit, route.room_after(10), route.room_after(90)) == (1000, 90, 910)
    too_large, fitting = await submit("ann", generation(97), generation(96))
    small.step()
    large.step()
    assert (small.running, large.running) == ([fitting], [too_large])


@pytest.mark.parametrize("large_worker", ["gone", "busy"])
@pytest.mark.parametrize("crowd", ["tenants", "users", "own jobs", "very many own jobs"])
async def test_a_job_that_fits_starts_at_once_behind_any_number_that_do_not(server, submit, large_worker, crowd):
    large = LockstepWorker(server.url, with_context(1000))
    if crowd.endswith("own jobs"):
        for _ in range(1 if crowd == "own jobs" else 3):
            await submit(TENANT, *[LARGE] * 400)
    else:
        names = [f"{'web.' if crowd == 'users' else ''}early{number}" for number in range(100)]
        await asyncio.gather(*(submit(name, LARGE) for name in names))
    if large_worker == "gone":
        large.die()
    small = LockstepWorker(server.url, with_context(100), slots=1)
    older, _ = await submit(TENANT, generation(9), generation(9 if crowd == "own jobs" else 20))
    small.step()
    assert small.running == [older]


async def test_a_short_request_preempts_behind_a_crowd_that_fits_only_another_worker(server, queue, submit):
    small, _ = LockstepWorker(server.url, with_context(400), slots=1), LockstepWorker(server.url, with_context(1000))
    await asyncio.gather(*(submit(f"early{number}", LARGE) for number in range(40)))
    await submit("flood", generation(390))
    small.step(60)
    [short] = await submit("late", generation(2))
    small.step(5)
    assert (await queue.status("late", short)).status == "finished"


async def test_a_job_that_fits_nowhere_says_so_is_not_reread_and_runs_when_it_fits(server, queue, submit):
    LockstepWorker(server.url, with_context(1000)).die()
    [job_id] = await submit("ann", LARGE)
    small = LockstepWorker(server.url, with_context(100), kv_type="f16"), LockstepWorker(server.url, with_context(100))
    blocked = (await queue.status("ann", job_id)).blocked
    assert blocked == "The job needs 504 tokens of context, and no worker has more than 100."

    for worker in small[::-1]:  # first beside its own version, then beside only a successor
        with server.client.monitor() as monitor:
            sweep_all(server.client)
            worker.step()
            server.client.echo("end")
            commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
        assert any("needs:" in command for command in commands) and not any(job_id in command for command in commands)
        worker.die()

    large = LockstepWorker(server.url, with_context(1000))
    assert (await queue.status("ann", job_id)).blocked is None
    large.step()
    assert large.running == [job_id]


@pytest.mark.parametrize("version", [{}, {"kv_type": "f16"}], ids=["same version", "successor"])
async def test_jobs_without_a_limit_run_within_a_smaller_context(server, queue, submit, version):
    LockstepWorker(server.url, with_context(40)).die()
    names = [f"tenant{number}" for number in range(50)]
    ids = await asyncio.gather(*(submit(name, without_limit(40)) for name in names))
    [long_prompt] = await submit("ann", without_limit(40, prompt_tokens=20))
    worker = LockstepWorker(server.url, with_context(20), **version)
    sweep_all(server.client)
    worker.run_dry()
    for name, [job_id] in zip(names, ids, strict=True):
        assert tokens_of(await log_of(queue, name, job_id)) == hashed_tokens(generation(16))
    assert (await queue.status("ann", long_prompt)).blocked

    worker.die()
    larger = LockstepWorker(server.url, with_context(30))
    larger.run_dry()
    assert (await queue.status("ann", long_prompt)).completion_tokens == 10


async def test_a_job_without_a_limit_is_not_cut_short_while_a_larger_worker_is_there(server, submit):
    small, large = LockstepWorker(server.url, with_context(20)), LockstepWorker(server.url, with_context(40))
    await submit("ann", without_limit(40))
    sweep_all(server.client)
    for worker in (small, large):
        worker.step()
    assert (small.stepper.started, large.stepper.started) == ([], [("ann", without_limit(40))])


@pytest.mark.parametrize("context", [10, 30, 40])
async def test_the_first_token_fixes_the_limit(server, queue, submit, context):
    first = LockstepWorker(server.url, with_context(20))
    [job_id] = await submit("ann", without_limit(40))
    sweep_all(server.client)
    first.step(4)
    first.die()
    second = LockstepWorker(server.url, with_context(context))
    sweep_all(server.client)
    second.run_dry()
    status = await queue.status("ann", job_id)
    assert (status.status, status.completion_tokens) == (("queued", 3) if context < 20 else ("finished", 16))


async def test_rq_empty_leaves_no_prompt_and_no_index_behind(server, queue, submit):
    worker = LockstepWorker(server.url)
    sweep_all(server.client)
    before = set(server.client.keys())
    await submit("ann", *[without_limit(3000, prompt_tokens=2000)] * 100)
    RqQueue(f"{worker.fingerprint}:ann", server.client).empty()
    sweep_all(server.client)
    assert set(server.client.keys()) - before == set()
    assert server.client.zcard(f"{OWN_PREFIX}due") == 0 and (await queue.routes())["fake"].jobs == 0
