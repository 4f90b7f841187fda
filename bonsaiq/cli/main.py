"""The entry point. A command's module is imported only when it runs, since some take a second to load."""

import importlib
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.errors import BonsaiqError

COMMANDS = {
    "serve": "Run Redis, the API and each model's workers on this machine.",
    "worker": "Serve a model from the queue.",
    "api": "Run the HTTP API.",
    "chat": "Chat with a running API.",
    "status": "Show workers, slots, queues and tenants' shares.",
    "usage": "Show who used how many tokens.",
    "jobs": "List or cancel every tenant's jobs.",
    "batch": "Run a JSONL file of requests in the background class.",
    "key": "Make, list or revoke API keys.",
    "pull": "Download a model.",
    "inspect": "Show a model and its memory plan.",
    "bench": "Measure a model on this machine, beside the machine's limits.",
    "grammar": "Check a grammar or schema, or turn a schema into GBNF.",
}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from bonsaiq.native.engine import instruction_sets

        choices, wanted = instruction_sets(), os.environ.get("BONSAIQ_ISA", "").lower()
        print(f"bonsaiq {version('bonsaiq')} ({wanted if wanted in choices else choices[0]})")
        raise typer.Exit


def _overview() -> typer.Typer:
    app = typer.Typer(help="A fair, queue-backed language-model service.", no_args_is_help=True, add_completion=False)
    flag = typer.Option("--version", callback=_print_version, help="Show the version and the instruction set.")

    @app.callback()
    def options(_: Annotated[bool, flag] = False) -> None:
        pass

    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    return app


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    try:
        if name in COMMANDS:
            if name != "serve" and sum(word.partition("=")[0] == "--model" for word in arguments) > 1:
                raise BonsaiqError(f"--model is given twice, but `{name}` takes one model; `serve` takes several")
            app = importlib.import_module(f"bonsaiq.cli.commands.{name}").app
            # Called as a plain command, so that its errors reach the handler below.
            command = typer.main.get_command(app)
            command(arguments, prog_name=f"bonsaiq {name}", auto_envvar_prefix="BONSAIQ")
        else:
            _overview()(prog_name="bonsaiq")
    except (BonsaiqError, NativeError) as error:
        sys.exit(f"bonsaiq: {error}")
