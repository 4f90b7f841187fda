"""Keeps a Stepper in line with what Redis says the worker holds, and turns its steps into reports."""

import logging
import time
from collections.abc import Callable, Sequence

from bonsaiq.protocol.events import Done, Event, Failed, Tokens
from bonsaiq.queue.job import ForeignJob
from bonsaiq.queue.member import HandOver, Holding, Member
from bonsaiq.queue.tenant_names import shown_name
from bonsaiq.worker.fleet.outbox import Outbox
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from bonsaiq.worker.stepper import Stepper, Teamwork

log = logging.getLogger(__name__)

# A step with fewer prompt tokens says little about how fast prompts are read.
_TIMED_PROMPT_TOKENS = 8
# Beside a longer step the wait for Redis is too small a part to be worth hearing of a cancel or a claim one step later.
SHORT_STEP_S = 0.1
# Still shorter steps share one report, since a call costs worker, Redis and API as much for one token as for four.
# A reader sees no difference at 20 reports a second. The count keeps the fairness bound tight for tiny models.
REPORT_EVERY_S, MOST_STEPS_PER_REPORT = 0.05, 4


def _about(job: Holding) -> dict[str, str]:
    return {"job": job.job_id, "tenant": shown_name(job.tenant)}


class Slots:
    """Logs name jobs and count tokens. They never quote a prompt, a reply, or an error that might."""

    def __init__(
        self, stepper: Stepper, member: Member, metrics: WorkerMetrics, teamwork: Teamwork | None = None
    ) -> None:
        self._stepper = stepper
        self._teamwork = teamwork
        self._member = member
        self._metrics = metrics
        self.held: dict[str, Holding] = {}
        self.outbox = Outbox()
        # Whether the last step was short and only decoded, and the same jobs run in the next.
        self._steady = False
        metrics.running.set_function(lambda: self._count(parked=False))
        metrics.parked.set_function(lambda: self._count(parked=True))

    def _count(self, *, parked: bool) -> int:
        return sum(job.parked == parked and not job.is_part for job in list(self.held.values()))

    @property
    def busy(self) -> bool:
        return any(not job.parked for job in self.held.values())

    @property
    def only_helps(self) -> bool:
        """Then its steps have nothing to report."""
        return any(job.is_part for job in self.held.values()) and not (self.outbox.unsent or self.outbox.unconfirmed)

    @property
    def has_work(self) -> bool:
        return bool(self.held or self.outbox.unsent or self.outbox.unconfirmed)

    def exchange(
        self, hand_over: HandOver | None = None, *, is_calm: Callable[[], bool] | None = None
    ) -> list[Holding]:
        """Sends the outbox and adopts Redis's answer. For as long as `is_calm()`, short steps may run while Redis
        works, and leave their reports for the next call. Raises redis.RedisError, after which it is called again."""
        may_overlap = self._steady and not self.outbox.unconfirmed
        began = time.perf_counter()
        team = self._teamwork
        offer, call = (team.offer(), team.call()) if team else (None, None)
        self._member.send(self.outbox.take(), hand_over, offer, call)
        step_s = self._decode_on(is_calm) if may_overlap and is_calm else 0
        holdings = self._member.receive()
        self._metrics.exchange.observe(time.perf_counter() - began - step_s)
        self.outbox.confirm()
        self._adopt(holdings)
        if team and call:
            team.hear(call, self._member.crew)
        return holdings

    def _decode_on(self, is_calm: Callable[[], bool]) -> float:
        """Runs the steps of one report. Returns the seconds that they took."""
        total_s = last_s = 0.0
        for _ in range(MOST_STEPS_PER_REPORT):
            if not self._steady or total_s + last_s > REPORT_EVERY_S or not is_calm():
                break
            last_s = self.step()
            total_s += last_s
        return total_s

    def _adopt(self, holdings: Sequence[Holding]) -> None:
        """The answer may be one report behind. Slots are freed before any is filled."""
        executions = {job.job_id: job.execution for job in holdings}
        for job in [job for job in self.held.values() if executions.get(job.job_id) != job.execution]:
            self._stepper.release(job.job_id)
            del self.held[job.job_id]
            self._steady = False
            if not job.is_part:
                self._metrics.jobs.labels("released").inc()
                log.info("Job %s was canceled, expired or handed over", job.job_id, extra=_about(job))
        for job in holdings:
            known = self.held.get(job.job_id)
            if known is None:
                if not job.parked and not self.outbox.has_unsent(job):  # or it has ended since
                    self._steady = False
                    self._start(job)
            elif known.parked != job.parked:
                self._steady = False
                if job.parked:
                    self._stepper.park(job.job_id)
                    self._metrics.preemptions.inc()
                else:
                    self._stepper.unpark(job.job_id)
                self.held[job.job_id] = known._replace(parked=job.parked)

    def _start(self, job: Holding) -> None:
        try:
            assignment = self._member.fetch(job)
        except ForeignJob as error:
            log.warning("Job %.40r is refused: %s", job.job_id, error, extra=_about(job))
            self._report(job, [Failed(code="invalid", message=f"The job was not queued by bonsaiq: {error}.")])
            return
        if assignment is None:
            return
        self._stepper.start(job.job_id, job.tenant, assignment.job, assignment.history)
        self.held[job.job_id] = job
        if job.is_part:
            return
        self._metrics.queue_time.observe(assignment.waited_s)
        if assignment.history:
            self._metrics.resumes.inc()
            tokens = sum(len(event.tokens) for event in assignment.history)
            log.info("Job %s resumes at token %d", job.job_id, tokens, extra=_about(job))
        else:
            log.info("Job %s starts after %.3f s in the queue", job.job_id, assignment.waited_s, extra=_about(job))

    def step(self) -> float:
        """Adds to the outbox. Returns the seconds that it took."""
        started = time.perf_counter()
        updates = self._stepper.step()
        step_s = time.perf_counter() - started
        if not self.only_helps:
            self._metrics.step.observe(step_s)
        prefilled, call = sum(update.prefilled for update in updates), self._teamwork and self._teamwork.call()
        if prefilled >= _TIMED_PROMPT_TOKENS and not (call and call.workers):
            self._member.prompt_token_s += (step_s / prefilled - self._member.prompt_token_s) / 4
        held_before = len(self.held)
        for update in updates:
            self._report(self.held.pop(update.job_id), update.events, update.prefilled, update.surcharge)
        self._steady = step_s < SHORT_STEP_S and bool(updates) and not prefilled and len(self.held) == held_before
        return time.perf_counter() - started

    def _report(self, job: Holding, events: Sequence[Event], prefilled: int = 0, surcharge: int = 0) -> None:
        step = self.outbox.add(job, events, prefilled, surcharge)
        if job.is_part:  # which reports only that it is given up
            return
        if prefilled:
            self._metrics.prompt_tokens.inc(prefilled)
        for event in events:
            match event:
                case Tokens():
                    self._metrics.generation_tokens.inc(len(event.tokens))
                case Done():
                    self._metrics.jobs.labels("finished").inc()
                    facts = (job.job_id, shown_name(job.tenant), event.prompt_tokens, event.completion_tokens)
                    log.info("Job %s of %s finished: %d prompt tokens, %d in reply", *facts, extra=_about(job))
                    return
                case Failed():
                    self._metrics.jobs.labels("failed").inc()
                    about = _about(job)
                    log.warning("Job %.40r of %.130r failed: %s", job.job_id, about["tenant"], event.code, extra=about)
                    return
        self.held[job.job_id] = job._replace(step=step)

    def release_all(self) -> None:
        for job_id in self.held:
            self._stepper.release(job_id)
        self.held.clear()
