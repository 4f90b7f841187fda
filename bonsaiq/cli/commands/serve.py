"""`bonsaiq serve`: Redis, workers and the API on one machine, each in a process of its own."""

import contextlib
import http.client
import json
import shlex
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

import redis
import typer

from bonsaiq.cli.commands import api, worker
from bonsaiq.cli.logs import LogFormat, set_up_logging
from bonsaiq.cli.service import DEFAULT_DRAIN_TIMEOUT_S, REDIS_URL_HELP, DrainTimeout
from bonsaiq.cli.supervisor import Child, StartFailed, Stopped, Supervisor
from bonsaiq.models.description import Model
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue import embedded
from bonsaiq.queue.connection import connect, probe_redis, redact, wait_for_redis
from bonsaiq.queue.member import remove_dead_worker, worker_of_process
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
def serve(
    model: worker.Model,
    workers: Annotated[
        int, typer.Option(envvar="BONSAIQ_WORKERS", min=1, max=256, help="Workers, which share cores and memory.")
    ] = 1,
    redis_url: Annotated[
        str | None,
        typer.Option(envvar="BONSAIQ_REDIS_URL", metavar="URL", help=f"{REDIS_URL_HELP}. Default: a private server."),
    ] = None,
    host: api.Host = api.DEFAULT_HOST,
    port: api.Port = api.DEFAULT_PORT,
    config: api.ConfigFile = None,
    no_auth: api.NoAuth = False,
    result_ttl: api.ResultTtl = api.DEFAULT_RESULT_TTL,
    suffix_reuse: api.SuffixReuse = False,
    keep_alive: api.KeepAlive = api.DEFAULT_KEEP_ALIVE,
    mtp: worker.Mtp = None,
    chat_template: worker.ChatTemplate = None,
    name: worker.Name = None,
    slots: worker.Slots = worker.DEFAULT_SLOTS,
    parking_places: worker.ParkingPlaces = worker.DEFAULT_PARKING_PLACES,
    ctx_size: worker.CtxSize = None,
    threads: worker.Threads = None,
    kv_type: worker.KvType = "q8",
    device: worker.Device = "cpu",
    checkpoints: worker.Checkpoints = None,
    draft: worker.Draft = "auto",
    lease: worker.Lease = worker.DEFAULT_LEASE_S,
    drain_timeout: DrainTimeout = DEFAULT_DRAIN_TIMEOUT_S,
    metrics_port: worker.MetricsPort = None,
    metrics_host: worker.MetricsHost = "127.0.0.1",
    log_format: LogFormat = "text",
) -> None:
    """Run Redis, a worker and the API on this machine, and restart any that dies."""
    set_up_logging(log_format)
    # What can be refused is refused before gigabytes are fetched.
    port = _free_port(host, port)
    if config:
        from bonsaiq.api.access.config_file import load_config  # slow to import

        load_config(config)
    if redis_url:
        probe_redis(redis_url)
    if device == "cuda":
        open_gpu()
    sizing: dict[str, Any] = {
        "slots": slots,
        "parking_places": parking_places,
        "ctx_size": ctx_size,
        "threads": threads,
        "kv_type": kv_type,
        "device": device,
        "checkpoints": checkpoints,
    }
    if workers > 1:
        _check_model(worker.describe(model, mtp, chat_template), sizing, draft, workers)

    api_command = _command(
        "api",
        host=host,
        port=port,
        config=config,
        no_auth=no_auth,
        result_ttl=result_ttl,
        suffix_reuse=suffix_reuse,
        keep_alive=keep_alive,
        drain_timeout=drain_timeout,
        log_format=log_format,
        unannounced=True,
    )
    worker_commands = [
        _command(
            "worker",
            model=model,
            mtp=mtp,
            chat_template=chat_template,
            name=name,
            **sizing,
            draft=draft,
            lease=lease,
            drain_timeout=drain_timeout,
            metrics_port=metrics_port and metrics_port + index,
            metrics_host=metrics_host,
            log_format=log_format,
            one_of=workers,
        )
        for index in range(workers)
    ]
    if redis_url:
        wait_for_redis(redis_url)
    with Supervisor() as supervisor:
        service = _Service(supervisor, redis_url, api_command, worker_commands)
        try:
            service.start(host, port)
            print(_welcome(host, port, service.url, has_keys=config is not None), flush=True)
            supervisor.keep_running()
        except Stopped as stopped:
            service.stop(drain_timeout if stopped.signum == signal.SIGTERM else 0)
        except StartFailed as failed:
            raise service.explain(failed.child) from None


def _check_model(model: Model, sizing: dict[str, Any], draft: str, workers: int) -> None:
    """Or each worker would fetch it and report its faults. One worker alone does that seconds sooner by itself."""
    # Asking a card for its free memory takes some for good, so there the workers alone plan.
    if sizing["device"] == "cpu":
        plan_memory(model, **sizing, max_draft_rows=worker.draft_rows(draft), share=1 / workers).require_fit()


class _Service:
    def __init__(
        self, supervisor: Supervisor, url: str | None, api_command: list[str], worker_commands: list[list[str]]
    ) -> None:
        self._supervisor = supervisor
        self.url = url or embedded.socket_url(supervisor.folder)
        self._client = connect(self.url)
        self._redis = (
            None if url else Child("Redis server", embedded.server_command(embedded.find_server(), supervisor.folder))
        )
        environment = {"BONSAIQ_REDIS_URL": self.url}  # a flag would show its password to every user
        self._api = Child("API", api_command, environment)
        self._workers = [Child("worker", command, environment, self._free_jobs_of) for command in worker_commands]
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


def _command(command: str, /, **options: str | float | Path | None) -> list[str]:
    words = [sys.executable, "-P", "-m", "bonsaiq.cli", command]
    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        if value is not None and value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words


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
