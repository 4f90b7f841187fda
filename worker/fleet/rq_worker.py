"""One RQ worker with several slots over one resident model."""

import contextlib
import json
import logging
import math
import os
import queue
import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import redis
from rq.utils import now
from rq.worker import BaseWorker

from bonsaiq.protocol.card import ModelCard
from bonsaiq.queue.connection import connect
from bonsaiq.queue.health import Fault, fault_of
from bonsaiq.queue.job import MsgpackSerializer, RqJob, RqQueue
from bonsaiq.queue.keys import default_queue_name
from bonsaiq.queue.member import HandOver, Member
from bonsaiq.queue.records import StoreStatus, WorkerInfo
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.fleet.lease import LeaseKeeper, beat_s
from bonsaiq.worker.fleet.life import Life, Lifecycle
from bonsaiq.worker.fleet.slots import Slots
from bonsaiq.worker.monitoring.metrics import State, WorkerMetrics
from bonsaiq.worker.stepper import Stepper, Teamwork

log = logging.getLogger(__name__)

_RETRY_S = 0.1
_PING_S = 2.0
# What the prompt store gets: before jobs are handed over, and between two looks for a new job.
_LAST_WRITES_S, _IDLE_WRITES_S = 2.0, 0.01
_HAND_OVER: dict[Life, HandOver] = {Life.HANDING_OVER: "resumable", Life.LEAVING: "all"}


