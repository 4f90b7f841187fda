"""Workers that move only when told to, so that a test decides the order of everything and needs no clock."""

import itertools

import redis

from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.connection import connect
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.member import Member
from bonsaiq.queue.records import WorkerInfo
from bonsaiq.queue.scripts import run_script
from bonsaiq.worker.fleet.slots import Slots
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from tests.support.fake_worker import FAKE_CARD, FakeStepper, hashed_reply, version_of

_numbers = itertools.count()


def generation(max_tokens, prompt_tokens=4, first=0):
    return Generation(prompt=(first, *[1] * (prompt_tokens - 1)), max_tokens=max_tokens)


async def log_of(queue, tenant, job_id):
    return [entry async for entry in queue.read(tenant, job_id)]


def tokens_of(entries):
    return [token for _, event in entries if event.kind == "tokens" for token in event.tokens]


def sweep(client, connected_s=0):
    """A whole round of upkeep, now."""
    client.delete(f"{OWN_PREFIX}scan")
    return run_script(client, "sweep", connected_s=connected_s)


def sweep_all(client):
    """Upkeep until it has been to every queue and has nothing left to do."""
    client.delete(f"{OWN_PREFIX}scan")
    while (
        run_script(client, "sweep", connected_s=0)["unfinished"] or client.hget(f"{OWN_PREFIX}scan", "cursor") != b"0"
    ):
        client.hdel(f"{OWN_PREFIX}scan", "at")


def with_context(tokens):
    return FAKE_CARD.model_copy(update={"context_limit": tokens})


class LockstepWorker:
    """The worker's own Member and Slots, without its loop and threads."""

    def __init__(
        self, url, card=FAKE_CARD, *, weights="1", slots=2, parking_places=3, chunk=64, lease_s=3600, **version
    ):
        self.client = connect(url)
        self.name = f"worker-{next(_numbers)}"
        version = version_of(card, weights, **version)
        self.fingerprint = version.fingerprint
        info = WorkerInfo(
            name=self.name,
            model=version.fingerprint,
            host="test",
            pid=0,
            slots=slots,
            parking_places=parking_places,
            context_limit=card.context_limit,
            lease_s=lease_s,
        )
        self.member = Member(self.client, info, version, card, {})
        self.stepper = FakeStepper(lambda generation: hashed_reply(generation, weights), chunk=chunk)
        self.slots = Slots(self.stepper, self.member, WorkerMetrics())
        self.member.register()

    def exchange(self, hand_over=None, is_calm=None):
        try:
            self.slots.exchange(hand_over, is_calm=is_calm)
        except redis.ConnectionError:  # the test has dropped the connection
            self.slots.exchange(hand_over)

    def step(self, steps=1):
        """Each step is reported before this returns."""
        for _ in range(steps):
            if self.slots.busy and not self.slots.outbox.unsent:
                self.slots.step()
            self.exchange()

    def turn(self, turns=1):
        """As the worker's loop goes: steps overlap their calls where they may."""
        for _ in range(turns):
            self.exchange(is_calm=lambda: True)
            if self.slots.busy and not self.slots.outbox.unsent:
                self.slots.step()

    def run_dry(self):
        self.exchange()
        while self.slots.busy or self.slots.outbox.unsent:
            self.step()

    def die(self):
        self.member.leave(died=True)

    @property
    def running(self):
        return [job.job_id for job in self.slots.held.values() if not job.parked]

    @property
    def parked(self):
        return [job.job_id for job in self.slots.held.values() if job.parked]
