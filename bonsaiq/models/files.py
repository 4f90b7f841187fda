"""What all model files share: how they are read, the usual ways a download goes wrong, and JSON."""

import io
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray

from bonsaiq.cache_files import write_whole
from bonsaiq.protocol.errors import ModelError

# No header, vocabulary or other description may be longer. Bonsai 2's header has 11 MB.
MAX_HEADER_BYTES = 128 << 20


class ModelFile:
    """A file that is opened once, so that its header, its digest and its weights are those of one version of it.

    It is read and never mapped: a mapped file that shrinks kills the process. It closes when it is dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a pipe would wait for a writer
        except FileNotFoundError:
            raise ModelError("it is missing") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.status = os.fstat(self._descriptor)
        self.size_bytes = self.status.st_size
        if not stat.S_ISREG(self.status.st_mode):
            raise ModelError("it is not a regular file")
        self._check_content()

    def read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        data, done = np.empty(size_bytes, np.uint8), 0
        while done < size_bytes and (count := os.preadv(self._descriptor, [data[done:].data], offset + done)):
            done += count
        # Not the time of the last change of status: renaming a new file over this one moves that, and does no harm.
        now = os.fstat(self._descriptor)
        if (done, now.st_size, now.st_mtime_ns) != (size_bytes, self.size_bytes, self.status.st_mtime_ns):
            raise changed()
        return data

    def _check_content(self) -> None:
        """Name the things that people get in place of the file they asked for."""
        if not self.size_bytes:
            raise ModelError("it is empty")
        start = self.read(0, min(256, self.size_bytes)).tobytes().removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise ModelError("it is a Git LFS pointer, not the file itself; run `git lfs pull`, or use `bonsaiq pull`")
        if start.startswith((b"<!doctype", b"<html")):
            raise ModelError("it is an HTML page, not the file itself; download it from its /resolve/ address")


def changed() -> ModelError:
    return ModelError("it was cut short or changed while it was being read; start again once it is whole")


def cut_short(size_bytes: int, needed_bytes: int) -> ModelError:
    return ModelError(
        f"it is truncated or damaged: it has {size_bytes:,} bytes and needs {needed_bytes:,}; download it again"
    )


def read_text(path: Path) -> str:
    file = ModelFile(path)
    if file.size_bytes > MAX_HEADER_BYTES:
        raise ModelError(f"it is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(file.read(0, file.size_bytes).data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ModelError(f"it is not UTF-8 (byte {error.start}); save it as UTF-8") from None


def read_note(path: Path) -> str:
    """A small file of ours in a cache. One that cannot be read is empty."""
    with suppress(OSError):
        return path.read_text("latin-1")
    return ""


def write_note(path: Path, text: str) -> None:
    write_whole(path, text.encode())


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
