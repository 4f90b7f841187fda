"""One API process under many open streams and queued jobs. The client is bare sockets, so that it costs little."""

import asyncio
import json
import math
import multiprocessing
import re
import resource
import statistics
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from string import ascii_lowercase

import psutil
import uvloop

from bonsaiq.protocol.events import Logprobs
from tests.api.harness import Api
from tests.api.served import served, user
from tests.support.fake_worker import FakeStepper, FakeWorker, hashed_reply
from tests.support.redis_server import RedisServer

_PROCESSES = multiprocessing.get_context("spawn")


def counting_reply(generation):
    """The alphabet, again and again, so that a reader can tell that no token is missing or doubled."""
    extra = {}
    if generation.top_logprobs is not None:
        top = [(token, -math.sqrt(token + 2)) for token in range(generation.top_logprobs)]
        extra["logprobs"] = (Logprobs(chosen=-0.5, top=top),)
    for letter, event in zip(cycle(ascii_lowercase), hashed_reply(generation)):
        fields = {"tokens": (served().tokenizer.token_id(letter),), "text": letter}
        yield event.model_copy(update=extra | fields) if event.kind == "tokens" else event


def _work(redis_url, name, slots, step_s, ready, go):
    stepper = FakeStepper(counting_reply, step_s, chunk=8192)
    stepper.gate = go
    card = served().card.model_copy(update={"name": name})
    FakeWorker(redis_url, stepper, card, slots=slots, parking_places=0, lease_s=600)
    ready.set()
    time.sleep(3600)


@contextmanager
def timed_worker(redis_url, slots, step_s, name="sapling"):
    """A worker process whose every step takes `step_s`. It makes none until the event that this yields is set."""
    ready, go = _PROCESSES.Event(), _PROCESSES.Event()
    process = _PROCESSES.Process(target=_work, args=(redis_url, name, slots, step_s, ready, go), daemon=True)
    process.start()
    try:
        assert ready.wait(120)
        yield go
    finally:
        process.kill()
        process.join()


class Connection:
    @classmethod
    async def open(cls, port):
        connection = cls()
        connection.reader, connection.writer = await asyncio.open_connection("127.0.0.1", port)
        return connection

    async def send(self, method, path, body=None, tenant="default"):
        """Returns the status, once the response's head has come."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode() if body else b""
        head = f"{method} {path} HTTP/1.1\r\nX-Tenant: {tenant}\r\nContent-Length: {len(content)}\r\n\r\n"
        self.writer.write(head.encode() + content)
        self.head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        return int(self.head.split()[1])

    async def json(self):
        return json.loads(await self.reader.readexactly(self._content_length()))

    async def chunks(self):
        while size := int(await self.reader.readline(), 16):
            yield (await self.reader.readexactly(size + 2))[:-2]
        await self.reader.readline()

    async def skip_body(self):
        """Returns its size, and never holds it whole."""
        if "content-length: " not in self.head:
            return sum([len(chunk) async for chunk in self.chunks()])
        return len(await self.reader.readexactly(self._content_length()))

    def _content_length(self):
        return int(self.head.split("content-length: ")[1].split()[0])

    def close(self):
        self.writer.close()


def text_of(stream):
    """Of a chat stream or a job's."""
    frames = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    deltas = [frame["choices"][0]["delta"] if "choices" in frame else frame for frame in frames]
    return "".join(delta.get("content") or delta.get("text") or "" for delta in deltas)


def peak_memory_mb(api):
    status = Path(f"/proc/{api.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def cpu_s(process):
    return sum(process.cpu_times()[:2])


async def _probe_ms(port, until):
    """How long /livez takes, again and again."""
    connection, times = await Connection.open(port), []
    while not until():
        began = time.perf_counter()
        assert await connection.send("GET", "/livez") == 200
        await connection.json()
        times.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(0.02)
    connection.close()
    return times


async def _load(api, go, streams, jobs, tenants, tokens, idle_s):
    process, figures = psutil.Process(api.process.pid), {}
    body = {"messages": user("Count."), "enable_thinking": False, "max_tokens": tokens}
    backlog = body | {"priority": "background"}
    figures["memory at the start, MB"] = process.memory_info().rss / 1e6

    async def open_stream(index):
        connection, tenant = await Connection.open(api.port), f"tenant-{index % tenants}"
        if index % 2:
            assert await connection.send("POST", "/v1/chat/completions", body | {"stream": True}, tenant) == 200
        else:
            assert await connection.send("POST", "/v1/jobs", body, tenant) == 202
            assert (
                await connection.send("GET", f"/v1/jobs/{(await connection.json())['id']}/events", None, tenant) == 200
            )
        return connection

    async def submit(indexes):
        connection = await Connection.open(api.port)
        for index in indexes:
            assert await connection.send("POST", "/v1/jobs", backlog, f"tenant-{index % tenants}") == 202
            await connection.json()
        connection.close()

    async def read(connection):
        stream = b"".join([chunk async for chunk in connection.chunks()])
        connection.close()
        return stream

    connections = await asyncio.gather(*map(open_stream, range(streams)))
    began, cpu_before, indexes = time.perf_counter(), cpu_s(process), iter(range(jobs))
    await asyncio.gather(*(submit(indexes) for _ in range(8)))
    figures["jobs accepted a second"] = jobs / (time.perf_counter() - began)
    figures["CPU for each job accepted, ms"] = 1000 * (cpu_s(process) - cpu_before) / jobs
    figures["jobs queued"] = sum(queue["queued"] for queue in api.http.get("/v1/status").json()["queues"])
    figures["memory with all streams open, MB"] = process.memory_info().rss / 1e6

    cpu_before = cpu_s(process)
    await asyncio.sleep(idle_s)
    figures["CPU while they all wait, % of a core"] = 100 * (cpu_s(process) - cpu_before) / idle_s

    began, cpu_before = time.perf_counter(), cpu_s(process)
    go.set()
    reading = asyncio.gather(*map(read, connections))
    probes = await _probe_ms(api.port, reading.done)
    figures["tokens streamed a second"] = streams * tokens / (time.perf_counter() - began)
    figures["CPU for each streamed token, µs"] = 1e6 * (cpu_s(process) - cpu_before) / (streams * tokens)
    figures["/livez meanwhile, median ms"] = statistics.median(probes)
    figures["/livez meanwhile, worst ms"] = max(probes)
    expected = "".join(islice(cycle(ascii_lowercase), tokens))
    figures["streams with exactly their tokens"] = sum(text_of(stream) == expected for stream in await reading)
    return figures


def hold_and_stream(*, streams, jobs, tenants, tokens, step_s, idle_s):
    """Open the streams, half on each kind of route; queue the jobs behind them; then let one worker serve them."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, streams + 1024), hard_limit))
    with RedisServer() as redis, Api(redis.url) as api, timed_worker(redis.url, streams, step_s) as go:
        assert api.http.get("/health").is_success
        return uvloop.run(_load(api, go, streams, jobs, tenants, tokens, idle_s))
