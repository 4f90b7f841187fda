"""A reverse proxy that serves the API under a base path, and nothing outside it."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

BASE = "/team/llm"


@contextmanager
def proxied(url):
    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(BASE):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            target, headers = url + self.path.removeprefix(BASE), self.headers.items()
            with suppress(OSError), client.stream(self.command, target, headers=headers, content=body) as response:
                self.send_response_only(response.status_code)
                for name, value in response.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                for chunk in response.iter_raw():
                    self.wfile.write(chunk)

        do_GET = do_POST = do_DELETE = forward

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{BASE}"
        finally:
            server.shutdown()
