import pytest

from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import FAKE_CARD, FakeWorker, hashed_tokens

pytestmark = pytest.mark.anyio


async def test_a_job_runs_and_is_described(server, queue):
    generation = Generation(prompt=tuple(range(200)), max_tokens=700)
    with FakeWorker(server.url) as worker:
        route = (await queue.routes())["fake"]
        assert await queue.card(route) == FAKE_CARD
        [job_id], created = await queue.enqueue(route.fingerprint, Tenant(name="ann"), [generation], note=b"\xff\0n")
        entries = [entry async for entry in queue.events("ann", job_id)]
        snapshot = await queue.snapshot()
    assert created
    assert [token for _, event in entries if event.kind == "tokens" for token in event.tokens] == hashed_tokens(
        generation
    )
    assert [entry.id for entry in entries[:6]] == ["0-1", "0-2", "0-3", "0-4", "1-1", "2-1"]
    assert entries[-1].id == "700-2"
    assert await queue.log("ann", job_id) == entries
    status = await queue.status("ann", job_id)
    assert (status.status, status.worker, status.note, status.model) == ("finished", worker.name, b"\xff\0n", "fake")
    assert (status.final, status.progress.processed) == (entries[-1].event, 200)
    assert (await queue.jobs("ann")).jobs == [status]
    [ann] = snapshot.tenants
    assert (ann.prompt_tokens, ann.completion_tokens) == (200, 700)
