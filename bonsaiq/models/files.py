"""What all model files share: the usual ways a download goes wrong, and JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic_core

from bonsaiq.protocol.errors import ModelError

# No header, vocabulary or other description may be longer. Bonsai 2's header has 11 MB.
MAX_HEADER_BYTES = 128 << 20


def check_download(path: Path) -> None:
    """Name the things that people get in place of the file they asked for."""
    if not path.is_file():
        raise ModelError("it is not a regular file" if path.exists() else "it is missing")
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise ModelError("it is empty")
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the file itself; run `git lfs pull`, or use `bonsaiq pull`")
    if start.startswith((b"<!doctype", b"<html")):
        raise ModelError("it is an HTML page, not the file itself; download it from its /resolve/ address")


def cut_short(size_bytes: int, needed_bytes: int) -> ModelError:
    return ModelError(
        f"it is truncated or damaged: it has {size_bytes:,} bytes and needs {needed_bytes:,}; download it again"
    )


def read_text(path: Path) -> str:
    check_download(path)
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise ModelError(f"it is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"it is not UTF-8 (byte {error.start}); save it as UTF-8") from None


def json_object(source: str | bytes) -> dict[str, Any]:
    """Unlike the json module, this parser limits nesting and refuses lone surrogates."""
    try:
        value = pydantic_core.from_json(source)
    except ValueError as error:
        raise ModelError(f"broken JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError("its JSON is not an object")
    return value


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Put the name of what is being read in front of any complaint about it."""
    name = name if name.isprintable() else repr(name)
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
    except OSError as error:
        raise ModelError(f"{name}: {error.strerror or error}") from None
