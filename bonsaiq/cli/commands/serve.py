"""`bonsaiq serve`: Redis, workers and the API on one machine, each in a process of its own."""

import contextlib
import http.client
import json
import shlex
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import redis
import typer

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.commands.worker import describe
from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.settings import command_line, with_flags
from bonsaiq.cli.supervisor import Child, StartFailed, Stopped, Supervisor
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue import embedded
from bonsaiq.queue.connection import connect, probe_redis, redact, wait_for_redis
from bonsaiq.queue.member import remove_dead_worker, worker_of_process
from bonsaiq.settings import REDIS_URLS, Flag
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.model.memory_plan import plan_memory

app = typer.Typer(add_completion=False)

# What a child gets to exit by itself before it is killed.
_EXIT_S = 3.0
# What the API gets to pass on the last tokens of workers that have left.
_DELIVERY_S = 1.0
_EXAMPLE = {
    "messages": [{"role": "user", "content": "Is a bonsai a real tree?"}],
    "grammar": 'root ::= ("Yes" | "No") ", " [a-z ,]{20,160} "."',
    "dry_multiplier": 0.8,
    "stream": True,
}


@app.command()
@with_flags
def serve(
    worker: WorkerConfig,
    api: ApiConfig,
    redis_url: Annotated[str, Flag(f"{REDIS_URLS}. Default: a private server.", metavar="URL")] = "",
    workers: Annotated[int, Flag("Workers, which share cores and memory.", min=1, max=256)] = 1,
) -> None:
    """Run Redis, a worker and the API on this machine, and restart any that dies."""
    set_up_logging(api.log_format)
    api = replace(api, port=_free_port(api.host, api.port), unannounced=True)
    worker = replace(worker, one_of=workers)
    _refuse_early(worker, api)
    if redis_url:
        wait_for_redis(redis_url)
    with Supervisor() as supervisor:
        service = _Service(supervisor, worker, api)
        try:
            service.start(api.host, api.port)
            print(_welcome(api.host, api.port, service.url, has_keys=api.config is not None), flush=True)
            supervisor.keep_running()
        except Stopped as stopped:
            service.stop(api.drain_timeout_s if stopped.signum == signal.SIGTERM else 0)
        except StartFailed as failed:
            raise service.explain(failed.child) from None


def _refuse_early(worker: WorkerConfig, api: ApiConfig) -> None:
    """What can be refused is refused before gigabytes are fetched."""
    if api.config:
        from bonsaiq.api.access.config_file import load_config  # slow to import

        load_config(api.config)
    if api.redis_url:
        probe_redis(api.redis_url)
    if worker.device == "cuda":
        open_gpu()
    # Or each worker would fetch the model and report its faults. One alone does that seconds sooner by itself.
    if worker.one_of > 1:
        model = describe(worker)
        # Asking a card for its free memory takes some for good, so there the workers alone plan.
        if worker.device == "cpu":
            plan_memory(model, **worker.plan_options).require_fit()


class _Service:
    def __init__(self, supervisor: Supervisor, worker: WorkerConfig, api: ApiConfig) -> None:
        self._supervisor = supervisor
        self.url = api.redis_url or embedded.socket_url(supervisor.folder)
        self._client = connect(self.url)
        self._redis = None if api.redis_url else Child("Redis server", embedded.server_command(supervisor.folder))
        self._api = Child("API", *command_line("api", replace(api, redis_url=self.url)))
        ports = [worker.metrics_port and worker.metrics_port + index for index in range(worker.one_of)]
        configs = [replace(worker, redis_url=self.url, metrics_port=port) for port in ports]
        self._workers = [Child("worker", *command_line("worker", config), self._free_jobs_of) for config in configs]
        self._serving = False

    def start(self, host: str, port: int) -> None:
        supervisor = self._supervisor
        if self._redis:
            supervisor.start(self._redis)
            supervisor.wait_until(lambda: probe_redis(self.url) is None)
        for child in (self._api, *self._workers):
            supervisor.start(child)
        supervisor.wait_until(lambda: all(map(self._is_listed, self._workers)) and _answers(host, port, "/health"))
        supervisor.on_hangup = lambda: self._api.process.send_signal(signal.SIGHUP)
        self._serving = True

    def stop(self, drain_s: float) -> None:
        if not self._serving:
            return
        with contextlib.suppress(Stopped):  # a second signal cuts the wait short
            self._api.process.send_signal(signal.SIGTERM if drain_s else signal.SIGINT)
            if drain_s:
                self._supervisor.stop(self._workers, signal.SIGTERM, drain_s)
            self._supervisor.stop(self._workers, signal.SIGINT, _EXIT_S)
            # Only on a shared Redis can other workers take what is still queued. A second signal has the API refuse it.
            self._supervisor.wait_for_exit([self._api], _DELIVERY_S if self._redis else max(drain_s, _DELIVERY_S))
            self._supervisor.stop([self._api], signal.SIGTERM, _EXIT_S)

    def explain(self, child: Child) -> Exception:
        if child is self._redis:
            log_file = embedded.log_file(self._supervisor.folder)
            lines = log_file.read_text(errors="replace").splitlines() if log_file.exists() else []
            return BonsaiqError(": ".join([f"the Redis server {child.ending}", *lines[-1:]]))
        if child.process.returncode > 0:
            return typer.Exit(child.process.returncode)  # it has said why
        return BonsaiqError(f"the {child.name} {child.ending} while starting")

    def _is_listed(self, child: Child) -> bool:
        try:
            return worker_of_process(self._client, child.process.pid) is not None
        except redis.RedisError:
            return False

    def _free_jobs_of(self, pid: int) -> None:
        with contextlib.suppress(redis.RedisError):  # then its lease lapses instead
            remove_dead_worker(self._client, pid)


def _free_port(host: str, port: int) -> int:
    """Port 0 is settled here, so that an API that is restarted keeps its address."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise BonsaiqError(f"cannot listen on {host}:{port}: {cause}; choose another --port or --host") from None


def _reachable(host: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _answers(host: str, port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(_reachable(host), port, timeout=2)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _welcome(host: str, port: int, redis_url: str, *, has_keys: bool) -> str:
    host = _reachable(host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer $KEY"' if has_keys else ""
    rq = Path(sys.executable).with_name("rq")
    lines = [
        f"bonsaiq is serving at {address}. Try:",
        f"  curl -N {address}/v1/chat/completions{key} -d {shlex.quote(json.dumps(_EXAMPLE))}",
    ]
    if "+sentinel://" not in redis_url:  # RQ's command does not take such a URL
        lines += ["To see the queues:", f"  {shlex.join([str(rq), 'info', '--url', redact(redis_url)])}"]
    return "\n".join([*lines, "Ctrl-C stops it."])
