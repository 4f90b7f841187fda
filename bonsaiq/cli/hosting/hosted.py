"""One model of a `serve`, and the workers that it has while it is loaded."""

import contextlib
import logging
import math
import signal
import time
from collections.abc import Mapping
from dataclasses import replace

import redis

from bonsaiq.cli.hosting.entries import Entry
from bonsaiq.cli.hosting.layout import Share
from bonsaiq.cli.hosting.survey import Survey
from bonsaiq.cli.hosting.turns import Phase, Standing
from bonsaiq.cli.settings import command_line
from bonsaiq.cli.supervisor import Child, Supervisor
from bonsaiq.protocol.encoder import Task
from bonsaiq.queue import offers
from bonsaiq.queue.member import remove_dead_worker, worker_of_process
from bonsaiq.queue.routing import LOAD_FAILED, ModelVersion
from bonsaiq.worker.config import WorkerConfig

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30.0
# A worker that has left the list still has its prompts to write out.
_CHECKS_WHILE_LEAVING = 20
_REMOVED = "The model was removed from the server while the request waited."


class Hosted:
    def __init__(self, supervisor: Supervisor, client: redis.Redis, entry: Entry, config: WorkerConfig) -> None:
        self._supervisor, self._client = supervisor, client
        self.entry = entry
        # What its survey is made with.
        self.config = config
        # A model that is alone on the machine needs neither, and starts sooner without.
        self.survey: Survey | None = None
        self.share: Share | None = None
        # One for each worker.
        self.configs = [config]
        self.task: Task = "generate"
        self.standing = Standing()
        self.workers: list[Child] = []
        self._once_listed: set[int] = set()
        # That of its last worker, for a model without a survey.
        self._fingerprint: str | None = None
        self._ended = 0
        self._failures = 0
        self._cut_at = math.inf

    @property
    def name(self) -> str:
        return self.survey.version.name if self.survey else self.config.name or self.config.model

    @property
    def version(self) -> ModelVersion | None:
        if self.survey and self.share:
            return self.survey.version.model_copy(update={"context_limit": self.share.size.context})
        return None

    def load(self) -> None:
        standing = self.standing
        standing.phase, standing.started_at, standing.wanted_since = Phase.LOADING, time.monotonic(), None
        for number, config in enumerate(self.configs):
            cores_file = self._supervisor.folder / f"cores-{config.numa_node}" / f"{id(self)}-{number}"
            command = command_line("worker", replace(config, cores_file=cores_file))
            worker = Child("worker", *command, {}, self._after_death, self._was_ever_listed, self._lost_its_lease)
            self._supervisor.start(worker)
            self.workers.append(worker)

    def drain(self, *, will_return: bool) -> None:
        """A model that will return can resume its replies then, so it gets only --drain-timeout for them."""
        if self.standing.phase is Phase.UNLOADED:
            return
        self._cut_at = time.monotonic() + self.config.drain_timeout_s if will_return else math.inf
        if self.standing.phase is not Phase.DRAINING:  # a second signal would have it drop its jobs
            self.standing.phase = Phase.DRAINING
            for worker in self.workers:
                worker.restarts, worker.checks_until_kill = False, _CHECKS_WHILE_LEAVING
                worker.process.terminate()

    def look(self, demand: offers.Demand | None, listed: Mapping[int, offers.LocalWorker]) -> None:
        """Brings the standing up to date."""
        now, standing = time.monotonic(), self.standing
        own = {pid: listed[pid] for pid in (worker.process.pid for worker in self.workers) if pid in listed}
        self._once_listed.update(own)
        holds_jobs = any(worker.holds_jobs for worker in own.values())
        if standing.phase is Phase.LOADING and len(own) == len(self.workers):
            standing.phase, standing.ready_at, standing.busy_at, standing.preload = Phase.READY, now, now, False
            self._failures = 0
        elif standing.phase is Phase.DRAINING and not any(worker.alive for worker in self.workers):
            if self._cut_at < math.inf:
                standing.stretch = 1
            standing.phase, self.workers = Phase.UNLOADED, []
        elif standing.phase is Phase.DRAINING and now >= self._cut_at and holds_jobs:
            standing.stretch, self._cut_at = 2 * standing.stretch, math.inf
            for worker in self.workers:
                worker.process.send_signal(signal.SIGINT)
        if demand:
            waits = demand.interactive or demand.other
            if waits or holds_jobs or demand.ended != self._ended:
                standing.busy_at, self._ended = now, demand.ended
            is_wanted = waits and standing.phase in (Phase.UNLOADED, Phase.DRAINING)
            standing.wanted_since = (standing.wanted_since or now) if is_wanted else None
            standing.urgent = demand.interactive
        for fingerprint in {worker.fingerprint for worker in own.values()}:
            self._follow(fingerprint)
        self.task = self.survey.version.task if self.survey else next((w.task for w in own.values()), self.task)

    def _follow(self, fingerprint: str) -> None:
        """The model's files may have been replaced since its survey. Then the worker knows better."""
        self._fingerprint = fingerprint
        has_changed = self.survey and fingerprint != self.survey.version.fingerprint
        if self.survey and has_changed and (published := offers.published(self._client, fingerprint)):
            log.info("The files of %s have changed; it is now %s", self.name, fingerprint)
            self.survey = self.survey.model_copy(update={"version": published[0], "packed_card": published[1]})

    def offer(self) -> None:
        if not (self.survey and (version := self.version)):
            return
        if self._failures > 1 and time.monotonic() < self.standing.barred_until:
            offers.offer(self._client, version, self.survey.packed_card, "failed")
            offers.turn_away(self._client, version.fingerprint, LOAD_FAILED)
        else:
            is_away = self.standing.phase in (Phase.UNLOADED, Phase.DRAINING)
            offers.offer(self._client, version, self.survey.packed_card, "idle" if is_away else "loading")

    def withdraw(self) -> None:
        if fingerprint := self.survey.version.fingerprint if self.survey else self._fingerprint:
            offers.turn_away(self._client, fingerprint, _REMOVED, withdraw=True)

    def _after_death(self, worker: Child) -> None:
        pid = worker.process.pid
        had_loaded = self._was_ever_listed(pid)
        self._once_listed.discard(pid)
        with contextlib.suppress(redis.RedisError):  # then its lease lapses instead
            remove_dead_worker(self._client, pid)
        # While one of its workers serves, the supervisor keeps trying the others.
        if worker.restarts and not had_loaded and (self.standing.phase is Phase.LOADING or not self._once_listed):
            self._failures += 1
            pause_s = min(0.5 * 4 ** min(self._failures - 1, 4), _LONGEST_PAUSE_S)
            log.error("The worker of %s %s while loading; trying again in %g s", self.name, worker.ending, pause_s)
            self.drain(will_return=True)
            self.standing.barred_until, self.standing.preload = time.monotonic() + pause_s, True

    def _is_listed(self, pid: int) -> bool:
        if is_listed := worker_of_process(self._client, pid) is not None:
            self._once_listed.add(pid)
        return is_listed

    def _was_ever_listed(self, pid: int) -> bool:
        """Then a job from before may be what killed it, and that must not keep the service from ever starting."""
        with contextlib.suppress(redis.RedisError):
            self._is_listed(pid)
        return pid in self._once_listed

    def _lost_its_lease(self, pid: int) -> bool:
        """A worker that moves again lists itself within a second. One that was never listed is still loading."""
        with contextlib.suppress(redis.RedisError):
            return not self._is_listed(pid) and pid in self._once_listed
        return False
