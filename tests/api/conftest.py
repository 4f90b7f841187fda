import pytest

from tests.api.harness import Api, scripted_worker
from tests.support.paths import SMOLLM
from tests.support.redis_server import RedisServer, redis_server  # noqa: F401
from tests.support.service import Serve


@pytest.fixture(scope="package")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="package")
def worker(shared_redis):
    with scripted_worker(shared_redis.url) as running:
        yield running


@pytest.fixture(scope="package")
def api(shared_redis, worker):
    """No keys, and one scripted worker with two slots."""
    with Api(shared_redis.url) as running:
        yield running


@pytest.fixture(scope="package")
def smollm():
    with Serve("--ctx-size", 1024, "--threads", 1, model=SMOLLM, timeout_s=280) as server:
        yield server


@pytest.fixture(scope="package")
def sapling():
    with Serve("--ctx-size", 1024, "--threads", 1, "--kv-type", "f16") as server:
        yield server


@pytest.fixture
def queued(api, worker):
    """The generations that a request makes, as the worker gets them."""

    def queued(path, **body):
        before = len(worker.stepper.started)
        response = api.post(path, **body)
        assert response.is_success, response.text
        return [generation for _, generation in worker.stepper.started[before:]]

    return queued
