"""A thread for one job's work outside the engine, so that a step can go on without a job whose work runs long."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait


class Lane:
    """Runs what it is given in order. All its methods are called from the step's thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "lane")
        self.last: Future[object] = Future()
        self.last.set_result(None)
        self._deadline = 0.0

    @property
    def idle(self) -> bool:
        return self.last.done()

    def run(self, work: Callable[[], None]) -> None:
        """On the caller's thread, unless earlier work is still under way."""
        if self.idle:
            work()
        else:
            self.last = self._thread.submit(work)

    def start(self, work: Callable[[], object], patience_s: float) -> None:
        """On its own thread. Work that has to queue gets no patience."""
        if self.idle:
            self._deadline = time.perf_counter() + patience_s
        self.last = self._thread.submit(work)

    def wait(self) -> bool:
        """Whether all is done. It waits only while the patience that came with the work lasts."""
        if not self.idle and (left_s := self._deadline - time.perf_counter()) > 0:
            wait([self.last], left_s)
        return self.idle

    def close(self) -> None:
        self._thread.shutdown()
