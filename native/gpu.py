"""Finds the CUDA library, which is an optional part of the build, and the card that it will use."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bonsaiq.native._native import __file__ as extension_path
from bonsaiq.native._native import ffi, lib
from bonsaiq.native.handle import NativeError, check


@dataclass(frozen=True)
class Gpu:
    driver: Any
    name: str

    def memory(self) -> tuple[int, int]:
        """Free and total bytes. Asking makes this process a user of the card, which itself takes some."""
        sizes = ffi.new("uint64_t[2]")
        check(lib.bq_gpu_memory(self.driver, sizes, sizes + 1))
        return sizes[0], sizes[1]


@functools.cache
def open_gpu() -> Gpu:
    """The first card that CUDA_VISIBLE_DEVICES leaves. Raises NativeError with the reason if there is none to use."""
    chosen = os.environ.get("BONSAIQ_CUDA_LIBRARY")
    path = Path(chosen or Path(extension_path).with_name("libbonsaiq_cuda.so"))
    if not chosen and not path.exists():
        raise NativeError("cannot use a GPU: bonsaiq was built without CUDA; install it again with BONSAIQ_CUDA=ON")
    try:
        table = ctypes.c_char.in_dll(ctypes.CDLL(str(path.absolute())), "bq_cuda_driver")
    except (OSError, ValueError) as error:
        raise NativeError(f"cannot use a GPU: {error}") from None
    driver, card = ffi.cast("bq_gpu_driver *", ctypes.addressof(table)), ffi.new("bq_gpu_card *")
    check(lib.bq_gpu_describe(driver, card))
    return Gpu(driver, ffi.string(card.name).decode(errors="replace"))
