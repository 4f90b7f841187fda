"""A job that is on this worker, in a slot or parked: what it owns, and the events that a step gives it."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import zip_longest

from bonsaiq.native.engine import Span
from bonsaiq.native.sampler import Logits
from bonsaiq.protocol.events import Done, Event, Logprobs, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.drafts.drafter import Drafter
from bonsaiq.worker.generate.sequence import TokenSequence
from bonsaiq.worker.reply.reply import Reply


class RunningJob:
    reply: Reply

    def __init__(
        self,
        job_id: str,
        generation: Generation,
        history: Sequence[Tokens],
        sequence: TokenSequence,
        prepared: Future[Reply],
    ) -> None:
        """Takes over `sequence` and the reply. The job can begin once that is prepared."""
        self.id = job_id
        self.sequence = sequence
        self.prepared = prepared
        self.begun = False
        self.parked = False
        self.decoding = False
        # The speculator keeps these: the job's source of guesses, and those that the next step verifies.
        self.drafter: Drafter | None = None
        self.drafts: list[int] = []
        self._generation = generation
        self._history = history
        self._draft_tokens = self._accepted_draft_tokens = 0
        self._prompt_ms = self._predicted_ms = 0.0
        self._lap_began = time.perf_counter()

    def begin(self) -> Done | None:
        """Gives the last event at once if the history already holds the last token."""
        self.reply = self.prepared.result()
        self.reply.replay(self._history)
        self.begun = True
        return self._done() if self.reply.length else None

    def park(self) -> None:
        self.parked = True

    def unpark(self) -> None:
        self.parked = False
        self._lap_began = time.perf_counter()

    @property
    def scores_prompt(self) -> bool:
        """Whether each row that it reads needs logits. After a resume with tokens, the log has them all."""
        return self._generation.prompt_logprobs and not self.reply.length

    def next_span(self, rows: int) -> Span:
        span = self.sequence.next_span(rows, wants_logits=self.reply.end is None, drafts=self.drafts)
        return span._replace(logit_rows=len(span.tokens)) if self.scores_prompt else span

    def record(self, span: Span, logits: Logits) -> Iterator[Event]:
        """The engine has read `span`. If this raises, the events before that still belong to the reply."""
        self.sequence.computed += len(span.tokens) - span.draft_rows
        self._lap()
        scores: tuple[Logprobs, ...] = ()
        if self.scores_prompt:
            predicted = self._generation.prompt[span.position + 1 : self.sequence.computed + 1]
            scores = tuple(map(self.reply.score, logits, predicted))
            logits = logits[len(predicted) :] if self.reply.end is None else logits[:0]
        if not self.decoding and not self.reply.length:
            yield Progress(
                processed=self.sequence.computed,
                total=len(self._generation.prompt),
                cached=self.sequence.cached,
                moved=self.sequence.moved,
                elapsed_ms=self._prompt_ms,
                logprobs=scores,
            )
        if not self.sequence.pending:
            self.decoding = True
            yield from self._draw(logits)
            if (done := self._done()) is not None:
                yield done

    def _draw(self, logits: Logits) -> Iterator[Tokens]:
        """Each row was computed as if the drafts before it were right, so it counts only if they were drawn."""
        self._draft_tokens += len(self.drafts)
        # Iterating over an array would end by raising and wording an IndexError.
        for row, draft in zip_longest(range(len(logits)), self.drafts):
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

    def close(self) -> None:
        self.sequence.close()
        self.prepared.cancel()
        # This runs at once, unless the reply is being prepared just now.
        self.prepared.add_done_callback(_close_reply)

    def _lap(self) -> None:
        now = time.perf_counter()
        if self.decoding:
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
            cached_tokens=self.sequence.cached,
            moved_tokens=self.sequence.moved,
            completion_tokens=self.reply.length,
            draft_tokens=self._draft_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            prompt_ms=self._prompt_ms,
            predicted_ms=self._predicted_ms,
        )


def _close_reply(prepared: Future[Reply]) -> None:
    if not prepared.cancelled() and prepared.exception() is None:
        prepared.result().close()
