"""The half of a worker that runs the model. Each step chooses a batch, runs it and records it."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from bonsaiq.native.engine import Span
from bonsaiq.native.handle import NativeError
from bonsaiq.native.sampler import Logits, NoTokenAllowed
from bonsaiq.protocol.errors import BonsaiqError, InvalidRequest
from bonsaiq.protocol.events import Done, Event, Failed, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.pool import PoolExhausted
from bonsaiq.worker.cache.stops import message_boundaries
from bonsaiq.worker.cache.store import CacheStore
from bonsaiq.worker.drafts.speculator import Speculator
from bonsaiq.worker.generate.running_job import RunningJob
from bonsaiq.worker.generate.scheduler import Scheduler
from bonsaiq.worker.generate.sequence import TokenSequence
from bonsaiq.worker.model.loading import LoadedModel
from bonsaiq.worker.reply.reply import Reply, ReplyTools
from bonsaiq.worker.stepper import Update

log = logging.getLogger(__name__)

# How long a step waits for its newcomers. That is enough for all but those with a new grammar or new breakers.
PREPARE_WAIT_S = 0.005

Batch = list[tuple[RunningJob, Span]]


class Runner:
    """A `Stepper`. Whatever goes wrong with one job fails that job alone; only the engine's errors are raised."""

    def __init__(self, loaded: LoadedModel, *, fixed_drafts: bool = False) -> None:
        """Drafts are as deep as pays, up to the plan's `max_draft_rows`; with `fixed_drafts`, always that deep."""
        self._engine = loaded.engine
        self._vocab_size = loaded.card.vocab_size
        self._ctx_size = loaded.plan.ctx_size
        self._scheduler = Scheduler(loaded.plan.max_rows)
        self._tools = ReplyTools(loaded.tokenizer, loaded.card.end_tokens)
        # A large grammar takes many steps' time to compile, and the other slots must not wait for it.
        self._preparers = ThreadPoolExecutor(loaded.plan.states, "prepare-reply")
        self._jobs: dict[str, RunningJob] = {}
        # Last events of jobs that ended before they reached the engine.
        self._ended_early: dict[str, Update] = {}
        self._end_tokens = frozenset(loaded.card.end_tokens)
        self._control_tokens = loaded.tokenizer.control_tokens
        plan = loaded.plan
        self.cache = CacheStore(
            loaded.engine,
            pages=plan.pages,
            job_states=plan.states,
            extra_states=plan.checkpoints,
            recurrent=plan.recurrent,
        )
        self._max_logit_rows = plan.max_logit_rows
        self._speculator = Speculator(
            loaded.engine, self._tools, plan.max_draft_rows, has_head=plan.draft_head, fixed=fixed_drafts
        )
        self.draft_counts = self._speculator.counts
        self.times = self._tools.times

    def start(self, job_id: str, tenant: str, generation: Generation, history: Sequence[Tokens]) -> None:
        self.release(job_id)
        tokens = [*generation.prompt, *(token for event in history for token in event.tokens)]
        try:
            self._check(generation, tokens)
            boundaries = message_boundaries(generation.prompt, self._end_tokens, self._control_tokens)
            sequence = TokenSequence(self.cache, tenant, generation, tokens, boundaries)
        except (InvalidRequest, PoolExhausted) as error:
            self._end_early(job_id, _failure(job_id, error))
            return
        prepared = self._preparers.submit(Reply, generation, tenant, self._tools)
        self._jobs[job_id] = RunningJob(job_id, generation, history, sequence, prepared)

    def park(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.park()

    def unpark(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.unpark()

    def release(self, job_id: str) -> None:
        self._ended_early.pop(job_id, None)
        if job := self._jobs.pop(job_id, None):
            job.close()

    def step(self) -> list[Update]:
        began = time.perf_counter()
        batch = self._choose()
        updates = self._record(batch, *self._run(batch)) if batch else []
        updates += self._ended_early.values()
        self._ended_early.clear()
        self.times.steps += 1
        self.times.step_s += time.perf_counter() - began
        return updates

    def progress(self) -> int:
        return self._engine.progress()

    def close(self) -> None:
        """Frees all but the model, which the caller closes."""
        for job_id in list(self._jobs):
            self.release(job_id)
        self._preparers.shutdown()
        self._tools.close()

    def _choose(self) -> Batch:
        self._begin_newcomers()
        jobs = [job for job in self._jobs.values() if job.begun and not job.parked]
        readable = TokenSequence.readable_tokens([job.sequence for job in jobs])
        draft_rows = self._speculator.propose(jobs, self._max_logit_rows - len(jobs))
        if scorers := [index for index, job in enumerate(jobs) if job.scores_prompt]:
            # Every job has one row of logits, and these share what the drafts leave.
            share = 1 + (self._max_logit_rows - len(jobs) - draft_rows) // len(scorers)
            for index in scorers:
                readable[index] = min(readable[index], share)
        rows = self._scheduler.plan(readable, draft_rows)
        return [(job, job.next_span(count)) for job, count in zip(jobs, rows, strict=True) if count]

    def _run(self, batch: Batch) -> tuple[Logits, float]:
        began = time.perf_counter()
        logits = self._engine.step([span for _, span in batch])
        return logits, time.perf_counter() - began

    def _record(self, batch: Batch, logits: Logits, engine_s: float) -> list[Update]:
        updates, row = [], 0
        for job, span in batch:
            prefilled = 0 if job.decoding else len(span.tokens)
            events: list[Event] = []
            try:
                events.extend(job.record(span, logits[row : row + span.logit_rows]))
            except Exception as error:
                events.append(_failure(job.id, error))
            row += span.logit_rows
            updates.append(Update(job.id, events, prefilled))
        self.times.engine_s += engine_s
        self._scheduler.record(engine_s)
        self._speculator.record(engine_s)
        for update in updates:
            if update.events and update.events[-1].kind in ("done", "failed"):
                self.release(update.job_id)
        return updates

    def _begin_newcomers(self) -> None:
        newcomers = [job for job in self._jobs.values() if not job.begun and not job.parked]
        if newcomers:
            wait([job.prepared for job in newcomers], PREPARE_WAIT_S)
        for job in newcomers:
            if job.prepared.done():
                try:
                    if (done := job.begin()) is not None:
                        self._end_early(job.id, done)
                except Exception as error:
                    self._end_early(job.id, _failure(job.id, error))

    def _end_early(self, job_id: str, event: Done | Failed) -> None:
        self.release(job_id)
        self._ended_early[job_id] = Update(job_id, [event])

    def _check(self, generation: Generation, tokens: Sequence[int]) -> None:
        """The API has checked this too, but one bad span would stop the whole batch."""
        needed = len(generation.prompt) + generation.max_tokens
        if needed > self._ctx_size:
            raise InvalidRequest(f"prompt and reply need {needed} tokens, but the context holds {self._ctx_size}")
        if len(tokens) > needed:
            raise InvalidRequest(f"the job's log holds more than its limit of {generation.max_tokens} tokens")
        if generation.prompt_logprobs and generation.cache_prompt:
            raise InvalidRequest("the cache holds no logits, so a prompt's log-probabilities need `cache_prompt` off")
        named = [*tokens, *(token for token, _ in generation.sampling.logit_bias)]
        if reasoning := generation.reasoning:
            named += [reasoning.end_token, reasoning.start_token or 0, *reasoning.closing]
        for token in (min(named), max(named)):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequest(f"token {token} is not among the model's {self._vocab_size} tokens")


def _failure(job_id: str, error: Exception) -> Failed:
    if isinstance(error, BonsaiqError | NoTokenAllowed):
        return Failed(code="invalid", message=str(error))
    log.error("job %s failed", job_id, exc_info=error)
    explained = isinstance(error, NativeError | PoolExhausted)
    return Failed(code="internal", message=str(error) if explained else "the worker failed; its log has the cause")
