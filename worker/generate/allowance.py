"""How much processor time a job may spend on masks, draws and drafts while others share its worker."""

# Each step allows every job this share of the engine's time, and a little more, which covers any ordinary draw.
SHARE_OF_A_STEP = 0.1
FREE_S = 0.001
# What a job begins with and can save up, for the first masks of a new grammar.
RESERVE_S = 0.05
# A step waits for a job's work for the same share of the engine's time, and at least this long.
LEAST_PATIENCE_S = 0.005


class Allowance:
    """Spending and earning have a total each, since they may happen on two threads."""

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._earned_s = RESERVE_S
        self._patience_s = LEAST_PATIENCE_S

    @property
    def overdrawn(self) -> bool:
        return self._spent_s > self._earned_s

    @property
    def is_low(self) -> bool:
        """Such a job makes no drafts, each of which takes a mask of its own, and no step waits for it."""
        return self._earned_s - self._spent_s < RESERVE_S / 2

    @property
    def patience_s(self) -> float:
        return 0 if self.is_low else self._patience_s

    def spend(self, seconds: float) -> None:
        self._spent_s += seconds

    def earn(self, engine_s: float, *, took_part: bool) -> None:
        income_s = SHARE_OF_A_STEP * engine_s + took_part * FREE_S
        self._earned_s = min(self._earned_s + income_s, self._spent_s + RESERVE_S)
        self._patience_s = max(SHARE_OF_A_STEP * engine_s, LEAST_PATIENCE_S)

    def forgive(self) -> None:
        self._earned_s = max(self._earned_s, self._spent_s)
