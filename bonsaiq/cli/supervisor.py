"""Runs child processes, restarts those that die, and leaves none behind however it ends."""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Self

log = logging.getLogger(__name__)

# The children share a process group with this shell. Its input ends when the supervisor does, even by SIGKILL, and
# it then removes the private folder and kills the group. Being a group apart also keeps the terminal's Ctrl-C from
# the children, so that they can be stopped in order.
_WARDEN = 'trap "" HUP INT TERM; read -r line; command -p rm -rf -- "$1"; kill -s KILL 0'
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A child that dies younger than this is restarted after a pause, which doubles each time.
_STEADY_S = 10.0
_LONGEST_PAUSE_S = 30.0


@dataclass
class Child:
    name: str
    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    # Gets the pid of a process that died.
    on_death: Callable[[int], None] = lambda pid: None
    process: subprocess.Popen[bytes] = field(init=False)
    started_at: float = field(init=False)
    pause_s: float = field(init=False, default=0.0)
    restart_at: float | None = field(init=False, default=None)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    @property
    def ending(self) -> str:
        status = self.process.returncode
        return f"exited with status {status}" if status >= 0 else f"died of signal {-status}"


class Stopped(Exception):
    """SIGINT or SIGTERM arrived."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


class StartFailed(Exception):
    def __init__(self, child: Child) -> None:
        self.child = child


class Supervisor:
    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="bonsaiq-"))
        self.on_hangup: Callable[[], None] = lambda: None
        self._children: list[Child] = []
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN, "bonsaiq-warden", str(self.folder)], stdin=subprocess.PIPE, process_group=0
        )
        for signum in (*_STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(signum, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
            child.process.wait()
        self._warden.communicate()

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self._signals.put(signum)

    def _pause(self, timeout_s: float) -> None:
        """Returns early when a child dies. Raises Stopped."""
        with contextlib.suppress(queue.Empty):
            signum = self._signals.get(timeout=timeout_s)
            if signum in _STOP_SIGNALS:
                raise Stopped(signum)
            if signum == signal.SIGHUP:
                self.on_hangup()

    def start(self, child: Child) -> None:
        self._spawn(child)
        self._children.append(child)

    def _spawn(self, child: Child) -> None:
        child.process = subprocess.Popen(
            child.command,
            env={**os.environ, **child.environment},
            stdin=subprocess.DEVNULL,
            process_group=self._warden.pid,
        )
        child.started_at, child.restart_at = time.monotonic(), None

    def wait_until(self, ready: Callable[[], object]) -> None:
        """For the start, when a child that exits has a fault that a restart would not cure."""
        while not ready():
            for child in self._children:
                if not child.alive:
                    raise StartFailed(child)
            self._pause(0.05)

    def keep_running(self) -> None:
        """Ends only by raising Stopped."""
        while True:
            for child in self._children:
                if child.restart_at is None and not child.alive:
                    steady = time.monotonic() - child.started_at > _STEADY_S
                    child.pause_s = 0.0 if steady else min(max(2 * child.pause_s, 0.25), _LONGEST_PAUSE_S)
                    child.restart_at = time.monotonic() + child.pause_s
                    log.warning("The %s %s; restarting it in %g s", child.name, child.ending, child.pause_s)
                    child.on_death(child.process.pid)
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    self._spawn(child)
            self._pause(0.25 if any(child.restart_at for child in self._children) else 5)

    def stop(self, children: Sequence[Child], signum: int, timeout_s: float) -> None:
        for child in children:
            child.process.send_signal(signum)
        self.wait_for_exit(children, timeout_s)

    def wait_for_exit(self, children: Sequence[Child], timeout_s: float) -> None:
        """Not past the timeout: whatever is left is killed in the end. A further signal raises Stopped."""
        give_up_at = time.monotonic() + timeout_s
        while any(child.alive for child in children) and time.monotonic() < give_up_at:
            self._pause(0.1)
