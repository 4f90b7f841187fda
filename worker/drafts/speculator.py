"""Decides, for all decoding slots of a step together, which drafts to make and which of them to verify."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple, Protocol

from bonsaiq.models.active import WeightReads
from bonsaiq.native.engine import Engine, Span
from bonsaiq.worker.drafts.costs import RowCosts
from bonsaiq.worker.drafts.drafter import Drafter, Guess
from bonsaiq.worker.drafts.odds import Source

# No row is so cheap that a guess less likely than this would pay for it.
LEAST_CHANCE = 0.04
# While prompts are being read, a draft takes the place of a prompt row, which is never wasted.
LEAST_CHANCE_BESIDE_PROMPTS = 0.5


class DecodingJob(Protocol):
    drafter: Drafter

    def head_span(self) -> Span: ...

    def attempt(self, work: Callable[[], None]) -> bool:
        """Runs a call of the drafter. False if that runs long, and the step is to do without its guesses."""


class Proposal(NamedTuple):
    # What one step is to verify.
    drafts: Mapping[DecodingJob, Sequence[Guess]]
    # Which costs that step's time bears on, if any.
    costs: RowCosts | None = None
    head_calls_s: Sequence[float] = ()

    @property
    def rows(self) -> int:
        return sum(map(len, self.drafts.values()))

    def record(self, tokens: int, engine_s: float) -> None:
        if self.costs is not None:
            self.costs.record(self.rows, tokens, engine_s, self.head_calls_s)


@dataclass
class DraftCounts:
    """Running totals, by source and by depth within the draft, from 1."""

    verified: Counter[tuple[Source, int]] = field(default_factory=Counter)
    accepted: Counter[tuple[Source, int]] = field(default_factory=Counter)

    def add(self, guesses: Sequence[Guess], drawn: Sequence[int]) -> None:
        for index, guess in enumerate(guesses):
            self.verified[guess.kind.source, index + 1] += 1
            if index < len(drawn) and drawn[index] == guess.token:
                self.accepted[guess.kind.source, index + 1] += 1


class Speculator:
    def __init__(self, engine: Engine, depth: int, reads: WeightReads, *, has_head: bool, fixed: bool) -> None:
        """Drafts are at most `depth` long. If `fixed`, they are that long whenever a source has guesses."""
        self._engine = engine
        self._depth = depth
        self._has_head = has_head
        self._fixed = fixed
        self._costs_of_slots = cache(partial(RowCosts, bytes_read=reads.for_rows))

    def propose(self, jobs: Sequence[DecodingJob], max_rows: int, *, beside_prompts: bool) -> Proposal:
        if not (jobs and self._depth):
            return Proposal({})
        costs = self._costs_of_slots(len(jobs))
        least_chance = 0 if self._fixed else LEAST_CHANCE_BESIDE_PROMPTS if beside_prompts else LEAST_CHANCE
        begun = [job for job in jobs if job.attempt(partial(job.drafter.begin, self._depth))]
        head_calls_s = self._run_head(begun, costs, least_chance) if self._has_head else ()
        jobs = [job for job in jobs if job.attempt(partial(job.drafter.finish, least_chance))]
        # The sort is stable, and chances fall along a draft, so each job gets a beginning of its own.
        rows = [(guess, job) for job in jobs for guess in job.drafter.guesses]
        rows = sorted(rows, key=lambda row: -row[0].chance)[:max_rows]
        count = len(rows) if self._fixed else costs.rows_to_verify([guess.chance for guess, _ in rows])
        drafts: dict[DecodingJob, list[Guess]] = {}
        for guess, job in rows[:count]:
            drafts.setdefault(job, []).append(guess)
        return Proposal(drafts, None if beside_prompts else costs, head_calls_s)

    def _run_head(self, asking: Sequence[DecodingJob], costs: RowCosts, least_chance: float) -> list[float]:
        """One call for all jobs per depth. A job drops out for good once a guess that costs nothing is as likely."""
        calls_s: list[float] = []
        rows = 0
        while asking := [job for job in asking if _wants_head(job.drafter, least_chance, costs.exploring)]:
            chances = [job.drafter.head_chance for job in asking]
            if not (self._fixed or costs.head_pays(chances, rows) or (costs.exploring and not rows)):
                break
            spans = [job.head_span() for job in asking]
            began = time.perf_counter()
            logits = self._engine.draft(spans, chained=bool(calls_s))
            calls_s.append(time.perf_counter() - began)
            rows += len(asking)
            guessing = zip(asking, logits.copy(), strict=True)  # a late guess may outlast the engine's rows
            asking = [job for job, row in guessing if job.attempt(partial(job.drafter.add_head_guess, row))]
        return calls_s


def _wants_head(drafter: Drafter, least_chance: float, exploring: bool) -> bool:
    if not drafter.has_room or (drafter.head_chance < least_chance and (drafter.guesses or not exploring)):
        return False
    free = drafter.free_guess()
    return free is None or free.chance < drafter.head_chance
