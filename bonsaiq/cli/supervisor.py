"""Runs child processes, restarts those that die or freeze, and leaves none behind however it ends."""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Self

log = logging.getLogger(__name__)

# The children share a process group with this shell. Its input ends when the supervisor does, even by SIGKILL, and
# it then removes the private folder and kills the group. Being a group apart also keeps the terminal's Ctrl-C from
# the children, so that they can be stopped in order.
_WATCHDOG = 'trap "" HUP INT TERM; read -r line; command -p rm -rf -- "$1"; kill -s KILL 0'
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A child that dies younger than this is restarted after a pause, which doubles each time.
_STEADY_S = 10.0
_LONGEST_PAUSE_S = 30.0
# Checks in a row, a second apart, that a child must fail. A count and no clock, so that a machine may sleep.
_CHECKS_UNTIL_KILL = 5


@dataclass(eq=False)
class Child:
    name: str
    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    popen_options: Mapping[str, Any] = field(default_factory=dict)
    on_death: Callable[["Child"], None] = lambda child: None
    # These two get a pid. The second is called from a thread of its own.
    has_started: Callable[[int], bool] = lambda pid: False
    is_frozen: Callable[[int], bool] = lambda pid: False
    # Once this is off, its death is its end.
    restarts: bool = True
    checks_until_kill: int = _CHECKS_UNTIL_KILL
    failed_checks: int = field(init=False, default=0)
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
        if status >= 0:
            return f"exited with status {status}"
        return f"died of signal {-status} ({signal.strsignal(-status)})"

    def kill_if_frozen(self) -> None:
        process = self.process
        self.failed_checks = self.failed_checks + 1 if self.alive and self.is_frozen(process.pid) else 0
        if self.failed_checks >= self.checks_until_kill:
            log.error("The %s (process %d) is frozen; killing it", self.name, process.pid)
            self.failed_checks = 0
            process.kill()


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
        # Called from the main loop. It returns the most seconds until the next call.
        self.tend: Callable[[], float] = lambda: 5
        self._children: list[Child] = []
        self._watches = False
        self._stopping = threading.Event()
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "bonsaiq-watchdog", str(self.folder)], stdin=subprocess.PIPE, process_group=0
        )
        for signum in (*_STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(signum, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
            child.process.wait()
        self._watchdog.communicate()

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self._signals.put(signum)

    def _pause(self, timeout_s: float) -> None:
        """Returns early when a child dies. Raises Stopped."""
        with contextlib.suppress(queue.Empty):
            signum = self._signals.get(timeout=timeout_s)
            if signum in _STOP_SIGNALS:
                self._stopping.set()
                raise Stopped(signum)
            if signum == signal.SIGHUP:
                self.on_hangup()

    def start(self, child: Child) -> None:
        self._spawn(child)
        self._children.append(child)
        if self._watches:
            self._watch(child)

    def _spawn(self, child: Child) -> None:
        child.process = subprocess.Popen(
            child.command,
            env={**os.environ, **child.environment},
            stdin=subprocess.DEVNULL,
            process_group=self._watchdog.pid,
            **child.popen_options,
        )
        child.started_at, child.restart_at = time.monotonic(), None

    def wait_until(self, ready: Callable[[], object]) -> None:
        """For the start. A child that exits before it has started has a fault that a restart would not cure."""
        while not ready():
            for child in self._dead_children():
                if child.restarts and not child.has_started(child.process.pid):
                    raise StartFailed(child)
                self._after_death(child)
            self._restart_and_pause(0.05)

    def repeat(self, every_s: float, task: Callable[[], None], lasts: Callable[[], bool] = lambda: True) -> None:
        """From now until a signal to stop, on a thread of its own, so that a task that waits delays no other."""

        def run() -> None:
            task()
            while not self._stopping.wait(every_s) and lasts():
                task()

        threading.Thread(target=run, daemon=True).start()

    def keep_running(self) -> None:
        """Ends only by raising Stopped."""
        self._watches = True
        for child in self._children:
            self._watch(child)
        while True:
            for child in self._dead_children():
                self._after_death(child)
            self._restart_and_pause(0.25 if any(child.restart_at for child in self._children) else 5)

    def _watch(self, child: Child) -> None:
        self.repeat(1, child.kill_if_frozen, lambda: child in self._children)

    def _dead_children(self) -> list[Child]:
        return [child for child in self._children if child.restart_at is None and not child.alive]

    def _after_death(self, child: Child) -> None:
        child.on_death(child)
        if not child.restarts:
            self._children.remove(child)
            return
        steady = time.monotonic() - child.started_at > _STEADY_S
        child.pause_s = 0.0 if steady else min(max(2 * child.pause_s, 0.25), _LONGEST_PAUSE_S)
        child.restart_at = time.monotonic() + child.pause_s
        log.warning("The %s %s; restarting it in %g s", child.name, child.ending, child.pause_s)

    def _restart_and_pause(self, timeout_s: float) -> None:
        for child in [child for child in self._children if child.restart_at is not None]:
            if not child.restarts:
                self._children.remove(child)
            elif child.restart_at and child.restart_at <= time.monotonic():
                self._spawn(child)
        self._pause(min(timeout_s, self.tend()))

    def stop(self, children: Sequence[Child], signum: int, timeout_s: float) -> None:
        for child in children:
            child.process.send_signal(signum)
        self.wait_for_exit(children, timeout_s)

    def wait_for_exit(self, children: Sequence[Child], timeout_s: float) -> None:
        """Not past the timeout: whatever is left is killed in the end. A further signal raises Stopped."""
        give_up_at = time.monotonic() + timeout_s
        while any(child.alive for child in children) and time.monotonic() < give_up_at:
            self._pause(0.1)
