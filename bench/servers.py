"""`bonsaiq serve` and llama-server on loopback, and a client that takes little CPU from the server it times."""

import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from bench.peers import BUILD, Peers
from tests.support.redis_server import free_port, wait_until

HOST = "127.0.0.1"
TIMEOUT_S = 600
_EXIT_S = 30

Json = dict[str, Any]
Word = str | int | Path


@dataclass(frozen=True)
class Stream:
    """One streamed reply. Times are those of `time.perf_counter`."""

    sent_at: float
    events: list[tuple[float, Json]]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    # From starting the process to its first 200 on /health.
    ready_s: float
    metrics_port: int | None = None

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def post(self, path: str, body: Json) -> Any:
        with _request(self.port, path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: Json) -> Stream:
        sent_at = time.perf_counter()
        with _request(self.port, path, body | {"stream": True}) as response:
            lines = [(time.perf_counter(), line) for line in response]
        events = [(at, json.loads(line.removeprefix(b"data:"))) for at, line in lines if line.startswith(b"data: {")]
        if failures := [event["error"] for _, event in events if event.get("error")]:
            raise RuntimeError(f"{path} failed: {failures[0]}")
        return Stream(sent_at, events)

    def worker_metric(self, name: str) -> dict[str, float]:
        """The first worker's samples of this name, by their labels' values joined with commas."""
        assert self.metrics_port is not None
        with _request(self.metrics_port, "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return {",".join(sample.labels.values()): sample.value for sample in samples}


@contextmanager
def bonsaiq_server(
    model: Word, *flags: Word, environment: Mapping[str, str] | None = None, launcher: Sequence[Word] = ()
) -> Iterator[Server]:
    """`launcher` is a command that runs the rest, such as taskset."""
    port, metrics_port = free_port(), free_port()
    command = [*launcher, sys.executable, "-m", "bonsaiq.cli", "serve", "--model", model, *flags]
    command += ["--host", HOST, "--port", port, "--metrics-port", metrics_port]
    # Not the temporary folder, which may lie in memory, where syncing costs nothing.
    BUILD.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as data,
        _serving([*command, "--data-dir", data], port, environment or {}) as (pid, ready_s),
    ):
        yield Server(port, pid, ready_s, metrics_port)


@contextmanager
def llama_server(peers: Peers, model: Path, *flags: Word) -> Iterator[Server]:
    port = free_port()
    command = [peers.program("llama-server"), "--model", model, *flags, "--host", HOST, "--port", port]
    with _serving(command, port, {}) as (pid, ready_s):
        yield Server(port, pid, ready_s)


@contextmanager
def _serving(command: Sequence[Word], port: int, environment: Mapping[str, str]) -> Iterator[tuple[int, float]]:
    words = [str(word) for word in command]
    # A flag that the shell has set for another purpose would change what is measured.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("BONSAIQ_", "LLAMA_ARG_"))}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=inherited | environment)

        def is_ready() -> bool:
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{' '.join(words)} ended with {process.returncode}:\n{log.read()[-2000:]}")
            try:
                with _request(port, "/health"):
                    return True
            except (OSError, RuntimeError):
                return False

        try:
            wait_until(is_ready, f"a server on port {port}", TIMEOUT_S, every_s=0.1)
            yield process.pid, time.perf_counter() - began
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(_EXIT_S)
            finally:
                process.kill()


@contextmanager
def _request(port: int, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_S)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if not 200 <= response.status < 300:
            raise RuntimeError(f"{path} answered {response.status}: {response.read(500).decode(errors='replace')}")
        yield response
