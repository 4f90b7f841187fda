"""bonsaiq grammar"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.grammar.gbnf.errors import GrammarError
from bonsaiq.grammar.gbnf.parser import MAX_BYTES, parse
from bonsaiq.grammar.schema.compile import schema_gbnf, schema_source
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.constraints.gbnf import first_mismatch

NO_MATCH, BAD_FILE = 1, 2
MAX_SCHEMA_FILE_BYTES = 16 << 20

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
    with _reporting(file):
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
    with _reporting(file):
        grammar = schema_gbnf(_read_schema(file))
    sys.stdout.buffer.write(grammar.encode())


def _matcher(file: Path) -> Callable[[bytes], int | None]:
    if file.suffix.lower() == ".json":
        return TextMatcher(schema_source(_read_schema(file)).text).first_mismatch
    with file.open(encoding="utf-8") as stream:
        return partial(first_mismatch, parse(stream.read(MAX_BYTES + 1)))


def _read_schema(file: Path) -> object:
    with file.open("rb") as stream:
        data = stream.read(MAX_SCHEMA_FILE_BYTES + 1)
    if len(data) > MAX_SCHEMA_FILE_BYTES:
        raise InvalidRequest(f"the file is larger than the limit of {MAX_SCHEMA_FILE_BYTES:,} bytes")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise GrammarError(error.doc, error.pos, f"not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InvalidRequest("the JSON is nested too deeply") from None


@contextmanager
def _reporting(file: Path) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        message = f"line {error.line}, column {error.column}: {error.cause}\n{error.excerpt}"
        message += f"\nhint: {error.hint}" if error.hint else ""
    except UnicodeDecodeError:
        message = "the file is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        message = str(error.strerror)
    except (InvalidRequest, NativeError, ValueError) as error:
        message = str(error)
    else:
        return
    print(f"bonsaiq: {file}: {message}", file=sys.stderr)
    raise typer.Exit(BAD_FILE)
