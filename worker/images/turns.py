"""Shares the tower between jobs, and the worker's time between the tower and the model."""

import time
from collections.abc import Mapping

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.images.prompt import PromptImages


class TowerTurns:
    """Jobs take turns by the layer. While other jobs use the model, the tower gets as much time as they do."""

    def __init__(self) -> None:
        # The job in the middle of a layer, whose keys and values the tower holds.
        self._holder: tuple[str, PromptImages] | None = None
        self._turn = 0
        self._credit_s = 0.0
        self.busy_s = 0.0

    def work(self, waiting: Mapping[str, PromptImages], engine_s: float | None) -> dict[str, InvalidRequest]:
        """After a step that took the model `engine_s`, or did not need it. Returns the jobs that failed."""
        waiting, failed = dict(waiting), {}
        self._credit_s = 0.0 if engine_s is None else self._credit_s + engine_s
        while waiting and self._credit_s >= 0:
            if self._holder is None:
                self._turn += 1
                self._holder = list(waiting.items())[self._turn % len(waiting)]
            (job_id, images), began = self._holder, time.perf_counter()
            try:
                if images.advance():
                    self._holder = None
            except InvalidRequest as error:
                failed[job_id], self._holder = error, None
            if job_id in failed or not images.is_waiting:
                waiting.pop(job_id, None)
            spent_s = time.perf_counter() - began
            self._credit_s -= spent_s
            self.busy_s += spent_s
        self._credit_s = min(self._credit_s, 0)
        return failed

    def release(self, job_id: str) -> None:
        if self._holder and self._holder[0] == job_id:
            self._holder = None
