"""bonsaiq api"""

import signal

import typer

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.settings import with_flags

app = typer.Typer(add_completion=False)


@app.command()
@with_flags
def api(settings: ApiConfig) -> None:
    """Run the HTTP API. It needs no model file, and any number may share one Redis."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A reload that is asked for during the start must not end it.
    from bonsaiq.api.server import run  # slow to import

    set_up_logging(settings.log_format)
    run(settings)
