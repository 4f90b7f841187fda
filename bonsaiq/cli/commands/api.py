"""bonsaiq api. `bonsaiq serve` takes the same options, so importing this module is cheap."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.cli.logs import LogFormat, set_up_logging
from bonsaiq.cli.service import DEFAULT_DRAIN_TIMEOUT_S, DrainTimeout, RedisUrl

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
DEFAULT_RESULT_TTL = 3600
DEFAULT_KEEP_ALIVE = 15

Host = Annotated[
    str, typer.Option("--host", envvar="BONSAIQ_HOST", help="Any address but loopback needs keys or --no-auth.")
]
Port = Annotated[int, typer.Option("--port", envvar="BONSAIQ_PORT", min=0, max=65535, help="0 takes a free port.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", envvar="BONSAIQ_CONFIG", help="A TOML file of keys, tenants and presets. SIGHUP reloads it."
    ),
]
NoAuth = Annotated[
    bool, typer.Option("--no-auth", envvar="BONSAIQ_NO_AUTH", help="Listen beyond loopback even without keys.")
]
ResultTtl = Annotated[
    int,
    typer.Option(
        "--result-ttl", envvar="BONSAIQ_RESULT_TTL", min=1, max=365 * 24 * 3600, help="Seconds that a reply is kept."
    ),
]
SuffixReuse = Annotated[
    bool,
    typer.Option(
        "--suffix-reuse",
        envvar="BONSAIQ_SUFFIX_REUSE",
        help="Unless a request says otherwise, reuse cached text that follows an edit. Replies are then approximate.",
    ),
]
KeepAlive = Annotated[
    int,
    typer.Option(
        "--keep-alive",
        envvar="BONSAIQ_KEEP_ALIVE",
        min=0,
        max=86400,
        help="Seconds of silence before a stream gets a keep-alive; 0 for none.",
    ),
]

app = typer.Typer(add_completion=False)


@app.command()
def api(
    redis_url: RedisUrl,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    config: ConfigFile = None,
    no_auth: NoAuth = False,
    result_ttl: ResultTtl = DEFAULT_RESULT_TTL,
    drain_timeout: DrainTimeout = DEFAULT_DRAIN_TIMEOUT_S,
    suffix_reuse: SuffixReuse = False,
    keep_alive: KeepAlive = DEFAULT_KEEP_ALIVE,
    log_format: LogFormat = "text",
    # For `serve`, which gives the address itself once the model has loaded. Until then the start may still fail.
    unannounced: Annotated[bool, typer.Option("--unannounced", hidden=True)] = False,
) -> None:
    """Run the HTTP API. It needs no model file, and any number may share one Redis."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A reload that is asked for during the start must not end it.
    from bonsaiq.api.server import Settings, run

    set_up_logging(log_format)
    run(
        Settings(
            redis_url, host, port, config, no_auth, result_ttl, drain_timeout, suffix_reuse, keep_alive, not unannounced
        )
    )
