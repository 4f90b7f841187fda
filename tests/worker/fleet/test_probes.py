"""What a worker's probes say in each of its states."""

import asyncio
import itertools
import threading
import time

import httpx
import pytest

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.records import Tenant
from bonsaiq.worker.fleet.probes import ProbeServer
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from tests.support.fake_worker import FakeStepper, FakeWorker
from tests.support.redis_server import RedisServer, wait_until
from tests.support.runner import generation

LEASE_S = 1


class Probes:
    def __init__(self):
        self.metrics = WorkerMetrics()
        self.server = ProbeServer("127.0.0.1", 0, self.metrics)
        self.port = self.server.server_address[1]
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False)

    def passing_when(self, state):
        wait_until(lambda: self.http.get("/livez").text == f"{state}\n", state)
        assert f'bonsaiq_worker_state{{state="{state}"}} 1.0' in self.http.get("/metrics").text
        return {path for path in ("startupz", "readyz", "livez") if self.http.get(path).status_code == 200}


@pytest.fixture
def probes():
    probes = Probes()
    with probes.http:
        yield probes


class LongPrefill(FakeStepper):
    """Its steps wait at the gate, and the engine's counter moves meanwhile unless it is `hung`."""

    def __init__(self):
        super().__init__()
        self.gate.clear()
        self.hung = threading.Event()
        self._counter = itertools.count(1)

    def progress(self):
        return 0 if self.hung.is_set() else next(self._counter)


async def submit(url, fingerprint):
    async with QueueClient(url) as queue:
        await queue.enqueue(fingerprint, Tenant(), [generation([1, 2, 3], 10**5)])


def test_a_load_is_alive_and_nothing_more(probes):
    assert probes.passing_when("loading") == {"livez"}
    assert probes.http.get("/").status_code == 404
    with pytest.raises(BonsaiqError, match="cannot serve metrics"):
        ProbeServer("127.0.0.1", probes.port, probes.metrics)


def test_only_a_step_without_progress_fails_liveness(probes):
    stepper = LongPrefill()
    with RedisServer() as redis, FakeWorker(redis.url, stepper, lease_s=LEASE_S, metrics=probes.metrics) as worker:
        redis.stop()
        assert probes.passing_when("connecting") == {"startupz", "livez"}
        redis.start()
        assert probes.passing_when("serving") == {"startupz", "readyz", "livez"}

        asyncio.run(submit(redis.url, worker.fingerprint))
        wait_until(lambda: stepper.started)
        until = time.monotonic() + 2 * LEASE_S
        while time.monotonic() < until:
            assert probes.http.get("/readyz").status_code == 200
            time.sleep(0.05)
        assert stepper.steps == 0

        stepper.hung.set()
        assert probes.passing_when("stuck") == {"startupz"}
        stepper.hung.clear()
        worker.drain()
        assert probes.passing_when("draining") == {"startupz", "livez"}
