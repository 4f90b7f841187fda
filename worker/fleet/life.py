"""The stages of a worker's life, once its model has loaded."""

from enum import IntEnum, auto


class Life(IntEnum):
    """A worker only moves down this list, and may skip stages."""

    CONNECTING = auto()
    SERVING = auto()
    DRAINING = auto()  # it takes no new job
    HANDING_OVER = auto()  # the drain's time is up: it gives back the jobs that another worker can go on with
    LEAVING = auto()  # it gives back all
    GONE = auto()


class Lifecycle:
    """Signal handlers and threads advance it without a lock: adding to a set cannot undo what another just did."""

    def __init__(self) -> None:
        self._reached = {Life.CONNECTING}

    @property
    def stage(self) -> Life:
        return max(self._reached.copy())

    def advance(self, stage: Life) -> None:
        self._reached.add(stage)
