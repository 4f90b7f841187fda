"""Workers with real engines on a real Redis, which take turns on the test's thread so that it can stop them anywhere.

Their models are so small that splitting would never pay, so each worker is told that it is slow.
"""

import asyncio
import contextlib
import itertools
import time

import redis

from bonsaiq.native.engine import instruction_sets
from bonsaiq.protocol.events import Progress, unpack_event
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.connection import connect
from bonsaiq.queue.keys import OWN_PREFIX, log_key
from bonsaiq.queue.member import Member
from bonsaiq.queue.records import Tenant, WorkerInfo
from bonsaiq.queue.wire import Wire
from bonsaiq.worker.fleet.slots import Slots
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from bonsaiq.worker.split import plan
from tests.support.engines import random_tokens
from tests.support.fake_worker import version_of
from tests.support.runner import Driver, Log, generation

CONTEXT = 2048
LAYER_S = 0.002
_numbers = itertools.count()


def request(length, seed=0, start=(), **fields):
    prompt = [*start, *random_tokens(length - len(start), seed)]
    return generation(prompt, **{"max_tokens": 6, "top_logprobs": 4, "seed": 3, "ignore_eos": True, **fields})


def mixed(number):
    """Each worker has other kernels and threads than the one before, and every second one no MTP head."""
    sets = [name for name in instruction_sets() if name != "scalar"] + ["scalar"]
    return {
        "instruction_set": sets[number % len(sets)],
        "threads": 1 + number % 3,
        "max_draft_rows": 3 * (number % 2 == 0),
    }


def always_lend_the_ffn(monkeypatch):
    monkeypatch.setattr(plan, "_finer_cuts", lambda _, layers: [(layers, True)])


def open_model(model, instruction_set=None, **options):
    sizes = {"slots": 2, "parking_places": 1, "ctx_size": CONTEXT, "threads": 1, "kv_type": "q8", "checkpoints": 8}
    return load(model, instruction_set, **sizes | {"max_draft_rows": 3, "splits": True} | options)


@contextlib.contextmanager
def lone_driver(model, store=None, **options):
    with (
        contextlib.closing(open_model(model, **options)) as loaded,
        contextlib.closing(Runner(loaded, fixed_drafts=True, store=store, identity="model")) as runner,
    ):
        yield Driver(runner)


def alone(model, body):
    with lone_driver(model) as driver:
        return driver.run(body)


def outcome(log):
    """The reply, and the prompt's log-probabilities by position."""
    scores = {}
    for event in progress_of(log):
        end = min(event.processed + 1, event.total)
        scores |= dict(enumerate(event.logprobs, end - len(event.logprobs)))
    return log.reply, scores


def progress_of(log):
    return [event for event in log if isinstance(event, Progress)]


class Worker(contextlib.ExitStack):
    def __init__(self, url, model, *, layer_s=LAYER_S, store=None, patience_s=60, **options):
        super().__init__()
        self.name = f"worker-{next(_numbers)}"
        self.loaded = loaded = self.enter_context(contextlib.closing(open_model(model, **options)))
        client = self.enter_context(connect(url))
        self.wire = self.enter_context(contextlib.closing(Wire(client, patience_s)))
        self.runner = Runner(loaded, fixed_drafts=True, store=store, identity="model", wire=self.wire)
        self.callback(self.runner.close)
        self.kit = self.runner.splitter.kit
        self.kit.layer_s, self.kit.note = layer_s, lambda *_: None
        version = version_of(loaded.card)
        self.fingerprint = version.fingerprint
        places = {"slots": options.get("slots", 2), "parking_places": 1, "context_limit": loaded.plan.ctx_size}
        info = WorkerInfo(name=self.name, model=version.fingerprint, host="test", pid=0, lease_s=3600, **places)
        self.member = Member(client, info, version, loaded.card, {})
        self.slots = Slots(self.runner, self.member, WorkerMetrics(), self.runner.splitter)
        self.member.register()

    def turn(self):
        with contextlib.suppress(redis.ConnectionError):
            self.slots.exchange()
            if self.slots.busy and not self.slots.outbox.unsent:
                self.slots.step()
            elif not self.slots.busy:
                self.runner.write_out(0)

    @property
    def is_helping(self):
        return self.runner.splitter.is_helping


class Crowd(contextlib.ExitStack):
    def __init__(self, server, model):
        super().__init__()
        self.server, self.model = server, model
        # Those that get turns. One that is taken out is frozen.
        self.workers = []

    def add(self, **options):
        worker = self.enter_context(Worker(self.server.url, self.model, **options))
        self.workers.append(worker)
        self.listen(worker)
        self.until(lambda: worker.wire.is_listening, [])
        worker.turn()
        return worker

    def listen(self, worker):
        """Redis posts a part only for a worker that hears its wake-up."""
        self.enter_context(self.server.client.pubsub()).subscribe(f"rq:pubsub:{worker.name}")
        self.until(lambda: self.server.client.pubsub_numsub(f"rq:pubsub:{worker.name}")[0][1], [])

    def submit(self, body, to=None, tenant="tenant", **options):
        """The job goes to the worker `to`, or the first."""

        async def enqueue():
            async with QueueClient(self.server.url) as queue:
                return await queue.enqueue(self.workers[0].fingerprint, Tenant(name=tenant), [body], **options)

        (job_id,), worker = asyncio.run(enqueue()).job_ids, to or self.workers[0]
        self.until(lambda: job_id in worker.slots.held or self.log(job_id), [worker])
        return job_id

    def until(self, condition, workers=None):
        give_up_at = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < give_up_at, "it never came about"
            for worker in self.workers if workers is None else workers:
                worker.turn()
            time.sleep(0)

    def log(self, job_id):
        return Log(unpack_event(entry[b"e"]) for _, entry in self.server.client.xrange(log_key(job_id)))

    def last_event(self, job_id):
        entries = self.server.client.xrevrange(log_key(job_id), count=1)
        return unpack_event(entries[0][1][b"e"]) if entries else None

    def read_to(self, job_id, position):
        self.until(lambda: (event := self.last_event(job_id)) and event.processed >= position)

    def finish(self, job_id):
        self.until(lambda: Log(filter(None, [self.last_event(job_id)])).ended)
        return self.log(job_id)

    def run(self, body, **options):
        return self.finish(self.submit(body, **options))

    def parts(self):
        client = self.server.client
        return [key for key in client.scan_iter("rq:job:*") if client.hget(key, "description") == b"part"]

    def assert_nothing_is_left(self):
        for worker in self.workers * 2:
            worker.turn()
        client = self.server.client
        assert not self.parts()
        for pattern in (
            "*::parts*",
            "rq:execution*",
            "*:executions",
            f"{OWN_PREFIX}partners:*",
            f"{OWN_PREFIX}unread:*",
        ):
            assert not client.keys(pattern)
        assert not [queue for queue in client.smembers("rq:queues") if queue.endswith(b"::parts")]
        for worker in self.workers:
            tier = worker.runner.cache.tier
            held = [page for entry in tier.cached for page in entry.pages]
            assert not worker.is_helping and tier.pages.owners == [held.count(page) for page in range(tier.pages.size)]


def kill(crowd, worker):
    worker.wire.close()
    freeze(crowd, worker)


def freeze(crowd, worker):
    """For a lease, in which the others run on as far as they can."""
    crowd.workers.remove(worker)
    for other in crowd.workers * 60:
        other.turn()
    worker.member.leave(died=True)
