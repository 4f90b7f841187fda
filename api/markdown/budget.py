"""A limit on CPU time, which also breaks into a regex that backtracks. It needs the process's main thread."""

import signal
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class _Spent(BaseException):
    """Not an Exception, which a library might swallow."""


def _interrupt(*_: object) -> None:
    raise _Spent


class Budget:
    def __init__(self, seconds: float) -> None:
        self._left = seconds

    def run(self, work: Callable[[], T]) -> T | None:
        """None if the time ran out."""
        seconds, self._left = self._left, 0.0
        if not seconds:
            return None
        signal.signal(signal.SIGVTALRM, _interrupt)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            try:
                return work()
            finally:
                self._left, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _Spent:
            return None
