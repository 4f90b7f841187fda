"""The queue as one worker sees it. Calls raise redis.RedisError in an outage, and are all safe to repeat."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import redis

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.events import Event, Progress, Tokens
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.protocol.record import unpack_fields
from bonsaiq.queue.affinity import BLOCK_TOKENS, SLICE_BLOCKS
from bonsaiq.queue.crew import Call, Helper, Offer
from bonsaiq.queue.health import fault_of
from bonsaiq.queue.job import ForeignJob, RqJob
from bonsaiq.queue.keys import log_key, request_key
from bonsaiq.queue.records import StoreStatus, WorkerInfo
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.queue.scripts import Link, run_script

_GUESSED_PROMPT_TOKEN_S = 0.01
_HISTORY_PAGE_EVENTS = 256

# resumable: only jobs that have no token yet, or that a worker of the same version can go on with.
HandOver = Literal["resumable", "all"]


class Holding(NamedTuple):
    job_id: str
    # Names one attempt at the job. Redis takes reports from no other.
    execution: str
    tenant: str
    # Reports taken so far in this execution.
    step: int
    parked: bool
    # Of another worker's prompt. It takes no slot, and goes as soon as a job does.
    is_part: bool = False


class Report(NamedTuple):
    execution: str
    step: int
    events: Sequence[Event]
    prefilled: int = 0
    # Counts towards fairness as this many reply tokens, and not towards usage.
    surcharge: int = 0


class Assignment(NamedTuple):
    job: AnyJob
    history: list[Tokens]
    # In the queue, since the job was enqueued or last handed back.
    waited_s: float


class Member:
    def __init__(
        self,
        connection: redis.Redis,
        info: WorkerInfo,
        version: ModelVersion,
        card: ModelCard,
        rq_fields: Mapping[str, Any],
    ) -> None:
        self.info = info
        # How long this worker takes to read a prompt token, which is what a cache miss is weighed by.
        self.prompt_token_s = _GUESSED_PROMPT_TOKEN_S
        self.store_status: Callable[[], StoreStatus | None] = lambda: None
        # Who can help, by the answer to the last call for that.
        self.crew: list[Helper] = []
        self._connection = connection
        self._step_link = Link(connection, "step")
        self._version = version.model_dump()
        self._card = card
        self._rq_fields = rq_fields
        # The lease's thread must not list again a worker that has just begun to drain, or has left.
        self._listing = threading.Lock()
        self._left = False

    def register(self, *, draining: bool = False) -> None:
        with self._listing:
            self.info = self.info.model_copy(update={"draining": draining or self.info.draining})
            self._register()

    def renew(self) -> None:
        """Extends the lease, and publishes worker and card again if Redis has forgotten them."""
        with self._listing:
            if not self._left and not self._announce(renew=True):
                self._register()

    def _register(self) -> None:
        if not self._announce(rq_fields=self._rq_fields):
            self._announce(rq_fields=self._rq_fields, card=self._card.pack())

    def _announce(self, **arguments: Any) -> bool:
        store = self.store_status()
        worker = self.info.model_dump() | ({"store": store.model_dump()} if store else {})
        return bool(run_script(self._connection, "register", worker=worker, model=self._version, **arguments))

    def leave(self, *, died: bool) -> None:
        with self._listing:
            self._left = True
            run_script(self._connection, "leave", worker=self.info.name, died=died)

    def send(
        self,
        reports: Mapping[str, Report],
        hand_over: HandOver | None = None,
        offer: Offer | None = None,
        call: Call | None = None,
    ) -> None:
        """Has Redis log a step's events. Unless this raises, `receive` must follow."""
        packed = {
            job_id: {
                "execution": report.execution,
                "step": report.step,
                "prefilled": report.prefilled,
                "surcharge": report.surcharge,
                "processed": max((each.processed for each in report.events if isinstance(each, Progress)), default=0),
                "events": [_for_the_log(event) for event in report.events],
            }
            for job_id, report in reports.items()
        }
        self._step_link.send(
            worker=self.info.name,
            reports=packed,
            hand_over=hand_over,
            prompt_token_s=self.prompt_token_s,
            offer=offer and offer._asdict(),
            call=call and _for_the_script(call),
        )

    def receive(self) -> list[Holding]:
        """Every job that the worker holds after what it sent, parked ones first."""
        while (answer := self._step_link.receive()) is False:
            self.register()
            self._step_link.send_again()
        held, crew = answer
        self.crew = [Helper(**helper) for helper in crew]
        return [Holding(*job) for job in held]

    def fetch(self, holding: Holding) -> Assignment | None:
        """None if the job has been taken away since. Raises ForeignJob."""
        if not holding.job_id.isascii():
            raise ForeignJob("its id is not one of RQ's")
        # A full Redis refuses MULTI. None is needed: only the job's owner adds to its log, and a former one is fenced.
        with self._connection.pipeline(transaction=False) as pipeline:
            pipeline.get(request_key(holding.job_id))  # first: it is whole if the job is still ours afterwards
            pipeline.hgetall(RqJob.key_for(holding.job_id))
            pipeline.xrange(log_key(holding.job_id), count=_HISTORY_PAGE_EVENTS)
            pipeline.time()
            replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, redis.RedisError) and fault_of(reply):
                raise reply
        shared, fields, entries, (seconds, microseconds) = replies
        if not isinstance(fields, dict) or fields.get(b"owner") != holding.execution.encode():
            return None
        job = RqJob.job_in(holding.job_id, fields, shared, self._connection)
        try:
            context = int(fields[b"context"])
            history = list(self._history(holding.job_id, entries))
            waited_s = seconds + microseconds / 1e6 - float(fields[b"queued_at"])
        except (KeyError, TypeError, ValueError, redis.ResponseError) as error:
            if fault_of(error):
                raise
            raise ForeignJob("its log or its bookkeeping is not ours") from None
        noted = len(job.cost().cacheable) > SLICE_BLOCKS * BLOCK_TOKENS and SLICE_BLOCKS
        while noted:
            attempt = {"worker": self.info.name, "id": holding.job_id, "execution": holding.execution}
            noted = run_script(self._connection, "warm", **attempt, after=noted)
        return Assignment(job.within(context), history, waited_s)

    def _history(self, job_id: str, entries: Any) -> Iterator[Tokens]:
        """From the log's first page on. Without log-probabilities, which a resume does not need, and which can be a
        hundred times the rest."""
        if isinstance(entries, redis.RedisError):
            raise entries
        while entries:
            for _, entry in entries:
                if (fields := unpack_fields(entry[b"e"]))["kind"] == "tokens":
                    yield Tokens.from_stored(fields | {"logprobs": None})
            entries = self._connection.xrange(log_key(job_id), b"(" + entries[-1][0], count=_HISTORY_PAGE_EVENTS)

    def cancel(self, holding: Holding) -> None:
        run_script(self._connection, "status", tenant=holding.tenant, ids=[holding.job_id], cancel=True)

    def sweep(self, connected_s: float) -> list[str]:
        """Returns the names of the workers that it reaped."""
        reaped: list[str] = run_script(self._connection, "sweep", connected_s=connected_s)["reaped"]
        return reaped


