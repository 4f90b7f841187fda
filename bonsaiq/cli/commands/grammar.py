"""bonsaiq grammar"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.cli.constraint_files import read_grammar, read_schema, reporting
from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.schema.compile import schema_gbnf, standard_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.worker.reply.constraints.gbnf import first_mismatch

NO_MATCH = 1

app = typer.Typer(
    help="Check a grammar or schema, or turn a schema into GBNF.", no_args_is_help=True, add_completion=False
)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A GBNF grammar, or a JSON Schema whose name ends in .json.")],
    texts: Annotated[
        list[str] | None,
        typer.Option("--text", envvar="BONSAIQ_TEXT", help="A text to match. May be given several times."),
    ] = None,
) -> None:
    """Check a file, with no model. Exits with 0 if all is fine, 1 if a text does not match, 2 if the file is bad."""
    with reporting(file):
        mismatch = _matcher(file)
        offsets = [mismatch(os.fsencode(text)) for text in texts or ()]
    for offset in offsets:
        print("match" if offset is None else f"no match at byte {offset}")
    if not offsets:
        print("ok")
    if any(offset is not None for offset in offsets):
        raise typer.Exit(NO_MATCH)


@app.command()
def from_schema(file: Annotated[Path, typer.Argument(help="A JSON Schema.")]) -> None:
    """Print a JSON Schema as GBNF, for use inside a larger grammar. Exits with 2 if GBNF cannot say it."""
    with reporting(file):
        grammar = schema_gbnf(read_schema(file))
    sys.stdout.buffer.write(grammar.encode())


def _matcher(file: Path) -> Callable[[bytes], int | None]:
    if file.suffix.lower() == ".json":
        return TextMatcher(standard_source(read_schema(file)).text).first_mismatch
    return partial(first_mismatch, parse(read_grammar(file)))
