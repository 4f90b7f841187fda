"""Measures what this machine allows: reading memory, and multiplying."""

from bonsaiq.native._native import ffi, lib
from bonsaiq.native.handle import Handle


class Probe(Handle):
    def __init__(self, threads: int, memory_bytes: int, instruction_set: str | None = None) -> None:
        name = ffi.NULL if instruction_set is None else instruction_set.encode()
        super().__init__(lib.bq_probe_new(threads, memory_bytes, name), lib.bq_probe_free)

    def read_bytes_per_s(self) -> float:
        """In the faster of two orders."""
        return max(float(lib.bq_probe_read_rate(self.pointer, interleaved)) for interleaved in (False, True))

    def multiply_adds_per_s(self, *, large_batch: bool) -> float:
        return float(lib.bq_probe_product_rate(self.pointer, large_batch))

    def float_multiply_adds_per_s(self) -> float:
        return float(lib.bq_probe_float_rate(self.pointer))
