"""Decides how many tokens of each sequence go into a step. It knows counts and seconds, and no model.

No choice made here can change a reply, only when it arrives.
"""

import statistics
from collections import deque
from collections.abc import Sequence

# While anyone decodes, a step that also reads prompts may take this many times as long as one that does not.
SHARED_STEP_RATIO = 2
# After this many shared steps in a row, one step only decodes, to measure again what that takes.
REMEASURE_EVERY = 16
# With nobody decoding, a step ends in about this time, so that a cancel or a newcomer is noticed.
# Less would slow the 27B, which reads 12 to 15 tokens a second on two cores and needs 32 rows to do so.
PREFILL_STEP_S = 4.0


class Scheduler:
    def __init__(self, max_rows: int, row_unit: int = 12) -> None:
        """A step that only reads prompts takes a multiple of `row_unit` rows."""
        self._max_rows = max_rows
        self._row_unit = row_unit
        self._decode_times_s: deque[float] = deque(maxlen=3)
        self._shared_streak = REMEASURE_EVERY
        # Prompt rows that fit a step, with and without decode rows. Each follows the times that `record` is given.
        self._shared_rows = 4.0
        self._prefill_rows = 36.0
        self._turn = 0
        self._planned = (0, 0)

    def plan(self, pending: Sequence[int], draft_rows: int = 0) -> list[int]:
        """The rows for each sequence, given how many tokens it has yet to feed. With just one, it is decoding.

        The step also holds `draft_rows`, whose time counts as part of decoding.
        """
        rows = [int(count == 1) for count in pending]
        decode_rows = sum(rows)
        if decode_rows < len(pending):
            self._share(rows, pending, min(self._allowance(decode_rows), self._max_rows - decode_rows - draft_rows))
        self._planned = (decode_rows, sum(rows) - decode_rows)
        return rows

    def record(self, seconds: float) -> None:
        """Learn from how long the step that was planned last took."""
        decode_rows, prompt_rows = self._planned
        if not prompt_rows:
            self._decode_times_s.append(seconds)
            self._shared_streak = 0
        elif decode_rows:
            target_s = SHARED_STEP_RATIO * statistics.median(self._decode_times_s)
            # More headroom than this only means that the decode steps were measured at a busy moment.
            headroom = min(target_s / seconds, SHARED_STEP_RATIO)
            self._shared_rows = self._adjust(self._shared_rows, prompt_rows, headroom)
            self._shared_streak += 1
        else:
            self._prefill_rows = self._adjust(self._prefill_rows, prompt_rows, PREFILL_STEP_S / seconds)

    def _allowance(self, decode_rows: int) -> int:
        if not decode_rows:
            return max(int(self._prefill_rows) // self._row_unit, 1) * self._row_unit
        return 0 if self._shared_streak >= REMEASURE_EVERY else round(self._shared_rows)

    def _adjust(self, allowance: float, used: int, headroom: float) -> float:
        # A step that used less than its allowance and ended in time is no reason to lower it.
        fitting = used * headroom if headroom < 1 else max(allowance, min(used + 0.5, allowance) * headroom)
        return min(max(fitting, 1), self._max_rows)

    def _share(self, rows: list[int], pending: Sequence[int], allowance: int) -> None:
        """Equal parts for all prompts. What a short one leaves goes to the others, and odd rows go round in turn."""
        readers = [index for index, count in enumerate(pending) if count > 1]
        while readers and allowance >= len(readers):
            part = allowance // len(readers)
            for index in readers:
                granted = min(part, pending[index] - rows[index])
                rows[index] += granted
                allowance -= granted
            readers = [index for index in readers if rows[index] < pending[index]]
        for _ in range(allowance if readers else 0):
            self._turn += 1
            rows[readers[self._turn % len(readers)]] += 1
