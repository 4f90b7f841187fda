"""A job that is on this worker, in a slot or parked: what it owns, and the events that a step gives it."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import zip_longest

from bonsaiq.native.engine import Span
from bonsaiq.native.handle import NativeError
from bonsaiq.native.sampler import Logits, NoTokenAllowed
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.protocol.events import Done, Event, Failed, Logprobs, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.cache.pages import PoolExhausted
from bonsaiq.worker.drafts.drafter import Drafter
from bonsaiq.worker.generate.sequence import Phase, TokenSequence
from bonsaiq.worker.reply.reply import Reply

log = logging.getLogger(__name__)


class RunningJob:
    reply: Reply
    drafter: Drafter

    def __init__(
        self,
        job_id: str,
        generation: Generation,
        history: Sequence[Tokens],
        sequence: TokenSequence,
        cache: CacheHandle,
        prepared: Future[Reply],
    ) -> None:
        """Takes over `cache` and the reply. The job can begin once that is prepared."""
        self.id = job_id
        self.sequence = sequence
        self.cache = cache
        self.prepared = prepared
        self.parked = False
        self._generation = generation
        self._history = history
        self._draft_tokens = self._accepted_draft_tokens = 0
        self._prompt_ms = self._predicted_ms = 0.0
        self._lap_began = time.perf_counter()

    def begin(self) -> Done | None:
        """Gives the last event at once if the history already holds the last token."""
        self.reply = self.prepared.result()
        self.reply.replay(self._history)
        self.sequence.phase = Phase.PREFILL
        return self._done() if self.reply.length else None

    def unpark(self) -> None:
        self.parked = False
        self._lap_began = time.perf_counter()

    @property
    def scores_prompt(self) -> bool:
        """Whether each row that it reads needs logits. After a resume with tokens, the log has them all."""
        return self._generation.prompt_logprobs and not self.reply.length

    def span(self, rows: range, drafts: Sequence[int]) -> Span:
        """Only the sequence's last token gives logits, and the `drafts` that follow it."""
        tokens = [*self.sequence.tokens[rows.start : rows.stop], *drafts]
        draws = self.reply.end is None and rows.stop == len(self.sequence.tokens)
        logit_rows = len(tokens) if self.scores_prompt else draws + len(drafts)
        pages = self.cache.pages(rows.stop + len(drafts))
        return Span(tokens, rows.start, pages, self.cache.state, logit_rows, len(drafts))

    def head_span(self) -> Span:
        """What the MTP head reads to guess the token after the drafter's guesses so far."""
        tokens = [self.sequence.tokens[-1], *self.drafter.tokens]
        position = self.sequence.computed + len(tokens) - 1
        return Span(tokens[-1:], position, self.cache.pages(position + 1), self.cache.state, 1)

    def record(self, span: Span, logits: Logits) -> list[Event]:
        """The engine has read `span`. Events before a failure still belong to the reply."""
        self.sequence.computed = span.position + len(span.tokens) - span.draft_rows
        self._lap()
        events: list[Event] = []
        try:
            events.extend(self._events(span, logits))
        except Exception as error:
            events.append(failure(self.id, error))
        self.cache.commit(self.sequence.tokens, self.sequence.computed)
        return events

    def close(self) -> None:
        self.cache.close()
        self.prepared.cancel()
        # This runs at once, unless the reply is being prepared just now.
        self.prepared.add_done_callback(_close_reply)

    def _events(self, span: Span, logits: Logits) -> Iterator[Event]:
        sequence = self.sequence
        scores: tuple[Logprobs, ...] = ()
        if self.scores_prompt:
            predicted = self._generation.prompt[span.position + 1 : sequence.computed + 1]
            scores = tuple(map(self.reply.score, logits, predicted))
            logits = logits[len(predicted) :] if self.reply.end is None else logits[:0]
        if not self.reply.length:
            yield Progress(
                processed=sequence.computed,
                total=len(self._generation.prompt),
                cached=self.cache.cached,
                moved=self.cache.moved,
                elapsed_ms=self._prompt_ms,
                logprobs=scores,
            )
        if sequence.computed == len(sequence.tokens):
            sequence.phase = Phase.DECODE
            yield from self._draw(logits, span.tokens[len(span.tokens) - span.draft_rows :])
            if (done := self._done()) is not None:
                yield done

    def _draw(self, logits: Logits, drafts: Sequence[int]) -> Iterator[Tokens]:
        """Each row was computed as if the drafts before it were right, so it counts only if they were drawn."""
        self._draft_tokens += len(drafts)
        # Iterating over an array would end by raising and wording an IndexError.
        for row, draft in zip_longest(range(len(logits)), drafts):
            drawn = self.reply.advance(logits[row])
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
            prompt_tokens=len(self._generation.prompt),
            cached_tokens=self.cache.cached,
            moved_tokens=self.cache.moved,
            completion_tokens=self.reply.length,
            draft_tokens=self._draft_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            prompt_ms=self._prompt_ms,
            predicted_ms=self._predicted_ms,
        )


def failure(job_id: str, error: Exception) -> Failed:
    if isinstance(error, BonsaiqError | NoTokenAllowed):
        return Failed(code="invalid", message=str(error))
    log.error("job %s failed", job_id, exc_info=error)
    explained = isinstance(error, NativeError | PoolExhausted)
    return Failed(code="internal", message=str(error) if explained else "the worker failed; its log has the cause")


def _close_reply(prepared: Future[Reply]) -> None:
    if not prepared.cancelled() and prepared.exception() is None:
        prepared.result().close()
