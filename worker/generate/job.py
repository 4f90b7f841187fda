"""A job that is on this worker, in a slot or parked: what it owns, and the events that a step gives it."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from bonsaiq.native.engine import Span
from bonsaiq.native.handle import NativeError
from bonsaiq.native.sampler import Logits, NoTokenAllowed
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.protocol.events import Done, Event, Failed, Logprobs, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.cache.pages import PoolExhausted
from bonsaiq.worker.drafts.drafter import Drafter, Guess
from bonsaiq.worker.generate.allowance import LEAST_PATIENCE_S, Allowance
from bonsaiq.worker.generate.lane import Lane
from bonsaiq.worker.generate.sequence import Phase, TokenSequence
from bonsaiq.worker.images.prompt import PromptImages
from bonsaiq.worker.reply.reply import Reply, ReplyTools

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What a job has to report."""

    events: list[Event]
    prefilled: int = 0
    guesses: Sequence[Guess] = ()


class RunningJob:
    """Its reply and drafter are used only through its lane, and its cache handle only on the step's thread."""

    reply: Reply
    drafter: Drafter

    def __init__(
        self,
        job_id: str,
        generation: Generation,
        tokens: list[int],
        images: PromptImages,
        cache: CacheHandle,
        lane: Lane,
    ) -> None:
        """Takes over `cache`."""
        self.id = job_id
        self.sequence = TokenSequence(tokens)
        self.images = images
        self.cache = cache
        self.lane = lane
        self.allowance = Allowance()
        self.parked = False
        self.has_neighbours = False
        self._generation = generation
        self._owned = ExitStack()
        # From its preparation or from a step, until that is collected.
        self._outcome = Outcome([])
        self._in_step = self._closed = self._has_failed = False
        self._draft_tokens = self._accepted_draft_tokens = 0
        self._prompt_ms = self._predicted_ms = 0.0
        self._own_s = 0.0
        # How far the engine has come. That is past `computed` while a split prefill has yet to settle.
        self._reached = 0
        self._prefill_workers = 1
        self._lap_began = time.perf_counter()

    def prepare(self, tenant: str, history: Sequence[Tokens], tools: ReplyTools, *, drafts: bool) -> None:
        """A large grammar takes many steps' time to compile, and a slow one to follow through `history`."""

        def work() -> None:
            self.reply = self._owned.enter_context(closing(Reply(self._generation, tenant, tools)))
            self.reply.replay(history)
            if self.reply.length and (done := self._done()):
                self._outcome.events.append(done)
                return
            if drafts:
                self.drafter = Drafter(self.reply, self.sequence.tokens, tools)
            self.sequence.phase = Phase.PREFILL

        self.lane.start(partial(self._guarded, work), self.allowance.patience_s)

    @property
    def ready(self) -> bool:
        """Whether it can be in the next step."""
        return not self._in_step and self.sequence.phase is not Phase.PREPARING

    def unpark(self) -> None:
        self.parked = False
        self._lap_began = time.perf_counter()

    @property
    def unread(self) -> range:
        """Empty unless it is reading, and knows what the cache has for it."""
        is_reading = self.sequence.phase is Phase.PREFILL and self.cache.looked_up
        return range(self.cache.entry.computed, len(self.sequence.tokens) if is_reading else 0)

    @property
    def scores_prompt(self) -> bool:
        """Whether each row that it reads needs logits. After a resume with tokens, the log has them all."""
        return self._generation.prompt_logprobs and not self.reply.length

    def span(self, rows: range, guesses: Sequence[Guess] = ()) -> Span:
        """Only the sequence's last token gives logits, and the `guesses` that follow it."""
        tokens = [*self.sequence.tokens[rows.start : rows.stop], *(guess.token for guess in guesses)]
        draws = self.reply.end is None and rows.stop == len(self.sequence.tokens)
        logit_rows = len(tokens) if self.scores_prompt else draws + len(guesses)
        pages = self.cache.pages(rows.stop + len(guesses))
        return self.images.placed(Span(tokens, rows.start, pages, self.cache.state, logit_rows, len(guesses)))

    def head_span(self) -> Span:
        """What the MTP head reads to guess the token after the drafter's guesses so far."""
        tokens = [self.sequence.tokens[-1], *self.drafter.tokens]
        position = self.sequence.computed + len(tokens) - 1
        return self.images.placed(Span(tokens[-1:], position, self.cache.pages(position + 1), self.cache.state, 1))

    def attempt(self, work: Callable[[], None]) -> bool:
        """False if `work` fails, or the step cannot wait for it. It still ends before the job's later work begins."""
        self._begin(work)
        return self.lane.wait() and not self._has_failed

    def record(self, span: Span, guesses: Sequence[Guess], logits: Logits) -> None:
        """The engine has read `span`, which ends with `guesses`."""
        self.sequence.computed = span.position + len(span.tokens) - len(guesses)
        self._note(span, guesses, logits, 1)

    def record_shared(self, span: Span, logits: Logits, workers: int, *, settled: bool) -> None:
        """So many `workers` have read `span`. Only if it has `settled` do the job's pages and state stand for it."""
        self.sequence.computed = span.position + len(span.tokens) if settled else self.cache.entry.computed
        self._prefill_workers = max(self._prefill_workers, workers)
        self._note(span, (), logits, workers)

    def _note(self, span: Span, guesses: Sequence[Guess], logits: Logits, workers: int) -> None:
        self.cache.commit(self.sequence.tokens, self.sequence.computed)
        self._lap()
        end, reached = span.position + len(span.tokens) - len(guesses), self._reached
        if end <= reached:  # a split prefill broke, and the tenant neither sees nor pays for what is read again
            return
        self._in_step, self._reached = True, end
        events = self._outcome.events
        prefilled = end - max(reached, span.position) if self.sequence.phase is Phase.PREFILL else 0
        self._outcome = Outcome(events, prefilled, guesses)
        # The engine's own rows last only until its next step.
        rows = logits.copy() if self._works_aside or not self.lane.idle else logits
        self._begin(lambda: events.extend(self._events(span, rows, workers)))

    def collect(self) -> Outcome | None:
        """None if it has nothing to report, or is still at work."""
        if not self.lane.wait() or not (self._in_step or self._outcome.events):
            return None
        if self._in_step:
            self.cache.commit(self.sequence.tokens, self.sequence.computed)
        outcome, self._outcome, self._in_step = self._outcome, Outcome([]), False
        return outcome

    def take_surcharge(self, engine_s: float) -> int:
        """After `collect`: its work since the last call, in whole steps. Ordinary work comes to none."""
        own_s, self._own_s = self._own_s, 0.0
        return int(own_s / max(engine_s, LEAST_PATIENCE_S))

    def close(self) -> None:
        self._closed = True
        self.cache.close()
        if self._works_aside:  # freeing a matcher waits for others of the same grammar
            self.lane.start(self._owned.close, 0)
        else:
            self.lane.run(self._owned.close)

    @property
    def _works_aside(self) -> bool:
        """What a constraint's next mask will cost is not known beforehand. The sampler's cost is small and bounded."""
        return self.has_neighbours and self._generation.constraint is not None

    def _begin(self, work: Callable[[], None]) -> None:
        def charged() -> None:
            self.allowance.spend(self._guarded(work))

        if self._works_aside:
            self.lane.start(charged, self.allowance.patience_s)
        else:
            self.lane.run(charged)

    def _guarded(self, work: Callable[[], None]) -> float:
        """Returns its processor time. Events before a failure still belong to the reply, and nothing follows it."""
        if self._closed or self._has_failed:
            return 0
        began = time.thread_time()
        try:
            work()
        except Exception as error:
            self._has_failed = True
            self._outcome.events.append(failure(self.id, error))
        spent_s = time.thread_time() - began
        self._own_s += spent_s
        return spent_s

    def _events(self, span: Span, logits: Logits, workers: int) -> Iterator[Event]:
        sequence, end = self.sequence, span.position + len(span.tokens) - span.draft_rows
        scores: tuple[Logprobs, ...] = ()
        if self.scores_prompt:
            predicted = self._generation.prompt[span.position + 1 : end + 1]
            scores = tuple(map(self.reply.score, logits, predicted))
            logits = logits[len(predicted) :] if self.reply.end is None else logits[:0]
        if not self.reply.length:
            yield Progress(
                processed=end,
                total=len(self._generation.prompt),
                cached=self.cache.cached,
                moved=self.cache.moved,
                workers=workers,
                elapsed_ms=self._prompt_ms,
                logprobs=scores,
            )
        if end == len(sequence.tokens):
            sequence.phase = Phase.DECODE
            yield from self._draw(logits, span.tokens[len(span.tokens) - span.draft_rows :])
            if (done := self._done()) is not None:
                yield done

    def _draw(self, logits: Logits, drafts: Sequence[int]) -> Iterator[Tokens]:
        """Each row was computed as if the drafts before it were right, so it counts only if they were drawn."""
        self._draft_tokens += len(drafts)
        # Iterating over an array would end by raising and wording an IndexError.
        for row, draft in zip_longest(range(len(logits)), drafts):
            drawn = self.reply.advance(logits[row], self._predicted_ms)
            self.sequence.tokens += drawn.tokens
            yield (
                drawn.model_copy(update={"elapsed_ms": self._predicted_ms}) if self._generation.timed_tokens else drawn
            )
            if drawn.tokens != (draft,):
                return
            self._accepted_draft_tokens += 1
            if self.reply.end is not None:
                return
            self.sequence.computed += 1

    def _lap(self) -> None:
        now = time.perf_counter()
        if self.sequence.phase is Phase.DECODE:
            self._predicted_ms += 1000 * (now - self._lap_began)
        else:
            self._prompt_ms += 1000 * (now - self._lap_began)
        self._lap_began = now

    def _done(self) -> Done | None:
        if self.reply.end is None:
            return None
        self._lap()
        return Done(
            reason=self.reply.end,
            stop_word=self.reply.stop_word,
            line_limit=self.reply.reached_line_limit,
            prompt_tokens=len(self._generation.prompt),
            cached_tokens=self.cache.cached,
            moved_tokens=self.cache.moved,
            completion_tokens=self.reply.length,
            draft_tokens=self._draft_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            prefill_workers=self._prefill_workers,
            prompt_ms=self._prompt_ms,
            predicted_ms=self._predicted_ms,
        )


def failure(job_id: str, error: Exception) -> Failed:
    if isinstance(error, BonsaiqError | NoTokenAllowed):
        return Failed(code="invalid", message=str(error))
    log.error("job %s failed", job_id, exc_info=error)
    explained = isinstance(error, NativeError | PoolExhausted)
    return Failed(code="internal", message=str(error) if explained else "the worker failed; its log has the cause")
