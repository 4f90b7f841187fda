"""The entry point. A command's module is imported only when it runs, since some take a second to load."""

import importlib
import sys

import typer

from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.errors import BonsaiqError

COMMANDS = {
    "serve": "Run Redis, a worker and the API on this machine.",
    "worker": "Serve a model from the queue.",
    "api": "Run the HTTP API.",
    "chat": "Chat with a running API.",
    "status": "Show workers, slots, queues and tenants' shares.",
    "batch": "Run a JSONL file of requests in the background class.",
    "key": "Make an API key.",
    "pull": "Download a model.",
    "inspect": "Show a model and its memory plan.",
    "bench": "Measure a model on this machine, beside the machine's limits.",
    "grammar": "Check a grammar or schema, or turn a schema into GBNF.",
}


def _overview() -> typer.Typer:
    app = typer.Typer(help="A fair, queue-backed language-model service.", no_args_is_help=True, add_completion=False)
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    return app


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    try:
        if name in COMMANDS:
            app = importlib.import_module(f"bonsaiq.cli.commands.{name}").app
            # Called as a plain command, so that its errors reach the handler below.
            command = typer.main.get_command(app)
            command(arguments, prog_name=f"bonsaiq {name}", auto_envvar_prefix="BONSAIQ")
        else:
            _overview()(prog_name="bonsaiq")
    except (BonsaiqError, NativeError) as error:
        sys.exit(f"bonsaiq: {error}")
