"""The two routes of the Hugging Face Hub that a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Repository: file name: content.
        self.repos = {}
        # Repository: the token that opens its files.
        self.gated = {}
        self.requests = 0
        self.downloads = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)", path) or re.fullmatch(r"/(.+?)/resolve/\w+/(.+)", path)
        if not match or match[1] not in hub.repos:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        repo, files = match[1], hub.repos[match[1]]
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if match.lastindex == 1:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, {}, json.dumps(listing).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if match[2] not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(match[2])
        content = files[match[2]]
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
