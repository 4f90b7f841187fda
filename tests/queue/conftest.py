import pytest

from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.records import Tenant
from tests.support.fake_worker import version_of
from tests.support.redis_server import any_redis_server, redis_server  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(any_redis_server):  # noqa: F811
    return any_redis_server


@pytest.fixture
async def queue(server):
    async with QueueClient(server.url) as client:
        yield client


@pytest.fixture
def submit(queue):
    """Queues generations for a tenant, or for a name with default limits, and returns their ids."""

    async def submit(tenant, *generations, fingerprint=version_of().fingerprint, **options):  # noqa: B008
        tenant = Tenant(name=tenant) if isinstance(tenant, str) else tenant
        return (await queue.enqueue(fingerprint, tenant, generations, **options)).job_ids

    return submit
