"""A job that is on this worker, in a slot or parked: what it owns, and the events that a step gives it."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from bonsaiq.native.engine import Span
from bonsaiq.native.sampler import Logits
from bonsaiq.protocol.events import Done, Event, Progress, Tokens
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.reply import Reply
from bonsaiq.worker.sequence import TokenSequence
from bonsaiq.worker.stepper import Update


class RunningJob:
    _reply: Reply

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
        self._generation = generation
        self._history = history
        self._reading_prompt = True
        self._prompt_ms = self._predicted_ms = 0.0
        self._lap_began = time.perf_counter()

    def begin(self) -> Done | None:
        """Gives the last event at once if the history already holds the last token."""
        self._reply = self.prepared.result()
        self._reply.replay(self._history)
        self.begun = True
        return self._done() if self._reply.length else None

    def park(self) -> None:
        self.parked = True

    def unpark(self) -> None:
        self.parked = False
        self._lap_began = time.perf_counter()

    def next_span(self, rows: int) -> Span:
        return self.sequence.next_span(rows, wants_logits=self._reply.end is None)

    def record(self, rows: int, logits: Logits | None) -> Update:
        """The engine has read `rows` more tokens. There are logits if these were the last, and a reply is wanted."""
        self.sequence.computed += rows
        self._lap()
        events: list[Event] = []
        prefilled = rows if self._reading_prompt else 0
        if prefilled and not self._reply.length:
            total = len(self._generation.prompt)
            events.append(
                Progress(
                    processed=self.sequence.computed,
                    total=total,
                    cached=self.sequence.cached,
                    elapsed_ms=self._prompt_ms,
                )
            )
        if not self.sequence.pending:
            self._reading_prompt = False
            if logits is not None:
                drawn = self._reply.advance(logits)
                self.sequence.tokens += drawn.tokens
                events.append(drawn)
            if (done := self._done()) is not None:
                events.append(done)
        return Update(self.id, events, prefilled)

    def close(self) -> None:
        self.sequence.close()
        self.prepared.cancel()
        # This runs at once, unless the reply is being prepared just now.
        self.prepared.add_done_callback(_close_reply)

    def _lap(self) -> None:
        now = time.perf_counter()
        if self._reading_prompt:
            self._prompt_ms += 1000 * (now - self._lap_began)
        else:
            self._predicted_ms += 1000 * (now - self._lap_began)
        self._lap_began = now

    def _done(self) -> Done | None:
        if self._reply.end is None:
            return None
        self._lap()
        return Done(
            reason=self._reply.end,
            stop_word=self._reply.stop_word,
            prompt_tokens=len(self._generation.prompt),
            cached_tokens=self.sequence.cached,
            moved_tokens=self.sequence.moved,
            completion_tokens=self._reply.length,
            prompt_ms=self._prompt_ms,
            predicted_ms=self._predicted_ms,
        )


def _close_reply(prepared: Future[Reply]) -> None:
    if not prepared.cancelled() and prepared.exception() is None:
        prepared.result().close()
