"""A stretch of a prompt that one set of workers reads by one plan, as its owner sees it.

    owner: head ─rows▶ partner ─rows▶ partner ─rows▶ owner: tail
                          └──────────────┴─ pages, and at a settling chunk states ─▶ owner

Head and tail work on the spare state. The job's own state and its `computed` move only when a chunk settles, so the
cache, the store and whoever goes on with the job always find them whole.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.native.sampler import Logits
from bonsaiq.queue.crew import Helper
from bonsaiq.queue.wire import WINDOW_BYTES
from bonsaiq.worker.cache.entry import pages_for
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.images.prompt import PromptImages
from bonsaiq.worker.split.kit import Kit, Passage
from bonsaiq.worker.split.messages import (
    Begin,
    Message,
    OutOfOrder,
    Page,
    Post,
    Rows,
    Settled,
    State,
    Vectors,
    pages_of,
    state_of,
)
from bonsaiq.worker.split.plan import SETTLE_EVERY, Plan, most_rows_ahead

# Recurrent states that are being put together at once. The memory plan has room for them.
_MOST_SETTLING = 2
_MOST_BACKLOG_BYTES = 8 * WINDOW_BYTES


class Reader(Protocol):
    """A job whose prompt is being read."""

    id: str
    cache: CacheHandle
    images: PromptImages

    @property
    def unread(self) -> range:
        """Empty unless it is reading, and knows what the cache has for it."""

    @property
    def scores_prompt(self) -> bool: ...

    def span(self, rows: range) -> Span: ...

    def record_shared(self, span: Span, logits: Logits, workers: int, *, settled: bool) -> None: ...


@dataclass
class _Chunk:
    rows: range
    settles: bool
    # Kept until the line has settled past it, so that the owner never has to compute its head twice.
    after_head: Vectors | None = None
    before_tail: Vectors | None = None
    states: list[State] = field(default_factory=list)
    settled_by: set[str] = field(default_factory=set)


class Leg:
    def __init__(self, kit: Kit, job: Reader, post: Post, plan: Plan, partners: Sequence[Helper], rows: range) -> None:
        self.plan, self.post = plan, post
        # Empty once the owner carries on alone.
        self.partners = list(partners)
        # Rows that it has yet to feed in.
        self.ahead = rows
        # What a row takes in the tail, once a whole chunk has been timed.
        self.tail_s: float | None = None
        self._kit, self._job = kit, job
        self._layers_of = {partner.address: layers for partner, layers in zip(partners, plan.layers[1:], strict=True)}
        # Where the job stands, where the tail does, and where the newest settling chunk ends.
        self._settled = self._read = self._marked = rows.start
        self._chunks: deque[_Chunk] = deque()
        self._head: Passage | None = None
        self._middle: Passage | None = None
        self._chunk_tail_s = 0.0
        if rows.start:
            kit.engine.copy_state(kit.state, job.cache.state, rows.start)
        self._setting_up = self._set_up(rows.start)

    @property
    def is_over(self) -> bool:
        return not (self.ahead or self._chunks)

    def wind_up(self) -> None:
        """Ends after one more chunk, with nothing lost."""
        self.ahead = self.ahead[: self.plan.chunk_rows]

    def carry_on_alone(self) -> None:
        """Takes what has passed the head through all other layers here, from where the line last settled."""
        kit, engine = self._kit, self._kit.engine
        self.partners, self._setting_up, self._read = [], iter(()), self._settled
        self.wind_up()
        for chunk in self._chunks:
            chunk.before_tail = None
            chunk.states = [state for state in chunk.states if state.first in self.plan.layers[0]]
        if self._settled:
            rest = range(self.plan.layers[0].stop, engine.all_layers.stop)
            for state in state_of(engine, self._job.cache.state, rest, self._settled):
                engine.import_state(kit.state, state.layers, state.position, state.data)

    def take(self, sender: str, message: Message) -> None:
        layers = self._layers_of.get(sender, ())
        match message:
            case Rows() if sender == self.partners[-1].address:
                chunk = self._chunk_ending_at(message.end)
                if message.vectors.shape != (len(chunk.rows), self._kit.engine.width):
                    raise OutOfOrder("these are not the rows that were sent")
                chunk.before_tail = message.vectors
            # Pages before the one in which the job stands may be shared with other entries.
            case Page() if message.layers == layers and self._settled < (message.index + 1) * PAGE_TOKENS:
                if message.index >= pages_for(self.ahead.start):
                    raise OutOfOrder("this page lies past the rows that were sent")
                self._kit.engine.import_page(self._job.cache.pages(0)[message.index], message.layers, message.data)
            case State() if len(message.layers) == 1 and message.first in layers:
                if len(message.data) != self._kit.engine.part_sizes(message.layers).state_bytes:
                    raise OutOfOrder("this is not the layer's state")
                self._chunk_ending_at(message.position).states.append(message)
            case Settled() if layers:
                self._chunk_ending_at(message.position).settled_by.add(sender)
            case _:
                raise OutOfOrder(f"the owner cannot take this `{message.kind}`")

    def step(self, budget_s: float) -> bool:
        """False if it can only wait."""
        while self._kit.wire.backlog_bytes < _MOST_BACKLOG_BYTES and (letter := next(self._setting_up, None)):
            self.post.send(*letter)
        began = time.perf_counter()
        has_read = self._advance_tail(budget_s)
        if self.partners or not has_read:
            return self._advance_head(budget_s - (time.perf_counter() - began)) or has_read
        return has_read

    def _set_up(self, position: int) -> Iterator[tuple[str, Message]]:
        """Lazily, since a long prefix has gigabytes of KV. Nothing settles, and so nothing changes, before its end."""
        engine, cache = self._kit.engine, self._job.cache
        successors = [*list(self._layers_of)[1:], self._kit.wire.address]
        for (address, layers), successor in zip(self._layers_of.items(), successors, strict=True):
            for page in pages_of(engine, cache.pages(position), layers, range(pages_for(position)), position):
                yield address, page
            for state in state_of(engine, cache.state, layers, position) if position else ():
                yield address, state
            share = {"first": layers.start, "end": layers.stop, "position": position}
            yield address, Begin(**share, successor=successor, takes_ffn=self.plan.lends_ffn)

    def _chunk_ending_at(self, position: int) -> _Chunk:
        for chunk in self._chunks:
            if chunk.rows.stop == position:
                return chunk
        raise OutOfOrder(f"no chunk ends at {position}")

    def _next_chunk(self) -> _Chunk | None:
        """None while the line holds all that it may."""
        start, is_recurrent = self.ahead.start, self._kit.shape.state_bytes > 0
        pauses = [pause for pause in self._job.cache.pauses if pause > start]
        must_settle_at = min([self.ahead.stop, self._marked + SETTLE_EVERY, *pauses])
        rows = range(start, min(start + self.plan.chunk_rows, must_settle_at))
        settles = rows.stop == must_settle_at or not is_recurrent
        has_room = rows.stop - self._read <= most_rows_ahead(self.plan)
        is_crowded = is_recurrent and settles and sum(chunk.settles for chunk in self._chunks) >= _MOST_SETTLING
        return _Chunk(rows, settles) if rows and has_room and not is_crowded else None

    def _advance_head(self, budget_s: float) -> bool:
        kit, layers = self._kit, self.plan.layers[0]
        if not self._head:
            if not (chunk := self._next_chunk()) or self._job.images.awaits(chunk.rows):
                return False
            self._chunks.append(chunk)
            self.ahead = self.ahead[len(chunk.rows) :]
            self._marked = chunk.rows.stop if chunk.settles else self._marked
            span = self._job.images.filled(self._job.span(chunk.rows))
            self._head = Passage(kit, span, layers, leaves_ffn=self.plan.lends_ffn)
        if (vectors := self._head.advance(budget_s)) is not None:
            self._head, chunk = None, self._chunks[-1]
            chunk.after_head = vectors
            if self.partners:
                rows = Rows.of(self._job.span(chunk.rows), settles=chunk.settles)
                self.post.send(self.partners[0].address, rows.carrying(vectors))
            if chunk.settles:
                chunk.states += state_of(kit.engine, kit.state, layers, chunk.rows.stop)
        return True

    def _advance_tail(self, budget_s: float) -> bool:
        chunk = next((chunk for chunk in self._chunks if chunk.rows.stop > self._read), None)
        if not chunk or chunk.after_head is None:
            return False
        if chunk.before_tail is None and not self.partners:
            layers = range(self.plan.layers[0].stop, self._kit.shape.last_cut)
            span = self._job.span(chunk.rows)._replace(vectors=chunk.after_head)
            self._middle = self._middle or Passage(self._kit, span, layers, takes_ffn=self.plan.lends_ffn)
            chunk.before_tail = self._middle.advance(budget_s)
            self._middle = self._middle if chunk.before_tail is None else None
            return True
        if chunk.before_tail is None or (chunk.settles and len(chunk.settled_by) < len(self.partners)):
            return False
        self._run_tail(chunk, chunk.before_tail[self._read - chunk.rows.start :], budget_s)
        return True

    def _run_tail(self, chunk: _Chunk, vectors: Vectors, budget_s: float) -> None:
        kit, job, unit = self._kit, self._job, self._kit.shape.row_unit
        fitting = max(1, int(budget_s / (unit * kit.tail_layers * kit.layer_s))) * unit
        vectors = vectors[: kit.max_logit_rows if job.scores_prompt else fitting]
        span = job.span(range(self._read, self._read + len(vectors)))._replace(state=kit.state, vectors=vectors)
        began = time.perf_counter()
        logits = kit.engine.step([span], kit.shape.last_cut)
        self._read += len(vectors)
        settles = chunk.settles and self._read == chunk.rows.stop
        self._chunk_tail_s += time.perf_counter() - began
        if settles:
            self._settle(chunk)
        job.record_shared(span, logits, 1 + len(self.partners), settled=settles)
        kit.counts.owned_tokens += len(vectors) * bool(self.partners)
        if self._read == chunk.rows.stop:
            if len(chunk.rows) == self.plan.chunk_rows:
                measured_s = self._chunk_tail_s / len(chunk.rows)
                self.tail_s = measured_s if self.tail_s is None else self.tail_s + (measured_s - self.tail_s) / 4
            chunk.before_tail, self._chunk_tail_s = None, 0.0

    def _settle(self, chunk: _Chunk) -> None:
        kit, engine, position = self._kit, self._kit.engine, chunk.rows.stop
        computed_here = range(kit.shape.last_cut if self.partners else self.plan.layers[0].stop, engine.all_layers.stop)
        for state in (*chunk.states, *state_of(engine, kit.state, computed_here, position)):
            engine.import_state(self._job.cache.state, state.layers, position, state.data)
        while self._chunks and self._chunks[0].rows.stop <= position:
            self._chunks.popleft()
        self._settled = position
