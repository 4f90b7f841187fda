"""Real queue workers over a model that only pretends to compute."""

import threading
import time
import zlib
from dataclasses import dataclass

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.events import Done, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.connection import connect
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.queue.scripts import run_script
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.fleet.rq_worker import SlotWorker
from bonsaiq.worker.stepper import Update
from tests.support.redis_server import wait_until

FAKE_CARD = ModelCard(
    name="fake",
    tokenizer_json="{}",
    vocab_size=1000,
    chat_template=None,
    bos_token=None,
    eos_token=None,
    add_bos=False,
    end_tokens=(),
    sampling_defaults={},
    trained_context=1 << 20,
    context_limit=1 << 20,
)


def version_of(card=FAKE_CARD, weights="1", kv_type="q8", **more):
    return ModelVersion.of(card, weights=weights, kv_type=kv_type, device="cpu", numerics=0, **more)


def hashed_tokens(generation, weights="1"):
    key = repr((weights, generation.prompt, generation.sampling.seed, generation.choice)).encode()
    return [zlib.crc32(key, position) % 1000 for position in range(generation.max_tokens)]


def hashed_reply(generation, weights="1"):
    """`max_tokens` tokens that depend on the request and the weights alone."""
    for token in hashed_tokens(generation, weights):
        yield Tokens(tokens=(token,), text=f" {token}")
    counts = {"prompt_tokens": len(generation.prompt), "completion_tokens": generation.max_tokens}
    yield Done(reason="limit", prompt_ms=1, predicted_ms=1, **counts)


@dataclass
class _Job:
    generation: Generation
    events: object
    unread: int
    resumed: bool
    parked: bool = False


class FakeStepper:
    """Reads prompts in chunks, then gives one event a step from `reply(generation)`, which ends in Done or Failed."""

    def __init__(self, reply=hashed_reply, step_s=0.0, chunk=64):
        self.reply, self.step_s, self.chunk = reply, step_s, chunk
        self.jobs = {}
        # Every (tenant, generation) that was started, in order.
        self.started = []
        self.steps = 0
        # While this is clear, a step hangs and shows no progress.
        self.gate = threading.Event()
        self.gate.set()

    def start(self, job_id, tenant, generation, history):
        events = iter(self.reply(generation))
        for _ in history:
            next(events)
        unread = len(generation.prompt) + sum(len(event.tokens) for event in history)
        self.jobs[job_id] = _Job(generation, events, unread, bool(history))
        self.started.append((tenant, generation))

    def park(self, job_id):
        self.jobs[job_id].parked = True

    def unpark(self, job_id):
        self.jobs[job_id].parked = False

    def release(self, job_id):
        self.jobs.pop(job_id, None)

    def step(self):
        self.gate.wait()
        if self.step_s:
            time.sleep(self.step_s)
        self.steps += 1
        return [self._advance(job_id, job) for job_id, job in list(self.jobs.items()) if not job.parked]

    def _advance(self, job_id, job):
        events = []
        prefilled = min(job.unread, self.chunk)
        job.unread -= prefilled
        if prefilled and not job.resumed:
            total = len(job.generation.prompt)
            events.append(Progress(processed=total - job.unread, total=total, elapsed_ms=1))
        if not job.unread:
            events.append(next(job.events))
            if events[-1].kind in ("done", "failed"):
                self.release(job_id)
        return Update(job_id, events, prefilled)

    def write_out(self, timeout_s, *, stopping=False):
        return True

    def progress(self):
        return self.steps


class FakeWorker:
    """A SlotWorker on a thread, as a context manager. It is registered once the constructor returns."""

    def __init__(
        self,
        url,
        stepper=None,
        card=FAKE_CARD,
        *,
        weights="1",
        metrics=None,
        **settings,
    ):
        self.stepper = stepper or FakeStepper(lambda generation: hashed_reply(generation, weights))
        version = version_of(card, weights)
        self.fingerprint = version.fingerprint
        config = WorkerConfig(redis_url=url, model=card.name, **settings)
        self.worker = SlotWorker(config, self.stepper, card, version, metrics)
        self.name = self.worker.name
        self.thread = threading.Thread(target=self.worker.work, daemon=True)
        self.thread.start()
        with connect(url) as client:
            wait_until(lambda: self.name in str(run_script(client, "fleet")["workers"]), "the worker to register")

    def drain(self):
        self.worker.request_stop()

    def stop(self):
        """Hands back its jobs and leaves."""
        self.worker.request_stop()
        self.worker.request_stop()
        if isinstance(self.stepper, FakeStepper):
            self.stepper.gate.set()
        self.thread.join(60)
        assert not self.thread.is_alive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
