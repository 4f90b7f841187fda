"""`bonsaiq serve`: Redis, workers and the API on one machine, each in a process of its own."""

import json
import os
import shlex
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.hosting.entries import Entry, WorkersFlag, read_entries
from bonsaiq.cli.hosting.host import HostLimits
from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.service import Service, reachable
from bonsaiq.cli.settings import with_flags
from bonsaiq.cli.supervisor import StartFailed, Stopped, Supervisor
from bonsaiq.native.gpu import open_gpu
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.connection import probe_redis, redact, wait_for_redis
from bonsaiq.queue.data_folder import DataFolder, default_data_dir
from bonsaiq.settings import REDIS_URLS, Flag
from bonsaiq.worker.config import MODEL_FORMS, WorkerConfig

app = typer.Typer(add_completion=False)

_QUESTION = "Is a bonsai a real tree?"
_CHAT = {
    "messages": [{"role": "user", "content": _QUESTION}],
    "grammar": 'root ::= ("Yes" | "No") ", " [a-z ,]{20,160} "."',
    "dry_multiplier": 0.8,
    "stream": True,
}
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", _CHAT),
    "embed": ("/v1/embeddings", {"input": _QUESTION}),
    "rerank": ("/v1/rerank", {"query": _QUESTION, "documents": ["Soup is hot.", "A bonsai is a tree in a pot."]}),
}


@app.command()
@with_flags
def serve(
    worker: WorkerConfig,
    api: ApiConfig,
    redis_url: Annotated[str, Flag(f"{REDIS_URLS}. Default: a private server.", metavar="URL")] = "",
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"{MODEL_FORMS} It repeats. \\[env var: BONSAIQ_MODEL]", allow_from_autoenv=False),
    ] = None,
    workers: WorkersFlag = None,
    idle_unload_s: Annotated[
        float, Flag("Seconds without a job until a model leaves memory. 0 is never.", min=0, max=1e9)
    ] = 0,
) -> None:
    """Run Redis, the API and each model's workers on this machine, and restart any that dies or freezes."""
    set_up_logging(api.log_format)
    # A port that was chosen at random would never find its folder again.
    keeps_data = api.port and not redis_url
    api = replace(api, port=_free_port(api.host, api.port))
    data = DataFolder(worker.data_dir or default_data_dir(), api.port) if keeps_data else None
    flags = Entry(replace(worker, model=""), workers)
    reread = partial(read_entries, flags, model or _models_of_the_variable(), api.config)
    # What can be refused is refused before gigabytes are fetched.
    entries = reread()
    if any(entry.config.device == "cuda" for entry in entries):
        open_gpu()
    if redis_url:
        probe_redis(redis_url)
        wait_for_redis(redis_url)
    with Supervisor() as supervisor:
        service = Service(supervisor, api, data, HostLimits(worker.memory_limit, idle_unload_s))
        try:
            service.start(entries, reread)
            print(_welcome(api, service.redis_url, data, service.host.tasks), flush=True)
            supervisor.keep_running()
        except Stopped as stopped:
            service.stop(api.drain_timeout_s if stopped.signum == signal.SIGTERM else 0)
        except StartFailed as failed:
            raise service.explain(failed.child) from None


def _models_of_the_variable() -> list[str]:
    """A list with commas, unless it is the name of one file. Paths may have spaces, at which other lists split too."""
    text = os.environ.get("BONSAIQ_MODEL", "")
    names = [text] if os.path.exists(os.path.expanduser(text)) else [name.strip() for name in text.split(",")]  # noqa: PTH110, PTH111, as they never raise
    return [name for name in names if name]


def _free_port(host: str, port: int) -> int:
    """Port 0 is settled here, so that an API that is restarted keeps its address."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise BonsaiqError(f"cannot listen on {host}:{port}: {cause}; choose another --port or --host") from None


def _welcome(api: ApiConfig, redis_url: str, data: DataFolder | None, tasks: Mapping[str, str]) -> str:
    host = reachable(api.host)
    address = f"http://[{host}]:{api.port}" if ":" in host else f"http://{host}:{api.port}"
    key = ' -H "Authorization: Bearer $KEY"' if api.config else ""
    rq = Path(sys.executable).with_name("rq")
    lines = [f"bonsaiq is serving at {address}. Try:"]
    for task, (path, body) in _EXAMPLES.items():
        names = [name for name in tasks if tasks[name] == task]
        if names:
            example = ({"model": names[0]} if len(tasks) > 1 else {}) | body
            lines.append(f"  curl -N {address}{path}{key} -d {shlex.quote(json.dumps(example))}")
    if "+sentinel://" not in redis_url:  # RQ's command does not take such a URL
        lines += ["To see the queues:", f"  {shlex.join([str(rq), 'info', '--url', redact(redis_url)])}"]
    if not api.redis_url:
        lines.append(f"Jobs and replies are kept in {data.path}." if data else "With --port 0 no job outlives a stop.")
    return "\n".join([*lines, "Ctrl-C stops it."])
