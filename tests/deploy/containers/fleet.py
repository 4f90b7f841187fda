"""What Compose and the cluster have in common: an API to ask, and clients that keep asking."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.redis_server import wait_until

VERSIONS = [f"garden/model@{digit * 40}" for digit in "12"]
ENCODER = f"garden/encoder@{'3' * 40}"
SHORT = [
    {
        "prompt": f"Tree {seed} wants sun, and a maple wants shade. " * 6,
        "max_tokens": 48,
        "ignore_eos": True,
        "seed": seed,
    }
    for seed in range(4)
]
# It lasts while a container is frozen from outside.
LONG = {"prompt": "Once", "max_tokens": 3000, "ignore_eos": True, "seed": 1}
PATIENCE_S = 300


def eventually(condition, what):
    return wait_until(condition, what, PATIENCE_S, every_s=0.25)


class Client:
    """Each request has a new connection, which a Service may send to any pod."""

    def __init__(self, url, key=None):
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def workers(self):
        """The names of those that take jobs."""
        with contextlib.suppress(httpx.HTTPError):
            return {worker["name"] for worker in self.get("/v1/status")["workers"] if not worker["draining"]}
        return set()

    def complete(self, body):
        return self.http.post("/v1/completions", json=body).raise_for_status().json()

    def pieces(self, body):
        with self.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            for line in response.raise_for_status().iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event, event
                    yield "".join(choice["text"] for choice in event["choices"])
        raise AssertionError("the stream was cut off")

    def text(self, body):
        return "".join(self.pieces(body))

    def submit(self, body):
        return self.http.post("/v1/jobs", json=body).raise_for_status().json()["id"]

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def begun(self, job_id):
        return wait_until(lambda: (job := self.job(job_id)).get("text") and job, "a token", PATIENCE_S, every_s=0.05)

    def ended(self, job_id):
        return eventually(lambda: (job := self.job(job_id))["status"] not in ("queued", "running") and job, "the job")


class Fleet(Client):
    """A subclass runs the deployment, and knows a container by its host name."""

    def __init__(self, url, key):
        super().__init__(url, key)
        self.version = VERSIONS[0]
        self._replies = {}

    def wait_for_workers(self, count, but=()):
        return eventually(lambda: len(names := self.workers()) == count and not names & set(but) and names, "workers")

    def undisturbed(self, body):
        """The reply of the version that is deployed. Call it at rest first."""
        key = self.version, json.dumps(body)
        if key not in self._replies:
            self._replies[key] = self.text(body | {"cache_prompt": False})
        return self._replies[key]

    def signal(self, worker, name):
        self.execute(host_of(worker), "sh", "-c", f"kill -{name} $(pidof -x bonsaiq)")

    @contextlib.contextmanager
    def frozen(self, *workers):
        """Keeps their replies open, however fast the machine is."""
        for worker in workers:
            self.signal(worker, "STOP")
        try:
            yield
        finally:
            for worker in workers:
                self.signal(worker, "CONT")

    @contextlib.contextmanager
    def under_load(self, may_refuse=False):
        """Three clients ask throughout. Each reply must be that of the version before or of the version after."""
        before = [self.undisturbed(body) for body in SHORT]
        done, replies = threading.Event(), []

        def keep_asking(index):
            while not done.is_set():
                index = (index + 1) % len(SHORT)
                try:
                    replies.append((index, self.text(SHORT[index])))
                except httpx.HTTPStatusError as error:
                    assert may_refuse and error.response.status_code == 503, error
                done.wait(0.5)

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(keep_asking, index) for index in range(3)]
            try:
                yield
                count = len(replies)
                eventually(lambda: len(replies) > count + 2 or any(client.done() for client in clients), "replies")
            finally:
                done.set()
        for client in clients:
            client.result()
        for index, text in replies:
            assert text in (before[index], self.undisturbed(SHORT[index]))


def host_of(worker):
    return worker.rsplit("-", 2)[0]