class SlotWorker(BaseWorker):
    """RQ's own loop runs one job at a time, and its dequeue and its handlers are neither atomic nor fenced. So this
    loop replaces them with Lua scripts, which keep RQ's records as RQ would."""

    def __init__(
        self,
        config: WorkerConfig,
        stepper: Stepper,
        card: ModelCard,
        version: ModelVersion,
        metrics: WorkerMetrics | None = None,
        store_status: Callable[[], StoreStatus | None] = lambda: None,
        teamwork: Teamwork | None = None,
    ) -> None:
        host, pid = socket.gethostname(), os.getpid()
        super().__init__(
            [default_queue_name(version.fingerprint)],
            name=f"{re.sub(r'[^A-Za-z0-9_-]', '-', host)}-{pid}-{secrets.token_hex(3)}",
            connection=connect(config.redis_url),
            queue_class=RqQueue,
            job_class=RqJob,
            serializer=MsgpackSerializer,
            prepare_for_work=False,  # it would talk to a Redis that may not be up
        )
        self.hostname, self.pid = host, pid
        self.birth_date = self.last_heartbeat = now()
        info = WorkerInfo(
            name=self.name,
            model=version.fingerprint,
            host=host,
            pid=pid,
            slots=config.slots,
            parking_places=config.parking_places,
            context_limit=card.context_limit,
            lease_s=config.lease_s,
        )
        self._config = config
        self._metrics = metrics or WorkerMetrics()
        self._metrics.slots.labels(version.name, version.fingerprint).set(config.slots)
        self._member = Member(self.connection, info, version, card, self.serialize())
        self._member.store_status = store_status
        self._stepper = stepper
        # Told in each turn whether it has steps to run.
        self.set_busy: Callable[[bool], None] = lambda is_busy: None
        self._written_out_at: Life | None = None
        self._slots = Slots(stepper, self._member, self._metrics, teamwork)
        self._turns = 0
        self._lease = LeaseKeeper(self._member, lambda: (self._turns, stepper.progress()))
        # A SimpleQueue, unlike an Event, may be used from a signal handler.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._life = Lifecycle()
        self._drain_ends_at = math.inf
        self._fault: Fault | None = None
        self._metrics.state = self._condition

    def _condition(self) -> State:
        """For the probes, from any thread. RQ has the name `state` for a thing of its own."""
        stage = self._life.stage
        if self._fault and stage < Life.DRAINING:
            return "connecting"  # first, since waiting for a silent Redis also stops all progress
        if self._lease.lapsed:
            return "stuck"
        return "connecting" if stage is Life.CONNECTING else "serving" if stage is Life.SERVING else "draining"

    @property
    def connection_timeout(self) -> int:
        return 0  # keeps the URL's socket timeout, which RQ would raise to minutes for its blocking dequeue

    def work(self, *_: Any, **__: Any) -> bool:
        """Serves until it is stopped. Off the main thread no signal handler is installed."""
        if threading.current_thread() is threading.main_thread():
            self._install_signal_handlers()  # type: ignore[no-untyped-call]
        self.subscribe()
        self._lease.start()
        died = True
        try:
            while self._turn():
                self._turns += 1
            died = False
        finally:
            self._life.advance(Life.GONE)
            self._lease.stop()
            with contextlib.suppress(redis.RedisError):  # then the lease lapses instead
                self._member.leave(died=died)
            self._slots.release_all()
        log.info("Worker %s has stopped", self.name)
        return True

    def _turn(self) -> bool:
        """Report the last step, adopt the answer, run the next step. False when it is time to exit."""
        woken = not self._wakeups.empty()
        while not self._wakeups.empty():
            self._wakeups.get()
        if time.monotonic() >= self._drain_ends_at:
            self._life.advance(Life.HANDING_OVER)
        stage = self._life.stage
        if stage in _HAND_OVER and stage != self._written_out_at:  # first, since a successor looks at once
            self._written_out_at = stage
            self._stepper.write_out(min(_LAST_WRITES_S, beat_s(self._config.lease_s)), stopping=True)
        try:
            if stage >= Life.DRAINING and (self._fault or not self._member.info.draining):
                self._member.register(draining=True)
                log.info("Worker %s is draining %d jobs", self.name, len(self._slots.held))
            has_news = woken or stage > Life.DRAINING or self._fault
            holdings = self._slots.exchange(_HAND_OVER.get(stage), is_calm=None if has_news else self._wakeups.empty)
        except redis.RedisError as error:
            self._wait_out(error)
            return stage < Life.DRAINING or (stage is Life.DRAINING and self._slots.has_work)
        if self._fault:
            self._fault = None
            log.info("Redis answers again")
        self._life.advance(Life.SERVING)
        self.set_busy(self._slots.busy)

        if self._slots.outbox.unsent:  # steps have run meanwhile, or a job was refused
            return True
        if self._slots.only_helps:
            self._help()
        elif self._slots.busy:
            self._slots.step()
        elif stage >= Life.DRAINING and not holdings:
            return False
        else:
            self._idle()
        return True

    def _help(self) -> None:
        """Like an idle worker, it asks Redis again when it is woken, and once a beat."""
        until = time.monotonic() + beat_s(self._config.lease_s)
        while self._slots.only_helps and self._wakeups.empty() and time.monotonic() < until:
            self._slots.step()
            self._turns += 1

    def _idle(self) -> None:
        until = time.monotonic() + beat_s(self._config.lease_s)  # stands in for a wake-up that was lost
        while not self._stepper.write_out(_IDLE_WRITES_S):
            if not self._wakeups.empty() or time.monotonic() >= until:
                return
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=max(0, until - time.monotonic()))

    def _wait_out(self, error: redis.RedisError) -> None:
        """Nothing is computed during an outage, and nothing is dropped."""
        if not (fault := fault_of(error)):
            raise error
        self.set_busy(False)
        if fault != self._fault:
            self._fault = fault
            log.warning("Waiting for Redis: %s", error)
        time.sleep(_RETRY_S)

    def request_stop(self, signum: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        """SIGTERM drains. SIGINT, or a second signal, hands every job back after the step under way."""
        if signum == signal.SIGINT or self._life.stage >= Life.DRAINING:
            self._life.advance(Life.LEAVING)
        else:
            self._drain_ends_at = time.monotonic() + self._config.drain_timeout_s
            self._life.advance(Life.DRAINING)
        self._wakeups.put(None)

    def subscribe(self) -> None:
        threading.Thread(target=self._listen, name="commands", daemon=True).start()

    def _listen(self) -> None:
        while self._life.stage < Life.GONE:
            pubsub = self.connection.pubsub()
            with contextlib.suppress(redis.RedisError), pubsub:
                pubsub.subscribe(self.pubsub_channel_name)
                while self._life.stage < Life.GONE:
                    message = pubsub.get_message(timeout=_PING_S)
                    if message is None:
                        pubsub.ping()  # finds a link that died in silence, and renews one to a demoted server
                    elif message["type"] != "pong":
                        if message["type"] == "message":
                            self.handle_payload(message)
                        self._wakeups.put(None)
            time.sleep(_RETRY_S)

    def handle_payload(self, message: dict[str, Any]) -> None:
        """RQ's commands. Our own `claim` needs nothing but the wake-up that every message gives."""
        try:
            payload = json.loads(message["data"])
        except ValueError:
            return
        match payload:
            case {"command": "shutdown"}:
                self.request_stop()
            case {"command": "stop-job" | "stop-execution", "job_id": str(job_id)}:
                if holding := self._slots.held.get(job_id):
                    self._member.cancel(holding)
