"""The two routes of the Hugging Face Hub that a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.url = f"http://{address}:{self.server_port}"
        # "owner/repo", or "owner/repo@REVISION" for a branch, a tag or a given commit: file name: content.
        self.repos = {}
        # Repository: the token that opens its files.
        self.gated = {}
        # File name: what to do in place of sending the second half of it.
        self.interruptions = {}
        # Files that are listed, but refused.
        self.withheld = set()
        self._commits = {}
        self.requests = 0
        self.downloads = []
        # File name: the most of its first bytes that were asked for apart. A mirror may send the whole file instead.
        self.beginnings = {}
        self.has_ranges = True

    def resolve(self, repo, revision):
        """The commit and its files, or None. A commit that has been named once stays."""
        if files := self.repos.get(repo if revision == "main" else f"{repo}@{revision}"):
            commit = (
                revision
                if len(revision) == 40
                else hashlib.sha1(repr(sorted(files)).encode() + b"".join(files.values())).hexdigest()
            )
            self._commits[repo, commit] = commit, dict(files)
            return commit, files
        return self._commits.get((repo, revision))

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
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        match = listing or re.fullmatch(r"/(.+?)/resolve/(\w+)/(.+)", path)
        if not match or match[1] not in {name.split("@")[0] for name in hub.repos}:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        repo = match[1]
        if not (found := hub.resolve(repo, match[2] or "main")):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if listing:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, {}, json.dumps(info).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if match[3] in hub.withheld:
            return self._reply(403, {})
        if match[3] not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[match[3]]
        if beginning := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            end = hub.beginnings[match[3]] = min(int(beginning[1]) + 1, len(content))
            if not hub.has_ranges:
                return self._reply(200, {}, content)
            return self._reply(206, {"Content-Range": f"bytes 0-{end - 1}/{len(content)}"}, content[:end])
        if self.command == "GET":
            hub.downloads.append(match[3])
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return self._reply(200, headers, content, hub.interruptions.get(match[3]))

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b"", interruption=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if interruption else body)
            if interruption:
                interruption()

    def log_message(self, *_):
        pass
