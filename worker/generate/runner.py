"""The half of a worker that runs the model. Each step chooses a batch, runs it and records it."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from bonsaiq.native.engine import Span
from bonsaiq.native.sampler import Logits
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Failed, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.checkpoints import message_boundaries
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.pages import PoolExhausted
from bonsaiq.worker.cache.prefix_cache import PrefixCache
from bonsaiq.worker.drafts.drafter import Drafter
from bonsaiq.worker.drafts.speculator import DraftCounts, Proposal, Speculator
from bonsaiq.worker.generate.job import RunningJob, failure
from bonsaiq.worker.generate.scheduler import Scheduler
from bonsaiq.worker.generate.sequence import Phase, TokenSequence
from bonsaiq.worker.model.loading import LoadedModel
from bonsaiq.worker.reply.reply import Reply, ReplyTools
from bonsaiq.worker.stepper import Update

# How long a step waits for its newcomers. That is enough for all but those with a new grammar or new breakers.
PREPARE_WAIT_S = 0.005


class Batch(NamedTuple):
    """All that one step computes. The spans' rows of logits come back in this order."""

    spans: dict[RunningJob, Span]
    proposal: Proposal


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
        self._control_tokens = loaded.tokenizer.control_tokens
        plan = loaded.plan
        sizes = {"pages": plan.pages, "job_states": plan.states, "extra_states": plan.checkpoints}
        self.cache = PrefixCache(MemoryTier(loaded.engine, recurrent=plan.recurrent, **sizes))
        self._max_logit_rows = plan.max_logit_rows
        self._speculator = Speculator(loaded.engine, plan.max_draft_rows, has_head=plan.draft_head, fixed=fixed_drafts)
        self.draft_counts = DraftCounts()
        self.times = self._tools.times

    def start(self, job_id: str, tenant: str, generation: Generation, history: Sequence[Tokens]) -> None:
        self.release(job_id)
        tokens = [*generation.prompt, *(token for event in history for token in event.tokens)]
        try:
            self._check(generation, tokens)
            boundaries = message_boundaries(generation.prompt, self._tools.end_tokens, self._control_tokens)
            cache = self.cache.open(tenant, generation, tokens, boundaries)
        except (InvalidRequest, PoolExhausted) as error:
            self._end_early(job_id, failure(job_id, error))
            return
        prepared = self._preparers.submit(Reply, generation, tenant, self._tools)
        self._jobs[job_id] = RunningJob(job_id, generation, history, TokenSequence(tokens), cache, prepared)

    def park(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.parked = True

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
        updates = self._record(batch, *self._run(batch)) if batch.spans else []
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
        jobs = [job for job in self._jobs.values() if job.sequence.phase is not Phase.PREPARING and not job.parked]
        self.cache.prepare([job.cache for job in jobs])
        windows = {job: job.cache.window(len(job.sequence.tokens)) for job in jobs}
        # Every job has one row of logits. Drafts get the spare ones, and jobs that score their prompt what is left.
        spare_rows = self._max_logit_rows - len(jobs)
        began = time.perf_counter()
        decoding = [job for job in jobs if job.sequence.phase is Phase.DECODE]
        proposal = self._speculator.propose(decoding, spare_rows, beside_prompts=len(decoding) < len(jobs))
        self.times.draft_s += time.perf_counter() - began
        scorers = [job for job in jobs if job.scores_prompt]
        for job in scorers:
            windows[job] = windows[job][: 1 + (spare_rows - proposal.rows) // len(scorers)]
        counts = self._scheduler.plan([len(window) for window in windows.values()], proposal.rows)
        spans = {
            job: job.span(window[:count], [guess.token for guess in proposal.drafts.get(job, ())])
            for (job, window), count in zip(windows.items(), counts, strict=True)
            if count
        }
        return Batch(spans, proposal)

    def _run(self, batch: Batch) -> tuple[Logits, float]:
        began = time.perf_counter()
        logits = self._engine.step(list(batch.spans.values()))
        return logits, time.perf_counter() - began

    def _record(self, batch: Batch, logits: Logits, engine_s: float) -> list[Update]:
        updates, row, tokens = [], 0, 0
        for job, span in batch.spans.items():
            prefilled = len(span.tokens) if job.sequence.phase is Phase.PREFILL else 0
            length = len(job.sequence.tokens)
            events = job.record(span, logits[row : row + span.logit_rows])
            row += span.logit_rows
            tokens += len(job.sequence.tokens) - length
            self.draft_counts.add(batch.proposal.drafts.get(job, ()), job.sequence.tokens[length:])
            updates.append(Update(job.id, events, prefilled))
            if events and isinstance(events[-1], Done | Failed):
                self.release(job.id)
        self.times.engine_s += engine_s
        self._scheduler.record(engine_s)
        batch.proposal.record(tokens, engine_s)
        return updates

    def _begin_newcomers(self) -> None:
        newcomers = [job for job in self._jobs.values() if job.sequence.phase is Phase.PREPARING and not job.parked]
        if newcomers:
            wait([job.prepared for job in newcomers], PREPARE_WAIT_S)
        for job in newcomers:
            if job.prepared.done():
                try:
                    if (done := job.begin()) is not None:
                        self._end_early(job.id, done)
                    else:
                        job.drafter = Drafter(job.reply, job.sequence.tokens, self._tools)
                except Exception as error:
                    self._end_early(job.id, failure(job.id, error))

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
