"""A simulation of split prefill on fleets that are not at hand, from layers' times and sizes that are measured here.

It takes the workers' own plan, and follows each chunk and each piece of a message through workers and Redis's link.
"""

import heapq
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.queue.wire import PIECE_BYTES
from bonsaiq.worker.cache.checkpoints import checkpoint_positions
from bonsaiq.worker.cache.store.recording import PROGRESS_TOKENS
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.split.plan import Plan, Shape, Task, best_plan, most_rows_ahead

GIGABIT = 125e6 * 0.94  # less the headers of TCP
# The 27B's layers repeat: three of DeltaNet, then one of attention.
_PERIOD, _ROWS, _FAR = 4, 64, 8192


@dataclass(frozen=True)
class Costs:
    """Seconds for a row, and bytes."""

    delta_s: float
    attention_s: float
    last_s: float
    ffn_s: float
    # What each earlier position adds in a layer of attention.
    position_s: float
    # What a byte takes the worker that sends it, or the one that receives it.
    byte_s: float
    row_unit: int
    row_bytes: int
    kv_bytes: int
    state_bytes: int

    def quicker(self, times: float) -> "Costs":
        names = ("delta_s", "attention_s", "last_s", "ffn_s", "position_s")
        return replace(self, **{name: getattr(self, name) / times for name in names})

    def seconds(self, layers: range, rows: range, count: int) -> float:
        """Through some `layers` of so many."""
        far_s = self.position_s * (rows.start + rows.stop) / 2
        kinds = (self.delta_s,) * (_PERIOD - 1) + (self.attention_s + far_s,)
        return len(rows) * sum(self.last_s + far_s if n == count - 1 else kinds[n % _PERIOD] for n in layers)

    def returned_bytes(self, layers: range, rows: range, *, settles: bool) -> int:
        attentions = sum(layer % _PERIOD == _PERIOD - 1 for layer in layers)
        return attentions * len(rows) * self.kv_bytes + settles * (len(layers) - attentions) * self.state_bytes


def measure(eighth: Path, byte_s: float) -> Costs:
    sizes = {"slots": 1, "parking_places": 0, "ctx_size": _FAR + _ROWS, "checkpoints": 0}
    with closing(load(load_model(str(eighth)), threads=1, kv_type="q8", **sizes)) as loaded:
        engine = loaded.engine
        vectors = np.random.default_rng(0).standard_normal((_ROWS, engine.width), np.float32)
        engine.step_to_vectors([Span([0] * _ROWS, 0, [0], 0, 1, vectors=vectors)], engine.trunk)
        pages = list(range(loaded.plan.pages))
        for page in pages[1:]:
            engine.copy_page(page, 0)

        def row_s(layer: int, position: int) -> float:
            leaving = _ROWS * (layer != engine.trunk[-1])
            span, times_s = Span([0] * _ROWS, position, pages, 0, leaving, vectors=vectors), []
            for _ in range(3):
                engine.move_state(0, position)
                began = time.thread_time()
                engine.step_to_vectors([span], range(layer, layer + 1))
                times_s.append(time.thread_time() - began)
            return statistics.median(times_s) / _ROWS

        def ffn_s() -> float:
            began = time.thread_time()
            engine.run_ffn(1, vectors)
            return (time.thread_time() - began) / _ROWS

        attention = _PERIOD - 1
        near_s, far_s = row_s(attention, 0), row_s(attention, _FAR)
        return Costs(
            delta_s=row_s(1, 0),
            attention_s=near_s,
            last_s=row_s(engine.trunk[-1], 0),
            ffn_s=statistics.median(ffn_s() for _ in range(3)),
            position_s=(far_s - near_s) / _FAR,
            byte_s=byte_s,
            row_unit=engine.row_unit,
            row_bytes=4 * engine.width,
            kv_bytes=engine.part_sizes(range(attention, attention + 1)).page_bytes // PAGE_TOKENS,
            state_bytes=engine.part_sizes(range(1)).state_bytes,
        )


def speed_up(costs: Costs, layers: int, tokens: int, workers: int, bytes_per_s: float) -> tuple[float, Plan]:
    """Over one worker, for a prompt without messages and with a prompt store."""
    whole = costs.returned_bytes(range(layers), range(1), settles=False)
    state_bytes = costs.returned_bytes(range(layers), range(0), settles=True)
    shape = Shape(
        layers - 1, 1, costs.row_unit, 256, 1.0, costs.row_bytes, whole, state_bytes, costs.ffn_s / costs.delta_s
    )
    task = Task(shape, 0, tokens - 1, costs.delta_s, costs.last_s, bytes_per_s)
    found = best_plan(task, [costs.delta_s] * (workers - 1))
    assert found
    shared_s = _Line(costs, found[1], layers, tokens, bytes_per_s).run()
    return costs.seconds(range(layers), range(tokens), layers) / shared_s, found[1]


