"""Ownership of native objects, and native errors as exceptions."""

import weakref
from collections.abc import Callable
from typing import Any, Self

from bonsaiq.native._native import ffi, lib


class NativeError(Exception):
    """The C library refused a call. The message says why."""


def check(result: Any) -> Any:
    """Pass on what a native call returned, unless it is the false or NULL that means failure."""
    if not result:
        raise NativeError(ffi.string(lib.bq_last_error()).decode(errors="replace"))
    return result


def live_handles() -> int:
    return int(lib.bq_live_handles())


class Handle:
    """The one owner of a native object. `close` frees it at once; otherwise garbage collection does."""

    def __init__(self, pointer: Any, free: Callable[[Any], None]) -> None:
        self._pointer = check(pointer)
        self._free = weakref.finalize(self, free, pointer)

    @property
    def pointer(self) -> Any:
        if self._pointer is None:
            raise NativeError(f"this {type(self).__name__} is closed")
        return self._pointer

    def close(self) -> None:
        self._pointer = None
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
