"""A fleet of real processes on one Redis, and a client that survives whatever happens to them."""

import contextlib
import time
import uuid

import httpx

from tests.api.harness import named_events
from tests.fleet import faulty_worker
from tests.support.redis_server import RedisServer, free_port, wait_until
from tests.support.service import Process, Worker

LEASE_S = 2
SECRET = "zanzibar"
# Every token is constrained, and the reply cannot end early.
GRAMMAR = 'root ::= "[" item (", " item){400} "]"\nitem ::= "(" [a-z]{1,6} " " [0-9]{1,3} ")"'


def request(seed, max_tokens=60, **fields):
    sampling = {"seed": seed, "dry_multiplier": 1.5, "dry_allowed_length": 1, "dry_sequence_breakers": ["\n"]}
    return {"prompt": f"The {SECRET} list {seed}:", "max_tokens": max_tokens, "grammar": GRAMMAR, **sampling, **fields}


class Client(contextlib.ExitStack):
    def __init__(self, ports):
        super().__init__()
        self.ports = ports
        self.http = self.enter_context(httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits()))

    def url(self, path, replica=0):
        return f"http://127.0.0.1:{self.ports[replica % len(self.ports)]}{path}"

    def call(self, method, path, tenant="default", headers=None, **options):
        """Tries each API in turn until one gives an answer that is not a 503."""
        headers = {"X-Tenant": tenant, **(headers or {})}
        replicas = iter(range(10**9))

        def answer():
            with contextlib.suppress(httpx.TransportError):
                response = self.http.request(method, self.url(path, next(replicas)), headers=headers, **options)
                return response if response.status_code != 503 else None

        response = wait_until(answer, f"an answer to {path}", timeout_s=120, every_s=0.05)
        assert response.is_success, response.text
        return response

    def submit(self, body, tenant="default"):
        return self.call("POST", "/v1/jobs", tenant, {"Idempotency-Key": uuid.uuid4().hex}, json=body).json()["id"]

    def job(self, job_id, tenant="default"):
        return self.call("GET", f"/v1/jobs/{job_id}", tenant).json()

    def events(self, job_id, tenant="default", replica=0):
        """(name, data) of each event, as an SSE client that reconnects with Last-Event-ID gets them."""
        headers = {"X-Tenant": tenant}
        give_up_at = time.monotonic() + 240
        while time.monotonic() < give_up_at:
            url = self.url(f"/v1/jobs/{job_id}/events", replica)
            with contextlib.suppress(httpx.TransportError), self.http.stream("GET", url, headers=headers) as response:
                assert response.status_code in (200, 503), response.read()
                for event_id, name, data in named_events(response.iter_lines()):
                    headers["Last-Event-ID"] = event_id
                    yield name, data
                    if name in ("done", "error"):
                        return
            replica += 1
            time.sleep(0.05)
        raise TimeoutError(f"job {job_id} did not end")

    def run(self, body, tenant="default"):
        return reply_of(self.events(self.submit(body, tenant), tenant))

    def metric(self, name):
        lines = self.call("GET", "/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name}{{", f"{name} ")))


class Fleet(Client):
    def __init__(self, kind, *, durable=False, apis=1):
        super().__init__([free_port() for _ in range(apis)])
        self.redis = self.enter_context(RedisServer(kind, durable=durable))
        self.processes = []
        self.apis = [self.start_api(port) for port in self.ports]

    def start_api(self, port):
        return self._own(Process("api", "--redis-url", self.redis.url, "--port", port))

    def start_worker(self, *options, step_s=0.01, layer_s=0, **keywords):
        options = ("--name", "sapling", "--ctx-size", 1024, "--draft", 0, "--lease", LEASE_S, *options)
        keywords |= {"command": faulty_worker.COMMAND, "environment": {"STEP_S": str(step_s), "LAYER_S": str(layer_s)}}
        return self._own(Worker(self.redis.url, *options, **keywords))

    def start_workers(self, count, *options, **keywords):
        return [worker.ready() for worker in [self.start_worker(*options, **keywords) for _ in range(count)]]

    def _own(self, process):
        self.processes.append(self.enter_context(process))
        return process

    def assert_clean_logs(self):
        for process in self.processes:
            assert SECRET not in process.log and "Traceback" not in process.log, process.log


def reply_of(events):
    """All that the promise covers: each token event, and the end less its timings and cache hits."""
    *earlier, (name, last) = events
    assert name == "done", last
    usage = last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]
    return [data for name, data in earlier if name == "token"], last["finish_reason"], usage


def take_tokens(events, count):
    taken = []
    while sum(name == "token" for name, _ in taken) < count:
        taken.append(next(events))
    return taken
