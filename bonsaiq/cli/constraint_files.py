"""Reading the grammar and schema files that users save, and saying what is wrong with one."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from bonsaiq.grammar.gbnf.errors import GrammarError
from bonsaiq.grammar.gbnf.parser import MAX_BYTES
from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.errors import InvalidRequest

BAD_FILE = 2
MAX_SCHEMA_FILE_BYTES = 16 << 20


def read_grammar(file: Path) -> str:
    """At most enough for the parser to see that it is too long."""
    with file.open(encoding="utf-8") as stream:
        return stream.read(MAX_BYTES + 1)


def read_schema(file: Path) -> object:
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
def reporting(file: Path) -> Iterator[None]:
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
