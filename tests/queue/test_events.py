"""Readers get every event once and in order, whatever happens to the subscription."""

import asyncio
from contextlib import aclosing

import pytest

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue import client
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.events import event_order
from tests.support.lockstep import LockstepWorker, generation, log_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def worker(server):
    return LockstepWorker(server.url)


async def collect(events):
    return [entry async for entry in events]


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_reader_resumes_after_any_event_on_another_client(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(5, prompt_tokens=130))
    worker.run_dry()
    entries = await log_of(queue, "ann", job_id)
    async with QueueClient(server.url) as replica:
        for index, entry in enumerate(entries):
            assert await collect(replica.events("ann", job_id, entry.id)) == entries[index + 1 :]
        assert await collect(replica.events("ann", job_id, "99-1")) == entries[-1:]


@pytest.mark.parametrize("text", ["", "1", "1-", "-1-1", "1-1\n", "١-١", "9" * 30 + "-1"])
def test_what_is_not_an_event_id_is_refused(text):
    with pytest.raises(InvalidRequest):
        event_order(text)


async def test_dropped_connections_lose_nothing(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(60))
    follower = asyncio.create_task(collect(queue.events("ann", job_id)))
    for step in range(62):
        if step % 20 == 1:  # the last of these comes just before the final event
            server.drop_connections()
        worker.step()
        await asyncio.sleep(0.008)
    assert await follower == await log_of(queue, "ann", job_id)


async def test_a_slow_reader_holds_up_nobody_and_misses_nothing(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(1200))
    worker.step(2)
    async with aclosing(queue.events("ann", job_id)) as slow:
        first = await anext(slow)
        fast = asyncio.create_task(collect(queue.events("ann", job_id)))
        await asyncio.to_thread(worker.run_dry)
        entries = await fast
        assert entries[-1].event.kind == "done"
        assert [first, *await collect(slow)] == entries == await log_of(queue, "ann", job_id)
    await eventually(lambda: server.client.pubsub_channels() == [])


async def test_many_readers_share_one_subscription(server, queue, submit, worker):
    ids = await submit("ann", *[generation(1)] * 300)
    followers = [asyncio.create_task(collect(queue.events("ann", job_id))) for job_id in ids]
    await eventually(lambda: len(server.client.pubsub_channels()) == 300)
    assert len(server.client.client_list("pubsub")) == 1
    await asyncio.to_thread(worker.run_dry)
    assert {len(entries) for entries in await asyncio.gather(*followers)} == {3}


async def test_a_stream_ends_clearly_when_redis_forgets_its_job(server, queue, submit, worker):
    [job_id] = await submit("ann", generation(60))
    worker.step(2)
    events = queue.events("ann", job_id, "0-1")
    await anext(events)
    server.client.flushall()
    [last] = await collect(events)
    assert (last.id, last.event.code) == ("1-1", "unavailable")
    assert "no longer holds" in last.event.message


async def test_a_stream_ends_clearly_when_redis_stays_away(redis_server, monkeypatch):
    monkeypatch.setattr(client, "_OUTAGE_LIMIT_S", 0)
    redis_server.stop()
    async with QueueClient(redis_server.url) as queue:
        [last] = await collect(queue.events("ann", "any"))
    assert "has not been available" in last.event.message
