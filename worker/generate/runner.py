"""The half of a worker that runs the model. Each step chooses a batch, runs it and records it."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple

from bonsaiq.native.engine import Span
from bonsaiq.native.sampler import Logits
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Event, Failed, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.protocol.part import Part
from bonsaiq.queue.wire import Wire
from bonsaiq.text.infill import infill_markers
from bonsaiq.worker.cache.checkpoints import hole_boundaries, message_boundaries
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.pages import PoolExhausted
from bonsaiq.worker.cache.prefix_cache import PrefixCache
from bonsaiq.worker.cache.store.layout import Layout
from bonsaiq.worker.cache.store.link import Link
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.cache.store.tier import StoreTier
from bonsaiq.worker.drafts.speculator import DraftCounts, Proposal, Speculator
from bonsaiq.worker.generate.job import RunningJob, failure
from bonsaiq.worker.generate.lane import Lane
from bonsaiq.worker.generate.scheduler import Scheduler
from bonsaiq.worker.generate.sequence import Phase
from bonsaiq.worker.images.prompt import PromptImages
from bonsaiq.worker.images.turns import TowerTurns
from bonsaiq.worker.model.loading import LoadedModel
from bonsaiq.worker.reply.reply import ReplyTools
from bonsaiq.worker.split.kit import Kit
from bonsaiq.worker.split.splitter import Splitter
from bonsaiq.worker.stepper import Update

# How long a step waits for any job's work when it has nothing else to do.
IDLE_WAIT_S = 0.02
# Until a prompt has been timed, the 27B's pace stands in.
_WEIGHT_BYTES_PER_THREAD_S = 35e9


class Batch(NamedTuple):
    """All that one step computes. The spans' rows of logits come back in this order."""

    spans: dict[RunningJob, Span]
    proposal: Proposal


