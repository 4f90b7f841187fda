"""Large requests are stored once, and long logs, lists and fleets are read in pages."""

import asyncio

import pytest

from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.events import Done, Logprobs, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.queue import client, scripts
from bonsaiq.queue.affinity import prefix_hashes
from bonsaiq.queue.errors import OverLimit, Unavailable
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.records import Tenant
from tests.support.lockstep import LockstepWorker, generation

pytestmark = pytest.mark.anyio

MEGABYTE = 1 << 20
WIDE = Logprobs(chosen=-1, top=tuple((token, -0.1) for token in range(256)))


@pytest.fixture
def server(redis_server):
    return redis_server


@pytest.fixture
def worker(server):
    return LockstepWorker(server.url, chunk=10_000)


@pytest.fixture
def replies(monkeypatch):
    """The size in bytes of every script's reply."""
    sizes, unpack = [], scripts._unpack
    monkeypatch.setattr(scripts, "_unpack", lambda reply: (sizes.append(len(reply)), unpack(reply))[1])
    return sizes


def choices(prompts, n):
    grammar = GbnfSource(text="#" * MEGABYTE)
    stop = [f"{index:1000}" for index in range(50)]
    firsts = [Generation(prompt=prompt, max_tokens=2, constraint=grammar, stop=stop) for prompt in prompts]
    return [first.model_copy(update={"choice": choice}) for first in firsts for choice in range(n)]


def stored_requests(server):
    return [key for name in ("request", "sharers", "large") for key in server.client.keys(f"{OWN_PREFIX}{name}:*")]


@pytest.mark.parametrize(("prompts", "n"), [(1, 128), (8, 16)])
async def test_a_request_is_stored_once_and_goes_with_its_last_job(server, queue, submit, worker, prompts, n):
    jobs = choices([tuple(range(first, first + 8000)) for first in range(prompts)], n)
    before = server.client.info("stats")["total_net_input_bytes"]
    ids = await submit("ann", *jobs)
    assert server.client.info("stats")["total_net_input_bytes"] - before < 2 * MEGABYTE
    for job_id in ids[1:-1]:
        await queue.cancel("ann", job_id)
    worker.run_dry()
    assert [job for _, job in worker.stepper.started] == [jobs[0], jobs[-1]]
    assert stored_requests(server) == []


async def test_an_accounts_large_requests_have_bounded_room(server, queue, submit, worker, monkeypatch):
    monkeypatch.setattr(client, "LARGE_REQUEST_ROOM_BYTES", 5 * MEGABYTE // 2)
    large = choices([(1, 2)], 2)
    first = await submit("ann", *large)
    await submit("ann.al", *large)
    for tenant in ("ann", "ann.bo"):
        with pytest.raises(OverLimit, match="large requests may take 2 MiB"):
            await submit(tenant, *large)
    assert len(server.client.keys(f"{OWN_PREFIX}request:*")) == 2
    await submit("ann", generation(1, prompt_tokens=5000))
    await submit("ann", *large, priority="background")
    await submit("bob", *large)
    for job_id in first:
        await queue.erase("ann", job_id)
    await submit("ann", *large)
    worker.run_dry()
    assert stored_requests(server) == []
    monkeypatch.setattr(client, "LARGE_REQUEST_ROOM_BYTES", 1)
    await submit("ann", *large)


async def test_a_long_prompt_still_finds_the_worker_that_has_read_it(server, submit, worker):
    cold = LockstepWorker(server.url)
    cold.member.prompt_token_s = 60
    await submit("ann", generation(1, prompt_tokens=9000))
    worker.run_dry()
    by_expiry = b"".join(server.client.zrange(f"{OWN_PREFIX}warm:{worker.name}", 0, -1, desc=True))
    assert by_expiry == prefix_hashes("ann", generation(1, prompt_tokens=9000).prompt), "a prefix must get no hole"
    ids = await submit("ann", generation(9, prompt_tokens=9100))
    cold.step()
    worker.step()
    assert (cold.running, worker.running) == ([], ids)


async def test_a_refused_request_leaves_nothing_and_a_lost_one_queues_nothing(server, queue, submit, worker):
    await submit("ann", generation(1))
    with pytest.raises(OverLimit):
        await submit(Tenant(name="ann", max_queued=1), *choices([(1,)], 1))
    assert stored_requests(server) == []

    command = queue._scripts.command
    queue._scripts.command = lambda *words, **options: command(*(["PING"] if words[0] == "SET" else words), **options)
    with pytest.raises(Unavailable, match="lost the request"):
        await submit("bob", *choices([(1,)], 1))
    assert (await queue.jobs("bob")).jobs == []


def wide_reply(job):
    yield Progress(processed=4, total=4, elapsed_ms=1, logprobs=(WIDE,) * 10)
    for token in range(job.max_tokens):
        yield Tokens(tokens=(token,), text="", logprobs=(WIDE,))
    yield Done(reason="limit", prompt_tokens=4, completion_tokens=job.max_tokens, prompt_ms=1, predicted_ms=1)


async def test_a_log_is_read_in_pages_of_bounded_size(queue, submit, worker, replies):
    worker.stepper.reply = wide_reply
    [job_id] = await submit("ann", generation(200))
    worker.run_dry()
    read = [entry async for entry in queue.read("ann", job_id)]
    assert [entry.event for entry in read[1:]] == list(wide_reply(generation(200)))
    assert [entry async for entry in queue.events("ann", job_id)] == read
    assert max(replies) < 70_000
    assert (await queue.status("ann", job_id)).progress.logprobs == ()


async def test_reading_a_growing_log_ends_where_it_stood(queue, submit, worker):
    [job_id] = await submit("ann", generation(2000))
    worker.step(601)
    entries = queue.read("ann", job_id)
    await anext(entries)
    worker.step(20)
    assert [entry async for entry in entries][-1].id == "600-1"


async def test_a_resume_gets_every_token_and_no_probabilities(server, submit, worker):
    worker.stepper.reply = wide_reply
    await submit("ann", generation(400))
    worker.step(302)
    worker.die()
    member = LockstepWorker(server.url).member
    member.send({})
    assert member.fetch(*member.receive()).history == [Tokens(tokens=(token,), text="") for token in range(300)]


async def test_long_lists_come_whole_in_short_replies(queue, submit, worker, replies):
    ids = await submit("ann", *[generation(1)] * 700)
    for job_id in ids[5::7]:
        await queue.cancel("ann", job_id)
    names = [f"tenant{number:03}" for number in range(600)]
    await asyncio.gather(*(submit(name, generation(1)) for name in names))
    replies.clear()

    page = await queue.jobs("ann", limit=675)
    assert [job.id for job in page.jobs + (await queue.jobs("ann", limit=99, cursor=page.cursor)).jobs] == ids[::-1]
    places = [job.place for job in page.jobs if job.status == "queued"]
    assert places == list(range(599, 599 - len(places), -1))
    snapshots = await asyncio.gather(*(queue.snapshot() for _ in range(20)))
    assert [tenant.name for tenant in snapshots[0].tenants] == ["ann", *names]
    assert sum(load.queued for load in snapshots[0].queues) == 1200
    assert len(set(map(id, snapshots))) == 2, "those who come while one is taken share the next"
    assert max(replies) < 40_000
