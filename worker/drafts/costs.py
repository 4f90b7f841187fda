"""What draft rows cost on this machine just now, and how many of them pay. It knows numbers, and no model.

Costs are in units of a step without drafts. A step's time is `unit_s * cost`: the unit follows quickly, as contexts
grow and the machine's load changes, and the cost of each number of rows slowly.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Callable, Sequence

# What a row that was never timed is thought to add at least. It is low, so that such rows get tried.
UNTRIED_ROW_COST = 0.03
# What every row is charged beyond its measured cost, for the work outside the engine.
ROW_OVERHEAD = 0.005
# One step in this many tries a row more or fewer than seems best, so that no cost stays wrong for good.
EXPLORE_EVERY = 16
# A time counts as at most this far from what was expected: a stall says nothing about rows.
LARGEST_SURPRISE = 1.3
MEMORY = 16


class RowCosts:
    """For steps with one number of decoding slots."""

    def __init__(self, slots: int, bytes_read: Callable[[int], float] = lambda _: 1.0) -> None:
        """`bytes_read` are those of a step with so many rows in all. With experts, more rows read more."""
        self._slots, self._bytes_read = slots, bytes_read
        # By the number of draft rows.
        self._costs = [1.0]
        self._timings = [0]
        self._units_s: deque[float] = deque(maxlen=3)
        self._steps = 0
        self._mean_tokens = float(slots)
        self._mean_cost = 1.0
        self._head_cost = 0.0

    @property
    def exploring(self) -> bool:
        return self._steps % EXPLORE_EVERY == EXPLORE_EVERY - 1

    def rows_to_verify(self, chances: Sequence[float]) -> int:
        """`chances` are each draft row's of giving a token, in descending order. Call it once a step."""
        if not self._units_s:
            return 0
        rate = self._mean_tokens / self._mean_cost
        gains = itertools.accumulate(chances, initial=0.0)
        profits = [gain - rate * cost for gain, cost in zip(gains, self._smooth_costs(len(chances)), strict=True)]
        best = profits.index(max(profits))
        if self.exploring:
            best += 1 if self._steps // EXPLORE_EVERY % 2 or not best else -1
        self._steps += 1
        return min(best, len(chances))

    def head_pays(self, chances: Sequence[float], rows_so_far: int) -> bool:
        """Whether one call of the MTP head is worth it, for rows with these chances."""
        costs = self._smooth_costs(rows_so_far + len(chances))
        return sum(chances) > (self._head_cost + costs[-1] - costs[rows_so_far]) * self._mean_tokens / self._mean_cost

    def record(self, rows: int, tokens: int, engine_s: float, head_calls_s: Sequence[float]) -> None:
        """A step without prompt rows verified `rows` drafts and gave `tokens` tokens in all."""
        self._extend(rows)
        if self._units_s:
            unit_s = statistics.median(self._units_s)
            if rows:
                self._learn(rows, engine_s / unit_s)
            for seconds in head_calls_s:
                cost = seconds / unit_s
                known = self._head_cost or cost
                self._head_cost = known + (min(cost, LARGEST_SURPRISE * known) - known) / 4
        # Until a cost has settled, a slow step is more likely its doing than the machine's.
        if not rows or self._timings[rows] > 3:
            self._units_s.append(engine_s / self._costs[rows])
        self._mean_tokens += (tokens - self._mean_tokens) / MEMORY
        self._mean_cost += (self._costs[rows] + len(head_calls_s) * self._head_cost - self._mean_cost) / MEMORY

    def _learn(self, rows: int, cost: float) -> None:
        known = self._costs[rows]
        self._timings[rows] += 1
        if self._timings[rows] > 1:
            cost = min(max(cost, known / LARGEST_SURPRISE), known * LARGEST_SURPRISE)
        self._costs[rows] = max(known + (cost - known) / min(self._timings[rows], MEMORY), 1)
        for more in range(rows + 1, len(self._costs)):
            if not self._timings[more]:
                self._costs[more] = self._costs[more - 1] + self._untried_cost(more)

    def _extend(self, rows: int) -> None:
        while len(self._costs) <= rows:
            self._costs.append(self._costs[-1] + self._untried_cost(len(self._costs)))
            self._timings.append(0)

    def _untried_cost(self, row: int) -> float:
        more_bytes = self._bytes_read(self._slots + row) - self._bytes_read(self._slots + row - 1)
        return max(UNTRIED_ROW_COST, more_bytes / self._bytes_read(self._slots))

    def _smooth_costs(self, rows: int) -> list[float]:
        """From 0 to `rows` drafts. Fewer rows cannot cost more, whatever noise says."""
        self._extend(rows)
        descending = list(itertools.accumulate(reversed(self._costs), min))
        return [descending[-1 - count] + count * ROW_OVERHEAD for count in range(rows + 1)]
