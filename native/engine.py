"""The forward pass. KV pages and recurrent states are opaque here: Python knows only their numbers."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsaiq.native._native import ffi, lib
from bonsaiq.native.gpu import open_gpu
from bonsaiq.native.handle import Handle, check

PAGE_TOKENS: int = lib.BQ_PAGE_TOKENS
NUMERICS_VERSION: int = lib.BQ_NUMERICS_VERSION
STAGES = ("inputs", "products", "attention", "delta_net")

KvType = Literal["q8", "f16"]
Device = Literal["cpu", "cuda"]
# The fields of the header's bq_architecture.
Geometry = Mapping[str, int | float | bool | Sequence[bool]]


@dataclass(frozen=True)
class Capacity:
    kv_type: KvType
    threads: int
    max_rows: int
    max_logit_rows: int
    pages: int = 0
    states: int = 0
    weight_bytes: int = 0
    # States below this number may run drafts, up to `max_draft_rows` in a span.
    drafting_states: int = 0
    max_draft_rows: int = 0
    device: Device = "cpu"


class Sizes(NamedTuple):
    page_bytes: int
    state_bytes: int
    scratch_bytes: int
    draft_log_bytes: int


@dataclass(frozen=True)
class TensorLayout:
    # A name of the header's bq_type, without its prefix.
    type: str
    rows: int
    columns: int
    to_q8: bool = False
    signs: NDArray[np.int8] | None = None

    @property
    def loaded_bytes(self) -> int:
        return int(lib.bq_tensor_bytes(_tensor_fields(self)))

    @property
    def gpu_bytes(self) -> int:
        """0 if no GPU kernel reads this type."""
        return int(lib.bq_gpu_tensor_bytes(_tensor_fields(self)))


class Span(NamedTuple):
    """A run of one sequence's tokens. `pages` is the sequence's whole page table."""

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    state: int
    logit_rows: int
    # The last tokens that may be taken back. The position of the sequence's next span says how many were kept.
    draft_rows: int = 0


class Cells(NamedTuple):
    """A place in a sequence's KV."""

    pages: Sequence[int]
    position: int


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""
    names = itertools.takewhile(bool, map(lib.bq_instruction_set, itertools.count()))
    return [ffi.string(name).decode() for name in names]


def measure(geometry: Geometry, capacity: Capacity) -> Sizes:
    sizes = ffi.new("bq_sizes *")
    architecture = _architecture_fields(geometry)
    check(lib.bq_measure([architecture], [_capacity_fields(capacity)], sizes))
    return Sizes(sizes.page_bytes, sizes.state_bytes, sizes.scratch_bytes, sizes.draft_log_bytes)


class Engine(Handle):
    def __init__(self, geometry: Geometry, capacity: Capacity, instruction_set: str | None = None) -> None:
        architecture, fields = _architecture_fields(geometry), _capacity_fields(capacity)
        if instruction_set is not None:
            fields["instruction_set"] = ffi.new("char[]", instruction_set.encode())
        super().__init__(lib.bq_engine_new([architecture], [fields]), lib.bq_engine_free)
        self.vocab_size: int = architecture["vocab_size"]
        self._logits = ffi.new("bq_logits *")
        # Decode steps leave their logits in one place, and a new view is slow once weights have filled the caches.
        self._view_logits = functools.lru_cache(1)(functools.partial(_view_logits, self.vocab_size))

    def load(self, layer: int | None, name: str, layout: TensorLayout, data: NDArray[np.uint8]) -> None:
        with ffi.from_buffer(data) as source:
            index = -1 if layer is None else layer
            check(lib.bq_engine_load(self.pointer, index, name.encode(), _tensor_fields(layout), source, len(source)))

    def seal(self) -> None:
        check(lib.bq_engine_seal(self.pointer))

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The wanted rows of logits, in the spans' order. They may be changed, and last until the next step."""
        return self._run(lib.bq_engine_step, spans)

    def draft(self, spans: Sequence[Span], *, chained: bool) -> NDArray[np.float32]:
        """The MTP head's logits after one token per span. It follows the trunk's or, if `chained`, the last call's."""
        return self._run(lib.bq_engine_draft, spans, chained)

    def _run(self, function: Any, spans: Sequence[Span], *options: bool) -> NDArray[np.float32]:
        arrays = [(ffi.new("int32_t[]", span.tokens), ffi.new("int32_t[]", span.pages)) for span in spans]
        fields = [
            (tokens, len(tokens), span.position, pages, len(pages), span.state, span.logit_rows, span.draft_rows)
            for span, (tokens, pages) in zip(spans, arrays, strict=True)
        ]
        logits = self._logits
        check(function(self.pointer, fields, len(fields), *options, logits))
        return self._view_logits(logits.values, logits.rows, logits.pitch)

    def copy_page(self, to: int, source: int) -> None:
        check(lib.bq_engine_copy_page(self.pointer, to, source))

    def copy_state(self, to: int, source: int, position: int) -> None:
        """Copy `source` as it stands after `position` tokens. Its drafts past there are dropped."""
        check(lib.bq_engine_copy_state(self.pointer, to, source, position))

    def move_cells(self, to: Cells, source: Cells, count: int) -> None:
        """Copy KV into other pages, turning the keys to their new positions."""
        to_fields, source_fields = (
            (ffi.new("int32_t[]", pages), len(pages), position) for pages, position in (to, source)
        )
        check(lib.bq_engine_move_cells(self.pointer, [to_fields], [source_fields], count))

    def move_state(self, state: int, position: int) -> None:
        """Let a state go on at `position`, whatever it has seen."""
        check(lib.bq_engine_move_state(self.pointer, state, position))

    def progress(self) -> int:
        return int(lib.bq_engine_progress(self.pointer))

    def stage_seconds(self) -> dict[str, float]:
        return {name: lib.bq_engine_stage_seconds(self.pointer, stage) for stage, name in enumerate(STAGES)}

    @property
    def instruction_set(self) -> str:
        return str(ffi.string(lib.bq_engine_instruction_set(self.pointer)).decode())


def _view_logits(vocab_size: int, values: Any, rows: int, pitch: int) -> NDArray[np.float32]:
    return np.frombuffer(ffi.buffer(values, 4 * rows * pitch), np.float32).reshape(rows, pitch)[:, :vocab_size]


# cffi builds each struct from these for the length of one call. The dictionaries keep the arrays inside them alive.


def _architecture_fields(geometry: Geometry) -> dict[str, Any]:
    return {**geometry, "recurrent": ffi.new("bool[]", geometry["recurrent"])}


def _capacity_fields(capacity: Capacity) -> dict[str, Any]:
    fields = {**vars(capacity), "kv_type": getattr(lib, f"BQ_KV_{capacity.kv_type.upper()}")}
    fields["gpu"] = open_gpu().driver if fields.pop("device") == "cuda" else ffi.NULL
    return fields


def _tensor_fields(layout: TensorLayout) -> list[tuple[Any, ...]]:
    signs = ffi.NULL if layout.signs is None else ffi.from_buffer("int8_t[]", layout.signs)
    return [(getattr(lib, f"BQ_{layout.type}"), layout.rows, layout.columns, layout.to_q8, signs)]
