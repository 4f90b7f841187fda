"""Decides, for all decoding slots of a step together, which drafts to make and which of them to verify."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bonsaiq.native.engine import Engine
from bonsaiq.worker.drafts.costs import RowCosts
from bonsaiq.worker.drafts.drafter import Drafter
from bonsaiq.worker.drafts.odds import Source
from bonsaiq.worker.generate.running_job import RunningJob
from bonsaiq.worker.reply.reply import ReplyTools

# No row is so cheap that a guess less likely than this would pay for it.
LEAST_CHANCE = 0.04
# While prompts are being read, a draft takes the place of a prompt row, which is never wasted.
LEAST_CHANCE_BESIDE_PROMPTS = 0.5


@dataclass
class DraftCounts:
    """Running totals, by source and by depth within the draft, from 1."""

    verified: Counter[tuple[Source, int]] = field(default_factory=Counter)
    accepted: Counter[tuple[Source, int]] = field(default_factory=Counter)


class Speculator:
    def __init__(self, engine: Engine, tools: ReplyTools, depth: int, *, has_head: bool, fixed: bool) -> None:
        """Drafts are at most `depth` long. If `fixed`, they are that long whenever a source has guesses."""
        self._engine = engine
        self._tools = tools
        self._depth = depth
        self._has_head = has_head
        self._fixed = fixed
        self._costs_by_slots: dict[int, RowCosts] = {}
        # The round in progress: each job, its drafter, and its number of tokens before the step.
        self._round: list[tuple[RunningJob, Drafter, int]] = []
        self._head_calls_s: list[float] = []
        self._beside_prompts = False
        self.counts = DraftCounts()

    def propose(self, jobs: Sequence[RunningJob], max_rows: int) -> int:
        """Sets the `drafts` of those jobs that are decoding. Returns how many there are, `max_rows` at most."""
        began = time.perf_counter()
        decoding = [job for job in jobs if job.decoding and self._depth]
        self._round = [(job, self._drafter(job), len(job.sequence.tokens)) for job in decoding]
        if not self._round:
            return 0
        self._beside_prompts = len(self._round) < len(jobs)
        least_chance = 0 if self._fixed else LEAST_CHANCE_BESIDE_PROMPTS if self._beside_prompts else LEAST_CHANCE
        for _, drafter, _ in self._round:
            drafter.begin(self._depth)
        self._head_calls_s = []
        if self._has_head:
            self._run_head(least_chance)
        for _, drafter, _ in self._round:
            drafter.add_free_guesses(least_chance)
            drafter.end()
        # The sort is stable, and chances fall along a draft, so each job gets a beginning of its own.
        rows = [(guess, job) for job, drafter, _ in self._round for guess in drafter.guesses]
        rows = sorted(rows, key=lambda row: -row[0].chance)[:max_rows]
        count = len(rows) if self._fixed else self._costs.rows_to_verify([guess.chance for guess, _ in rows])
        for guess, job in rows[:count]:
            job.drafts.append(guess.token)
        self._tools.times.draft_s += time.perf_counter() - began
        return count

    def record(self, engine_s: float) -> None:
        """After the jobs have recorded the step."""
        rows = tokens = 0
        for job, drafter, length_before in self._round:
            drawn = job.sequence.tokens[length_before:]
            for index, guess in enumerate(drafter.guesses[: len(job.drafts)]):
                self.counts.verified[guess.kind.source, index + 1] += 1
                if index < len(drawn) and drawn[index] == guess.token:
                    self.counts.accepted[guess.kind.source, index + 1] += 1
            rows += len(job.drafts)
            tokens += len(drawn)
            job.drafts = []
            drafter.learn(drawn)
        if self._round and not self._beside_prompts:
            self._costs.record(rows, tokens, engine_s, self._head_calls_s)
        self._round = []

    @property
    def _costs(self) -> RowCosts:
        slots = len(self._round)
        if slots not in self._costs_by_slots:
            self._costs_by_slots[slots] = RowCosts(slots)
        return self._costs_by_slots[slots]

    def _drafter(self, job: RunningJob) -> Drafter:
        if job.drafter is None:
            job.drafter = Drafter(job.reply, job.sequence.tokens, self._tools)
        return job.drafter

    def _run_head(self, least_chance: float) -> None:
        """One call for all jobs per depth. A job drops out for good once a guess that costs nothing is as likely."""
        asking = [(job, drafter) for job, drafter, _ in self._round]
        rows = 0
        while asking := [(job, drafter) for job, drafter in asking if self._wants_head(drafter, least_chance)]:
            chances = [drafter.head_chance for _, drafter in asking]
            if not (self._fixed or self._costs.head_pays(chances, rows) or (self._costs.exploring and not rows)):
                return
            spans = [job.sequence.head_span(drafter.tokens) for job, drafter in asking]
            began = time.perf_counter()
            logits = self._engine.draft(spans, chained=bool(self._head_calls_s))
            self._head_calls_s.append(time.perf_counter() - began)
            for (_, drafter), row in zip(asking, logits, strict=True):
                drafter.add_head_guess(row)
            rows += len(asking)

    def _wants_head(self, drafter: Drafter, least_chance: float) -> bool:
        if not drafter.has_room:
            return False
        if drafter.head_chance < least_chance and (drafter.guesses or not self._costs.exploring):
            return False
        free = drafter.free_guess()
        return free is None or free.chance < drafter.head_chance