class Runner:
    """A `Stepper`. Whatever goes wrong with one job fails that job alone; only the engine's errors are raised."""

    def __init__(
        self,
        loaded: LoadedModel,
        *,
        fixed_drafts: bool = False,
        store: Store | None = None,
        identity: str = "",
        wire: Wire | None = None,
    ) -> None:
        """Drafts are as deep as pays, up to the plan's `max_draft_rows`; with `fixed_drafts`, always that deep.

        Runners with the same `identity`, which names the weights and the arithmetic, share what is in `store`. With a
        `wire`, and room in the plan, it reads prompts together with other workers.
        """
        self._engine = loaded.engine
        self._tower = loaded.tower
        self.tower_turns = TowerTurns()
        self._max_rows = loaded.plan.max_rows
        self._vocab_size = loaded.card.vocab_size
        self._ctx_size = loaded.plan.ctx_size
        self._scheduler = Scheduler(loaded.plan.max_rows, loaded.engine.row_unit)
        self._tools = ReplyTools(loaded.tokenizer, loaded.card.end_tokens, loaded.card.suppressed_tokens)
        self._lanes = [Lane() for _ in range(loaded.plan.states)]
        self._drafts = loaded.plan.max_draft_rows > 0
        self._jobs: dict[str, RunningJob] = {}
        # Jobs that could not start, until the next step reports them.
        self._refused: dict[str, Update] = {}
        self._control_tokens = loaded.tokenizer.control_tokens
        self._infill = infill_markers(loaded.tokenizer)
        plan = loaded.plan
        sizes = {"pages": plan.pages, "job_states": plan.states, "extra_states": plan.checkpoints}
        memory = MemoryTier(loaded.engine, recurrent=plan.recurrent, **sizes)
        token_s = plan.weight_bytes / (plan.threads * _WEIGHT_BYTES_PER_THREAD_S)
        link = store and Link(store, loaded.engine, memory, Layout(loaded.engine), plan.store_window_bytes, token_s)
        self.cache = PrefixCache(memory, StoreTier(link, identity) if link else None)
        self.splitter = Splitter(Kit(loaded.engine, plan, memory, wire)) if wire and plan.splits else None
        self._max_logit_rows = plan.max_logit_rows
        self._speculator = Speculator(
            loaded.engine, plan.max_draft_rows, plan.reads, has_head=plan.draft_head, fixed=fixed_drafts
        )
        # Of the last step.
        self._engine_s = 0.0
        self.draft_counts = DraftCounts()
        self.times = self._tools.times

    def start(self, job_id: str, tenant: str, job: AnyJob, history: Sequence[Tokens]) -> None:
        self.release(job_id)
        try:
            if isinstance(job, Generation):
                self._start_generation(job_id, tenant, job, history)
            elif isinstance(job, Part) and self.splitter and not self._in_slots():
                self.splitter.join(job_id, job)
            else:
                raise InvalidRequest(f"this model generates text, and runs no job of the kind `{job.kind}`")
        except (InvalidRequest, PoolExhausted) as error:
            self._refused[job_id] = Update(job_id, [failure(job_id, error)])

    def _start_generation(self, job_id: str, tenant: str, generation: Generation, history: Sequence[Tokens]) -> None:
        tokens = [*generation.prompt, *(token for event in history for token in event.tokens)]
        self._check(generation, tokens)
        images = PromptImages(self._tower, generation.tiles)
        boundaries = message_boundaries(generation.prompt, self._tools.end_tokens, self._control_tokens)
        boundaries = sorted({*boundaries, *hole_boundaries(generation.prompt, self._infill)})
        cache = self.cache.open(tenant, generation, tokens, boundaries)
        # There are as many lanes as states. A free one may still be at work for a job that has gone.
        taken = {job.lane for job in self._jobs.values()}
        lane = max((lane for lane in self._lanes if lane not in taken), key=lambda lane: lane.idle)
        job = self._jobs[job_id] = RunningJob(job_id, generation, tokens, images, cache, lane)
        job.prepare(tenant, history, self._tools, drafts=self._drafts)

    def park(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.parked = True
        if self.splitter:
            self.splitter.release(job_id)

    def unpark(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.unpark()

    def release(self, job_id: str) -> None:
        self._refused.pop(job_id, None)
        self.tower_turns.release(job_id)
        if self.splitter:
            self.splitter.release(job_id)
        if job := self._jobs.pop(job_id, None):
            job.close()

    def step(self) -> list[Update]:
        began, in_slots = time.perf_counter(), self._in_slots()
        if self.splitter and self.splitter.is_helping and not in_slots:
            self.cache.write_out(0)
            return self.splitter.help()
        jobs = self._take_part(in_slots)
        self.cache.prepare([job.cache for job in jobs])
        shared = self.splitter and self.splitter.take_job(jobs, is_busy=len(in_slots) > 1)
        batch = self._choose([job for job in jobs if job is not shared])
        if self.splitter and shared:
            others_s = self._engine_s if batch.spans else 0.0 if shared.images.is_waiting else None
            self.cache.note_step(0, self.splitter.step(beside_s=others_s))
        waiting = {job.id: job.images for job in jobs if job.images.is_waiting}
        if batch.spans:
            updates = self._record(in_slots, batch, *self._run(batch))
        else:
            if not (shared or waiting or self.cache.wait_for_fetches(IDLE_WAIT_S)):
                wait([job.lane.last for job in in_slots], IDLE_WAIT_S, FIRST_COMPLETED)
            updates = self._collect(in_slots)
        if waiting:
            self._run_tower(waiting, self._engine_s if batch.spans else None)
        updates += self._refused.values()
        self._refused.clear()
        self.times.steps += 1
        self.times.step_s += time.perf_counter() - began
        return updates

    def write_out(self, timeout_s: float, *, stopping: bool = False) -> bool:
        if self.splitter:
            self.splitter.read_wire()  # so that an idle worker keeps nothing that came too late
        return self.cache.write_out(timeout_s, [job.cache for job in self._jobs.values() if stopping and job.ready])

    def progress(self) -> int:
        return self._engine.progress() + (self._tower.engine.progress() if self._tower else 0)

    def close(self) -> None:
        """Frees all but the model, which the caller closes."""
        for job_id in list(self._jobs):
            self.release(job_id)
        for lane in self._lanes:
            lane.close()
        self._tools.close()

    def _in_slots(self) -> list[RunningJob]:
        return [job for job in self._jobs.values() if not job.parked]

    def _take_part(self, in_slots: Sequence[RunningJob]) -> list[RunningJob]:
        """A job that has overdrawn its allowance sits out, for as long as another can use the step."""
        for job in in_slots:
            job.has_neighbours = len(in_slots) > 1
            if job.sequence.phase is Phase.PREPARING:
                job.lane.wait()
        ready = [job for job in in_slots if job.ready]
        if within := [job for job in ready if not job.allowance.overdrawn]:
            return within
        for job in ready:
            job.allowance.forgive()
        return ready

    def _choose(self, jobs: Sequence[RunningJob]) -> Batch:
        windows = {job: self._window(job) for job in jobs}
        # Every job has one row of logits. Drafts get the spare ones, and jobs that score their prompt what is left.
        spare_rows = self._max_logit_rows - len(jobs)
        scorers = [job for job in jobs if job.scores_prompt]
        proposal = self._propose(jobs, spare_rows)
        for job in scorers:
            windows[job] = windows[job][: 1 + (spare_rows - proposal.rows) // len(scorers)]
        counts = self._scheduler.plan([len(window) for window in windows.values()], proposal.rows)
        spans = {
            job: job.images.filled(job.span(window[:count], proposal.drafts.get(job, ())))
            for (job, window), count in zip(windows.items(), counts, strict=True)
            if count
        }
        return Batch(spans, proposal)

    def _window(self, job: RunningJob) -> range:
        """Empty until the tower has all that a step could read, so that small tiles do not make small steps."""
        window = job.cache.window(len(job.sequence.tokens))
        return range(0) if window and job.images.awaits(window[: self._max_rows]) else window

    def _run_tower(self, waiting: dict[str, PromptImages], engine_s: float | None) -> None:
        for job_id, error in self.tower_turns.work(waiting, engine_s).items():
            self.release(job_id)
            self._refused[job_id] = Update(job_id, [failure(job_id, error)])

    def _propose(self, jobs: Sequence[RunningJob], max_rows: int) -> Proposal:
        began = time.perf_counter()
        decoding = [job for job in jobs if job.sequence.phase is Phase.DECODE]
        drafting = [job for job in decoding if not (job.has_neighbours and job.allowance.is_low)]
        proposal = self._speculator.propose(drafting, max_rows, beside_prompts=len(decoding) < len(jobs))
        self.times.draft_s += time.perf_counter() - began
        return proposal

    def _run(self, batch: Batch) -> tuple[Logits, float]:
        began = time.perf_counter()
        logits = self._engine.step(list(batch.spans.values()))
        return logits, time.perf_counter() - began

    def _record(self, in_slots: Sequence[RunningJob], batch: Batch, logits: Logits, engine_s: float) -> list[Update]:
        self._engine_s = engine_s
        for job in in_slots:
            job.allowance.earn(engine_s, took_part=job in batch.spans)
        row = 0
        for job, span in batch.spans.items():
            job.record(span, batch.proposal.drafts.get(job, ()), logits[row : row + span.logit_rows])
            row += span.logit_rows
        updates = self._collect(in_slots)
        self.times.engine_s += engine_s
        self._scheduler.record(engine_s)
        rows = sum(len(span.tokens) for span in batch.spans.values())
        self.cache.note_step(rows, engine_s)
        if self.splitter and len(logits) <= len(batch.spans):  # logits for many rows would spoil the measure
            self.splitter.kit.note_whole(rows, engine_s)
        batch.proposal.record(sum(len(_drawn(update.events)) for update in updates), engine_s)
        return updates

    def _collect(self, in_slots: Sequence[RunningJob]) -> list[Update]:
        """A job that is still at work misses the next step, and is collected after that."""
        updates = []
        for job in in_slots:
            if outcome := job.collect():
                self.draft_counts.add(outcome.guesses, _drawn(outcome.events))
                updates.append(Update(job.id, outcome.events, outcome.prefilled, job.take_surcharge(self._engine_s)))
                if outcome.events and isinstance(outcome.events[-1], Done | Failed):
                    self.release(job.id)
        return updates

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
        named += [*generation.marker_tokens(), *(generation.reasoning.closing if generation.reasoning else ())]
        for token in (min(named), max(named)):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequest(f"token {token} is not among the model's {self._vocab_size} tokens")


def _drawn(events: Sequence[Event]) -> list[int]:
    return [token for event in events if isinstance(event, Tokens) for token in event.tokens]
