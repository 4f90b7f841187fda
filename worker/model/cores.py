"""Divides the cores among the busy workers of one `serve`, so that together they run no more threads than there are.

Each worker has a file in one folder, and locks it while it has work. The kernel unlocks that of a worker that dies.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

# A step can take seconds, so a thread looks for neighbours while it runs.
_LOOK_EVERY_S = 0.05


def divide(cores: int, wanted: Mapping[str, int]) -> dict[str, int]:
    """Threads for each worker: equal parts, with what one cannot use left to the others. One alone has all its own."""
    if len(wanted) == 1:
        return dict(wanted)
    shares: dict[str, int] = {}
    for name in sorted(wanted, key=lambda name: (wanted[name], name)):
        shares[name] = min(wanted[name], max(1, cores // (len(wanted) - len(shares))))
        cores -= shares[name]
    return shares


class CoreShare:
    """It changes speed alone, so without a usable folder a worker keeps all its threads."""

    def __init__(self, path: Path, cores: int, threads: int, use_threads: Callable[[int], None]) -> None:
        """`path` is this worker's alone. `use_threads` is called from any thread, until `close` returns."""
        self._cores, self._threads, self._use_threads = cores, threads, use_threads
        self._path = path.with_suffix(f".{threads}")
        self._file: int | None = None
        self._is_busy = self._is_closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._watch, name="cores", daemon=True).start()

    def set_busy(self, is_busy: bool) -> None:
        if is_busy == self._is_busy:
            return
        with self._changed:
            self._is_busy = is_busy
            if is_busy:
                self._take_share()
                self._changed.notify()
            elif self._file is not None:
                os.close(self._file)
                self._file = None

    def close(self) -> None:
        self.set_busy(False)
        with self._changed, contextlib.suppress(OSError):
            self._is_closed = True
            self._changed.notify()
            self._path.unlink()

    def _watch(self) -> None:
        with self._changed:
            while not self._is_closed:
                if not self._changed.wait(_LOOK_EVERY_S if self._is_busy else None) and self._is_busy:
                    self._take_share()

    def _take_share(self) -> None:
        wanted = {self._path.name: self._threads}
        with contextlib.suppress(OSError):
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT)
            with contextlib.suppress(BlockingIOError):  # a neighbour is looking at it, and the next look tries again
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            wanted |= {path.name: int(path.suffix[1:]) for path in self._path.parent.iterdir() if _is_locked(path)}
        self._use_threads(divide(self._cores, wanted)[self._path.name])


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
