"""`bonsaiq serve`: Redis, workers and the API on one machine, each in a process of its own."""

import json
import shlex
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.commands.worker import describe
from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.service import Service, reachable
from bonsaiq.cli.settings import with_flags
from bonsaiq.cli.supervisor import StartFailed, Stopped, Supervisor
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.connection import probe_redis, redact, wait_for_redis
from bonsaiq.queue.data_folder import DataFolder, default_data_dir
from bonsaiq.settings import REDIS_URLS, Flag
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.model.memory_plan import plan_memory

app = typer.Typer(add_completion=False)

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
    """Run Redis, a worker and the API on this machine, and restart any that dies or freezes."""
    set_up_logging(api.log_format)
    # A port that was chosen at random would never find its folder again.
    keeps_data = api.port and not redis_url
    api = replace(api, port=_free_port(api.host, api.port))
    worker = replace(worker, one_of=workers)
    data = DataFolder(worker.data_dir or default_data_dir(), api.port) if keeps_data else None
    _refuse_early(worker, api)
    if redis_url:
        wait_for_redis(redis_url)
    with Supervisor() as supervisor:
        service = Service(supervisor, worker, api, data)
        try:
            service.start()
            print(_welcome(api, service.redis_url, data), flush=True)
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
        if worker.cache_store:
            from bonsaiq.worker.cache.store.opening import check_location  # slow to import

            check_location(worker.cache_store)
        model = describe(worker)
        # Asking a card for its free memory takes some for good, so there the workers alone plan.
        if worker.device == "cpu":
            plan_memory(model, **worker.plan_options).require_fit()


def _free_port(host: str, port: int) -> int:
    """Port 0 is settled here, so that an API that is restarted keeps its address."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise BonsaiqError(f"cannot listen on {host}:{port}: {cause}; choose another --port or --host") from None


def _welcome(api: ApiConfig, redis_url: str, data: DataFolder | None) -> str:
    host = reachable(api.host)
    address = f"http://[{host}]:{api.port}" if ":" in host else f"http://{host}:{api.port}"
    key = ' -H "Authorization: Bearer $KEY"' if api.config else ""
    rq = Path(sys.executable).with_name("rq")
    lines = [
        f"bonsaiq is serving at {address}. Try:",
        f"  curl -N {address}/v1/chat/completions{key} -d {shlex.quote(json.dumps(_EXAMPLE))}",
    ]
    if "+sentinel://" not in redis_url:  # RQ's command does not take such a URL
        lines += ["To see the queues:", f"  {shlex.join([str(rq), 'info', '--url', redact(redis_url)])}"]
    if not api.redis_url:
        lines.append(f"Jobs and replies are kept in {data.path}." if data else "With --port 0 no job outlives a stop.")
    return "\n".join([*lines, "Ctrl-C stops it."])
