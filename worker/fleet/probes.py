"""A worker's HTTP port: its metrics and its probes. Threads of their own answer, so a long load or step delays none."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Collection
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.monitoring.metrics import STATES, State, WorkerMetrics

# A restart cures neither a slow load nor an absent Redis, so only a stuck worker fails /livez.
_PASSES_IN: dict[str, Collection[State]] = {
    "/startupz": set(STATES) - {"loading"},
    "/readyz": {"serving"},
    "/livez": set(STATES) - {"stuck"},
}


class ProbeServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, metrics: WorkerMetrics) -> None:
        self.metrics = metrics
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise BonsaiqError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=self.serve_forever, args=(None,), name="probes", daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 10

    def do_GET(self) -> None:
        metrics, path = self.server.metrics, self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(HTTPStatus.OK, generate_latest(metrics.registry), CONTENT_TYPE_LATEST)
        elif path in _PASSES_IN:
            state = metrics.state()
            status = HTTPStatus.OK if state in _PASSES_IN[path] else HTTPStatus.SERVICE_UNAVAILABLE
            self._answer(status, f"{state}\n".encode())
        else:
            self._answer(HTTPStatus.NOT_FOUND, f"This port has /metrics, {', '.join(_PASSES_IN)}.\n".encode())

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a prober that gave up
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass
