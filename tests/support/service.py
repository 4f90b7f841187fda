"""Real bonsaiq processes. Each logs to a file, and is killed when its `with` block ends."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from bonsaiq.queue.connection import connect
from bonsaiq.queue.member import worker_of_process
from tests.support.paths import ROOT, SAPLING
from tests.support.redis_server import wait_until

BONSAIQ = [sys.executable, "-m", "bonsaiq.cli"]


class Process:
    def __init__(self, *words, command=BONSAIQ, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, words)], stdout=log, stderr=log, cwd=ROOT, env=os.environ | (environment or {})
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    def wait_until(self, condition, what, timeout_s=120):
        """Fails at once, with the log, if the process exits first."""

        def met():
            assert self.process.poll() is None, self.log
            return condition()

        try:
            return wait_until(met, what, timeout_s, every_s=0.03)
        except BaseException:
            self.process.kill()
            raise

    def wait_for_log(self, pattern, timeout_s=120):
        return self.wait_until(lambda: re.search(pattern, self.log), f"{pattern!r} in the log", timeout_s)

    def signal(self, signum):
        self.process.send_signal(signum)

    def wait(self):
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Worker(Process):
    """`bonsaiq worker` on one thread. Call `ready` before use; several can load at once until then."""

    def __init__(self, redis_url, *options, model=SAPLING, **keywords):
        self._redis_url = redis_url
        super().__init__("worker", "--redis-url", redis_url, "--model", model, "--threads", 1, *options, **keywords)

    def ready(self):
        with connect(self._redis_url) as client:
            self.name = self.wait_until(lambda: worker_of_process(client, self.pid), "the worker to register")
        return self


class Serve(Process):
    """`bonsaiq serve`, on port 0 unless `options` name another. It can serve once the constructor returns."""

    def __init__(self, *options, model=SAPLING, timeout_s=120, **keywords):
        super().__init__("serve", *(["--model", model] if model else []), "--port", 0, *options, **keywords)
        self.url, self.redis_url = self.wait_for_log(
            r"(?s)serving at (\S+)\. .* info --url '?([^\s']+)", timeout_s
        ).groups()
        self.http = httpx.Client(base_url=self.url, timeout=timeout_s, trust_env=False)

    def close(self):
        self.http.close()
        super().close()