def _for_the_script(call: Call) -> dict[str, Any]:
    part = call.part
    data = RqJob.pack_data(part.kind, part.model_dump())
    return {"job": call.job_id, "workers": call.workers, "line": part.line, "context": part.context, "data": data}


def _for_the_log(event: Event) -> tuple[str, bytes, int, bytes]:
    """Its kind, itself, its number of tokens, and what the job's status should show of it."""
    shown = event.model_copy(update={"logprobs": ()}).pack() if isinstance(event, Progress) else b""
    return event.kind, event.pack(), len(event.tokens) if isinstance(event, Tokens) else 0, shown


def reset_fleet(connection: redis.Redis) -> None:
    """For a Redis that has outlived every process that used it: requeues their jobs with no death counted, cancels
    those that were tied to a connection, and routes to no model until a worker publishes it again."""
    while run_script(connection, "reset"):
        pass


def worker_of_process(connection: redis.Redis, pid: int) -> str | None:
    """The name of the listed worker that is this machine's process `pid`."""
    process = (socket.gethostname(), pid)
    workers = run_script(connection, "fleet")["workers"]
    return next((worker["name"] for worker in workers if (worker["host"], worker["pid"]) == process), None)


def remove_dead_worker(connection: redis.Redis, pid: int) -> None:
    """Frees the jobs of a worker whose process is known to be dead, without waiting for its lease to lapse."""
    if name := worker_of_process(connection, pid):
        run_script(connection, "leave", worker=name, died=True)
