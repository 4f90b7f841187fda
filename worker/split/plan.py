"""Who takes how many layers, in chunks of how many rows, and how long that will take. It knows counts and seconds.

No choice made here can change a reply, only when it arrives.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_WORKERS = 16
# The owner's first layers run at most this far ahead of its last. That is less than the distance between the store's
# entries, so that the place of the next one is known before the line passes it.
MOST_ROWS_AHEAD = 704
# A recurrent state comes back to the owner at least this often.
SETTLE_EVERY = 1024
# What a change of plan must save, since every estimate is rough.
_LEAST_GAIN, LEAST_GAIN_S = 0.05, 0.2
_HOP_S = 0.003


class Shape(NamedTuple):
    """What planning needs to know of a model."""

    # The layers below this are shared out. The owner has the first `own_layers` of them, and all that follow.
    last_cut: int
    own_layers: int
    row_unit: int
    max_rows: int
    # A pass over the weights costs as much as this many rows more.
    overhead_rows: float
    # In bytes: a row of the residual stream, one token's KV, and a recurrent state.
    row_bytes: int
    kv_bytes: int
    state_bytes: int
    # An FFN's part of a layer's time, if it can run apart from its mixer.
    ffn_share: float = 0.0


class Task(NamedTuple):
    shape: Shape
    position: int
    rows: int
    # What a row takes the owner: through one layer, and through all from the last cut on.
    layer_s: float
    tail_s: float
    bytes_per_s: float

    @property
    def alone_s(self) -> float:
        shape = self.shape
        return self.rows * (1 + shape.overhead_rows / shape.max_rows) * (shape.last_cut * self.layer_s + self.tail_s)


class Plan(NamedTuple):
    # The owner's, then each partner's.
    layers: tuple[range, ...]
    chunk_rows: int
    # Whether a sole partner runs the FFN of the owner's layer before its own. The state stays with the owner.
    lends_ffn: bool = False


def most_rows_ahead(plan: Plan) -> int:
    """Twice what fills the line, so that it rides out a slow step."""
    return min(MOST_ROWS_AHEAD, 2 * (len(plan.layers) + 1) * plan.chunk_rows)


def pays(seconds: float, instead_of_s: float) -> bool:
    return instead_of_s - seconds > max(LEAST_GAIN_S, _LEAST_GAIN * instead_of_s)


def best_plan(task: Task, layer_s: Sequence[float]) -> tuple[float, Plan] | None:
    """The quickest, with its seconds. `layer_s` is each helper's, fastest first; a plan uses the first few."""
    shape, best = task.shape, None
    for count in range(1, min(len(layer_s), MOST_WORKERS - 1, shape.last_cut - shape.own_layers) + 1):
        cuts = _finer_cuts(task, _share_out(task, layer_s[:count]))
        largest = max(shape.row_unit, min(shape.max_rows, MOST_ROWS_AHEAD // (count + 3)))
        sizes = range(shape.row_unit, largest + 1, shape.row_unit)
        plans = [Plan(layers, rows, lends_ffn) for layers, lends_ffn in cuts for rows in sizes]
        found = min(((whole_s(task, plan, layer_s), plan) for plan in plans), key=lambda timed: timed[0])
        if best is None or found[0] < 0.99 * best[0]:  # one more worker is one more that may leave
            best = found
    return best


def _share_out(task: Task, layer_s: Sequence[float]) -> tuple[range, ...]:
    """Each further layer goes to the worker that would still be done first."""
    speeds, counts = [task.layer_s, *layer_s], [task.shape.own_layers, *(1 for _ in layer_s)]
    with_one_more = [
        ((counts[index] + 1) * speed + task.tail_s * (not index), index) for index, speed in enumerate(speeds)
    ]
    heapq.heapify(with_one_more)
    for _ in range(task.shape.last_cut - sum(counts)):
        seconds, index = with_one_more[0]
        counts[index] += 1
        heapq.heapreplace(with_one_more, (seconds + speeds[index], index))
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _finer_cuts(task: Task, layers: tuple[range, ...]) -> list[tuple[tuple[range, ...], bool]]:
    """Two workers of a shallow model may be a whole layer apart, so their cut can also move half a layer each way."""
    cuts = [(layers, False)]
    if task.shape.ffn_share and len(layers) == 2:
        own, others = layers
        cuts.append((layers, True))
        if len(others) > 1:
            cuts.append(((range(own.stop + 1), others[1:]), True))
    return cuts


def stage_s(task: Task, plan: Plan, layer_s: Sequence[float]) -> list[float]:
    """What a chunk takes each worker."""
    per_row = [len(layers) * speed for layers, speed in zip(plan.layers, [task.layer_s, *layer_s], strict=False)]
    lent = plan.lends_ffn * task.shape.ffn_share
    per_row[0] += task.tail_s - lent * task.layer_s
    per_row[1] += lent * layer_s[0]
    return [(plan.chunk_rows + task.shape.overhead_rows) * seconds for seconds in per_row]


def flowing_s(task: Task, plan: Plan, layer_s: Sequence[float]) -> float:
    """For a line that is already full. Its slowest worker sets the pace, or else Redis's link, which carries all."""
    shape, chunks = task.shape, math.ceil(task.rows / plan.chunk_rows)
    returned = _partners_share(shape, plan) * (shape.kv_bytes + shape.state_bytes / SETTLE_EVERY)
    carrying_s = task.rows * (len(plan.layers) * shape.row_bytes + returned) / task.bytes_per_s
    return max(chunks * max(stage_s(task, plan, layer_s)), carrying_s)


def whole_s(task: Task, plan: Plan, layer_s: Sequence[float]) -> float:
    """With the sending of what has been read so far, the filling of the line, and the last state's return."""
    shape, stages = task.shape, stage_s(task, plan, layer_s)
    hops_s = len(stages) * (_HOP_S + plan.chunk_rows * shape.row_bytes / task.bytes_per_s)
    sent = _partners_share(shape, plan) * (task.position * shape.kv_bytes + shape.state_bytes * (task.position > 0))
    returned = shape.state_bytes * len(plan.layers[-1]) / shape.last_cut
    return flowing_s(task, plan, layer_s) + sum(stages) - max(stages) + hops_s + (sent + returned) / task.bytes_per_s


def _partners_share(shape: Shape, plan: Plan) -> float:
    return 1 - len(plan.layers[0]) / shape.last_cut
