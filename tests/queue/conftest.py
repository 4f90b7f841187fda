import pytest

from bonsaiq.queue.client import QueueClient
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
