"""Private Redis servers. Import a fixture into a conftest.py or a test module to use it."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis

from bonsaiq.queue import embedded
from bonsaiq.queue.connection import connect


def wait_until(condition, what="the condition", timeout_s=60, every_s=0.01):
    """Returns the condition's first true value."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(every_s)
    return value


def files_holding(folder, text):
    while True:
        with contextlib.suppress(FileNotFoundError):  # a rewrite has replaced one meanwhile
            return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


_ports_given = set()


def free_port():
    """Never the same twice: the kernel may offer a port again while its first taker has yet to bind it."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def server_binary(kind):
    if kind == "valkey":
        return embedded.bundled_server()
    return shutil.which("redis-server") or pytest.skip("redis-server is not installed")


class RedisServer:
    """A server on a Unix socket of its own. `options` end its command line, and `wrapper` begins it."""

    def __init__(self, kind="valkey", options=(), durable=False, wrapper=()):
        self.folder = Path(tempfile.mkdtemp(prefix="bonsaiq-test-"))
        self.url = embedded.socket_url(self.folder)
        _, *settings = embedded.server_command(self.folder, self.folder if durable else None)
        self._command = [*wrapper, server_binary(kind), *settings, *map(str, options)]
        self.client = connect(self.url)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "Redis to start")

    def _answers(self):
        assert self.process.poll() is None, f"Redis exited: {self._command}"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """It comes back empty unless it is durable."""
        self.stop()
        self.start()

    def drop_connections(self):
        for kind in ("normal", "pubsub"):
            with contextlib.suppress(redis.ConnectionError):
                self.client.client_kill_filter(_type=kind, skipme=True)

    def close(self):
        self.stop()
        self.client.close()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["valkey", "redis"])
def any_redis_server(request):
    """The bundled Valkey, then the system's redis-server."""
    with RedisServer(request.param) as server:
        yield server
