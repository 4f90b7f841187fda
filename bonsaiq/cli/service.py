"""The processes of `bonsaiq serve`: the order in which they start and stop, and how each is seen to be frozen."""

import contextlib
import http.client
import logging
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import redis
import typer

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.hosting.entries import Entry
from bonsaiq.cli.hosting.host import Host, HostLimits
from bonsaiq.cli.settings import command_line
from bonsaiq.cli.supervisor import Child, Stopped, Supervisor
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue import embedded
from bonsaiq.queue.connection import connect, probe_redis
from bonsaiq.queue.data_folder import DataFolder
from bonsaiq.queue.member import reset_fleet

log = logging.getLogger(__name__)

# What a child gets to exit by itself before it is killed.
_EXIT_S = 3.0
# What the API gets to pass on the last tokens of workers that have left.
_DELIVERY_S = 1.0
_LAST_REWRITE_S = 10.0
_ANSWER_S = 5.0


def reachable(host: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


class Service:
    def __init__(self, supervisor: Supervisor, api: ApiConfig, data: DataFolder | None, limits: HostLimits) -> None:
        self._supervisor = supervisor
        self._address = reachable(api.host), api.port
        self._data = data
        self.redis_url = api.redis_url or embedded.socket_url(supervisor.folder)
        self._client = connect(self.redis_url)
        self._redis = None if api.redis_url else self._redis_child()
        api = replace(api, redis_url=self.redis_url, unannounced=True)
        self._api = Child("API", *command_line("api", api), is_frozen=self._api_is_frozen)
        self.host = Host(supervisor, self.redis_url, self._client, limits)
        self._serving = False

    def _redis_child(self) -> Child:
        command = embedded.server_command(self._supervisor.folder, self._data.path if self._data else None)
        # The server holds the folder's lock too, since it outlives a killed supervisor by a moment.
        options = {"umask": 0o077, "stdout": subprocess.DEVNULL, "pass_fds": [self._data.lock] if self._data else []}
        return Child("Redis server", command, {}, options, self._after_redis_died, is_frozen=self._redis_is_frozen)

    def start(self, entries: Sequence[Entry], reread: Callable[[], Sequence[Entry]]) -> None:
        """`reread` gives the entries after a SIGHUP."""
        supervisor, hung_up = self._supervisor, threading.Event()
        supervisor.on_hangup = hung_up.set  # a start can take as long as a download, and the signal must not be lost
        if self._data:
            embedded.remove_unfinished_rewrites(self._data.path)
        if self._redis:
            supervisor.start(self._redis)
            supervisor.wait_until(self._take_over_redis)
        supervisor.start(self._api)
        self.host.change(entries)
        supervisor.tend = self.host.tend
        supervisor.wait_until(self._is_ready)
        supervisor.on_hangup = lambda: self._reload(reread)
        if hung_up.is_set():
            self._reload(reread)
        if self._data:
            every_s = embedded.REWRITE_EVERY_S
            supervisor.repeat(every_s, lambda: embedded.rewrite_files(self._client, every_s))
        self._serving = True

    def _reload(self, reread: Callable[[], Sequence[Entry]]) -> None:
        self._api.process.send_signal(signal.SIGHUP)
        try:
            self.host.change(reread())
        except BonsaiqError as error:
            log.error("The models stay as they are. %s", error)

    def stop(self, drain_s: float) -> None:
        if not self._serving:
            return
        self._supervisor.on_hangup = lambda: None
        with contextlib.suppress(Stopped):  # a second signal cuts the wait short
            self._api.process.send_signal(signal.SIGTERM if drain_s else signal.SIGINT)
            self.host.stop(drains=drain_s > 0)
            self._supervisor.wait_for_exit(self.host.workers, drain_s)
            self._supervisor.stop(self.host.workers, signal.SIGINT, _EXIT_S)
            # Only on a shared Redis can other workers take what is still queued. A second signal has the API refuse it.
            self._supervisor.wait_for_exit([self._api], _DELIVERY_S if self._redis else max(drain_s, _DELIVERY_S))
            self._supervisor.stop([self._api], signal.SIGTERM, _EXIT_S)
        if self._data:
            embedded.rewrite_files(self._client, _LAST_REWRITE_S)

    def explain(self, child: Child) -> Exception:
        """Why the start failed."""
        if child is self._redis:
            cause = embedded.last_log_lines(self._supervisor.folder) or "it gave no reason"
            advice = f"Its data is in {self._data.path}; with that moved away it starts empty" if self._data else None
            return BonsaiqError(". ".join(filter(None, [f"the Redis server {child.ending}: {cause}", advice])))
        if child.process.returncode > 0:
            return typer.Exit(child.process.returncode)  # it has said why
        return BonsaiqError(f"the {child.name} {child.ending} while starting")

    def _take_over_redis(self) -> bool:
        """False until it has loaded its data. Whatever workers and APIs that data names are dead."""
        with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
            if probe_redis(self.redis_url) is None:
                reset_fleet(self._client)
                return True
        return False

    def _is_ready(self) -> bool:
        with contextlib.suppress(redis.RedisError, OSError, http.client.HTTPException):
            return self.host.has_started and self._status_of("/health") == http.client.OK
        return False

    def _status_of(self, path: str) -> int:
        with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=_ANSWER_S)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    def _api_is_frozen(self, pid: int) -> bool:
        try:
            self._status_of("/livez")
        except (OSError, http.client.HTTPException) as error:
            return isinstance(error, TimeoutError)  # one that is starting refuses the connection instead
        return False

    def _redis_is_frozen(self, pid: int) -> bool:
        try:
            self._client.ping()
        except redis.RedisError as error:
            return isinstance(error, redis.TimeoutError)
        return False

    def _after_redis_died(self, child: Child) -> None:
        if child.process.returncode > 0:
            log.error("The Redis server said: %s", embedded.last_log_lines(self._supervisor.folder))
        if self._data:
            embedded.remove_unfinished_rewrites(self._data.path)
