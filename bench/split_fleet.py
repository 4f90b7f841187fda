"""A Redis, an API and one-thread workers, each on a core of its own, for the benchmarks of split prefill."""

import os
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import httpx

from bench.peers import BUILD
from bench.servers import HOST, TIMEOUT_S, Json, Word
from tests.support.redis_server import RedisServer, free_port
from tests.support.service import BONSAIQ, Process, Worker


def two_cores() -> list[int]:
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise SystemExit("This needs two cores.")
    return cores[:2]


class PinnedFleet(ExitStack):
    """Its workers share a prompt store, as those of one machine do by default."""

    def __init__(self, model: Path, context: int, redis_options: Sequence[Word] = ()) -> None:
        super().__init__()
        BUILD.mkdir(exist_ok=True)
        self.workers: list[Worker] = []
        self._model, port = model, free_port()
        with ExitStack() as stack:
            self._flags = (
                "--ctx-size",
                context,
                "--data-dir",
                stack.enter_context(tempfile.TemporaryDirectory(dir=BUILD)),
            )
            self.redis = stack.enter_context(RedisServer(options=redis_options))
            stack.enter_context(Process("api", "--redis-url", self.redis.url, "--port", port)).wait_for_log("Listening")
            url = f"http://{HOST}:{port}"
            self._http = stack.enter_context(httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False))
            self.push(stack.pop_all())

    def add_worker(self, *flags: Word, inside: Sequence[str] = ()) -> None:
        """On the first core that has none alive. `inside` is a command that runs the rest."""
        self.workers = [worker for worker in self.workers if worker.process.poll() is None]
        taken = {core for worker in self.workers for core in os.sched_getaffinity(worker.pid)}
        command = [*inside, "taskset", "--cpu-list", str(min(set(two_cores()) - taken)), *BONSAIQ]
        worker = Worker(self.redis.url, *self._flags, *flags, model=self._model, command=command)
        self.workers.append(self.enter_context(worker).ready())

    def complete(self, prompt_tokens: int, reply_tokens: int = 1, tenant: str = "default") -> tuple[float, Json]:
        """The seconds that a prompt takes which no cache has, and the reply's timings."""
        prompt = [random.randrange(256) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "n_predict": reply_tokens, "ignore_eos": True}
        began = time.perf_counter()
        response = self._http.post("/completion", json=body, headers={"X-Tenant": tenant}).raise_for_status()
        return time.perf_counter() - began, response.json()["timings"]