def _chunks(tokens: int, rows: int) -> Iterator[tuple[range, bool]]:
    stops = sorted({0, *checkpoint_positions(tokens, []), *range(0, tokens - 1, PROGRESS_TOKENS)})
    for start, stop in itertools.pairwise(stops):
        for first in range(start, stop, rows):
            yield range(first, min(first + rows, stop)), first + rows >= stop


class _Line:
    def __init__(self, costs: Costs, plan: Plan, layers: int, tokens: int, bytes_per_s: float) -> None:
        self._costs, self._plan, self._layers, self._bytes_per_s = costs, plan, layers, bytes_per_s
        self._chunks = list(_chunks(tokens, plan.chunk_rows))
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now = self._link_free_at = 0.0
        count = len(plan.layers)
        # For each worker: chunks that have come, chunks that it has begun, and whether it is computing.
        self._arrived, self._begun, self._busy = [0] * count, [0] * count, [False] * count
        # For each partner, the chunks whose pages and state have reached the owner.
        self._returned = [0] * count
        self._finished = 0
        self._streams: dict[tuple[int, int], deque[tuple[int, Callable[[], None] | None]]] = {}
        self._owed_s = [0.0] * count

    def run(self) -> float:
        self._work(0)
        while self._events:
            self._now, _, action = heapq.heappop(self._events)
            action()
            for worker in range(len(self._busy)):
                self._work(worker)
        assert self._finished == len(self._chunks)
        return self._now

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action))

    def _compute(self, worker: int, layers: range, rows: range, then: Callable[[], None]) -> None:
        def done() -> None:
            self._busy[worker] = False
            then()

        self._busy[worker], owed_s, self._owed_s[worker] = True, self._owed_s[worker], 0.0
        if self._plan.lends_ffn and layers == self._plan.layers[worker]:
            owed_s += len(rows) * self._costs.ffn_s * (1 if worker else -1)
        self._at(self._now + owed_s + self._costs.seconds(layers, rows, self._layers), done)

    def _work(self, worker: int) -> None:
        number, finished = self._begun[worker], self._finished
        if self._busy[worker] or finished == len(self._chunks):
            return
        rows, settles = self._chunks[finished]
        if not worker and finished < min(self._arrived[0], min(self._returned[1:]) if settles else number):
            self._compute(0, range(self._layers - 1, self._layers), rows, self._finish)
        elif self._may_begin(worker, number):
            self._begun[worker] += 1
            layers = self._plan.layers[worker]
            self._compute(worker, layers, self._chunks[number][0], lambda: self._pass_on(worker, number))

    def _may_begin(self, worker: int, number: int) -> bool:
        if worker:
            return number < self._arrived[worker]
        ahead = self._chunks[self._finished : number + 1]
        return (
            number < len(self._chunks)
            and sum(len(rows) for rows, _ in ahead) <= most_rows_ahead(self._plan)
            and sum(settles for _, settles in ahead) <= 2
        )

    def _finish(self) -> None:
        self._finished += 1

    def _pass_on(self, worker: int, number: int) -> None:
        (rows, settles), successor = self._chunks[number], (worker + 1) % len(self._busy)

        def count(counts: list[int], index: int) -> Callable[[], None]:
            return lambda: counts.__setitem__(index, number + 1)

        self._send(worker, successor, len(rows) * self._costs.row_bytes, count(self._arrived, successor))
        if worker:
            size = self._costs.returned_bytes(self._plan.layers[worker], rows, settles=settles)
            self._send(worker, 0, max(size, 1), count(self._returned, worker))

    def _send(self, sender: int, to: int, size: int, then: Callable[[], None]) -> None:
        for worker in (sender, to):
            self._owed_s[worker] += size * self._costs.byte_s
        stream = self._streams.setdefault((sender, to), deque())
        was_idle = not stream
        stream += (
            (min(PIECE_BYTES, size - at), then if at + PIECE_BYTES >= size else None)
            for at in range(0, size, PIECE_BYTES)
        )
        if was_idle:
            self._carry(stream)

    def _carry(self, stream: deque[tuple[int, Callable[[], None] | None]]) -> None:
        """Streams take turns on Redis's link, piece by piece. Redis sends each on as it has it whole."""
        size, then = stream[0]
        piece_s = size / self._bytes_per_s
        self._link_free_at = max(self._link_free_at, self._now) + piece_s
        if then:
            self._at(self._link_free_at + piece_s, then)

        def go_on() -> None:
            stream.popleft()
            if stream:
                self._carry(stream)

        self._at(self._link_free_at, go_on)
