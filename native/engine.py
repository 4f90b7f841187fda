"""The forward pass. KV pages and recurrent states are opaque here: Python knows their numbers, or their bytes."""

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
Geometry = Mapping[str, Any]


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
    # And no matrix, whose size `loaded_bytes` would otherwise give.
    is_array: bool = False

    @property
    def loaded_bytes(self) -> int:
        return int(lib.bq_tensor_bytes(_tensor_fields(self)))

    @property
    def gpu_bytes(self) -> int:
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
    # A row for each token, in place of its embedding. Past layer 0, rows enter only so.
    vectors: NDArray[np.float32] | None = None
    # Tokens from this index on are of type 1, unless it is 0.
    pair_at: int = 0
    # RoPE turns a token by its position plus the offset, or else by its place, which is a row of (t, y, x).
    rope_offset: int = 0
    places: NDArray[np.int32] | None = None
    # Indices into `tokens`, and [levels, rows, width] for them. Level 0 replaces their embeddings, and level k is added
    # before layer k.
    image_rows: NDArray[np.int32] | None = None
    image_vectors: NDArray[np.float32] | None = None


class Cells(NamedTuple):
    """A place in a sequence's KV."""

    pages: Sequence[int]
    position: int


def constant(name: str) -> int:
    """A member of one of the header's enums, without its prefix."""
    return int(getattr(lib, f"BQ_{name.upper()}"))


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""
    names = itertools.takewhile(bool, map(lib.bq_instruction_set, itertools.count()))
    return [ffi.string(name).decode() for name in names]


def measure(geometry: Geometry, capacity: Capacity) -> Sizes:
    sizes = ffi.new("bq_sizes *")
    architecture = _architecture_fields(geometry)
    check(lib.bq_measure([architecture], [_capacity_fields(capacity)], sizes))
    return _sizes(sizes)


class Engine(Handle):
    def __init__(self, geometry: Geometry, capacity: Capacity, instruction_set: str | None = None) -> None:
        architecture, fields = _architecture_fields(geometry), _capacity_fields(capacity)
        if instruction_set is not None:
            fields["instruction_set"] = ffi.new("char[]", instruction_set.encode())
        super().__init__(lib.bq_engine_new([architecture], [fields]), lib.bq_engine_free)
        self.vocab_size: int = architecture.get("vocab_size", 0)
        self.width: int = architecture["width"]
        self.trunk = range(architecture["layer_count"])
        # With the MTP head, which has a part of each page and state.
        self.all_layers = range(len(geometry["layers"]))
        self._projections = architecture.get("projections", [])
        self._logits = ffi.new("bq_logits *")
        # Decode steps leave their logits in one place, and a new view is slow once weights have filled the caches.
        self._view_logits = functools.lru_cache(1)(functools.partial(_view_logits, self.vocab_size))

    def load(self, layer: int | None, name: str, layout: TensorLayout, data: NDArray[np.uint8]) -> None:
        with ffi.from_buffer(data) as source:
            index = -1 if layer is None else layer
            check(lib.bq_engine_load(self.pointer, index, name.encode(), _tensor_fields(layout), source, len(source)))

    def seal(self) -> None:
        check(lib.bq_engine_seal(self.pointer))

    def step(self, spans: Sequence[Span], first_layer: int = 0) -> NDArray[np.float32]:
        """The wanted rows of logits, in the spans' order. They may be changed, and last until the next step."""
        return self._give_logits(lib.bq_engine_step, spans, (first_layer, self.trunk.stop))

    def step_to_vectors(self, spans: Sequence[Span], layers: range, *, normed: bool = False) -> NDArray[np.float32]:
        """As `step`, but over any of the trunk's layers. The wanted rows are of the residual stream, or its norm."""
        vectors = self._room_for(spans)
        self._run(lib.bq_engine_step_to_vectors, spans, _bounds(layers), normed, ffi.from_buffer("float[]", vectors))
        return vectors

    def step_to_ffn(self, spans: Sequence[Span], layers: range) -> NDArray[np.float32]:
        """As `step_to_vectors`, but leaves the last layer's FFN to `run_ffn`, on any engine."""
        vectors = self._room_for(spans)
        self._run(lib.bq_engine_step_to_ffn, spans, _bounds(layers), ffi.from_buffer("float[]", vectors))
        return vectors

    def run_ffn(self, layer: int, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        vectors = np.array(rows, np.float32, order="C")
        field = _array_field("float", vectors, (len(rows), self.width), "the FFN's rows")
        check(lib.bq_engine_run_ffn(self.pointer, layer, field, len(rows)))
        return vectors

    def _room_for(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return np.empty((sum(max(0, min(s.logit_rows, len(s.tokens))) for s in spans), self.width), np.float32)

    def next_vectors(self, count: int, *, normed: bool = False) -> NDArray[np.float32]:
        """The next rows of one span, after a step through one layer that goes both ways, from which none was wanted."""
        vectors = np.empty((max(0, count), self.width), np.float32)
        check(lib.bq_engine_next_vectors(self.pointer, count, normed, ffi.from_buffer("float[]", vectors)))
        return vectors

    def project(self, number: int, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Any number of rows, through one of the architecture's projections."""
        spec = self._projections[number]
        inputs = _array_field("float", rows, (len(rows), spec["inputs"]), "the projection's rows")
        outputs = np.empty((len(rows), spec["outputs"]), np.float32)
        check(lib.bq_engine_project(self.pointer, number, inputs, len(rows), ffi.from_buffer("float[]", outputs)))
        return outputs

    def chosen_experts(self, layer: int) -> NDArray[np.int32]:
        """[rows, used] ascending ids, from when the layer last ran. A step's last layer runs only the wanted rows."""
        ids, shape = ffi.new("int32_t **"), ffi.new("int32_t[2]")
        check(lib.bq_engine_chosen_experts(self.pointer, layer, ids, shape, shape + 1))
        return np.array(ffi.unpack(ids[0], shape[0] * shape[1]), np.int32).reshape(tuple(shape))

    def draft(self, spans: Sequence[Span], *, chained: bool) -> NDArray[np.float32]:
        """The MTP head's logits after one token per span. It follows the trunk's or, if `chained`, the last call's."""
        return self._give_logits(lib.bq_engine_draft, spans, chained)

    def _give_logits(self, function: Any, spans: Sequence[Span], option: object) -> NDArray[np.float32]:
        logits = self._logits
        self._run(function, spans, option, logits)
        return self._view_logits(logits.values, logits.rows, logits.pitch)

    def _run(self, function: Any, spans: Sequence[Span], *arguments: object) -> None:
        fields = [_span_fields(span, self.width) for span in spans]
        check(function(self.pointer, fields, len(fields), *arguments))

    def part_sizes(self, layers: range) -> Sizes:
        """The bytes that these layers have of a page, and of a state."""
        sizes = ffi.new("bq_sizes *")
        check(lib.bq_engine_part_sizes(self.pointer, _bounds(layers), sizes))
        return _sizes(sizes)

    def export_page(self, page: int, layers: range, tokens: int = PAGE_TOKENS) -> bytes:
        """The same bytes from every engine of this model and KV type. Nothing past the first `tokens` leaves."""
        return self._export(lib.bq_engine_export_page, page, tokens, layers, self.part_sizes(layers).page_bytes)

    def export_state(self, state: int, layers: range, position: int) -> bytes:
        """Likewise, for a state as it stands after `position` tokens. Its drafts past there are dropped."""
        return self._export(lib.bq_engine_export_state, state, position, layers, self.part_sizes(layers).state_bytes)

    def _export(self, function: Any, number: int, tokens: int, layers: range, size: int) -> bytes:
        out = ffi.new("char[]", size)
        check(function(self.pointer, number, tokens, _bounds(layers), out, size))
        return bytes(ffi.buffer(out))

    def import_page(self, page: int, layers: range, data: bytes) -> None:
        check(lib.bq_engine_import_page(self.pointer, page, _bounds(layers), data, len(data)))

    def import_state(self, state: int, layers: range, position: int, data: bytes) -> None:
        check(lib.bq_engine_import_state(self.pointer, state, position, _bounds(layers), data, len(data)))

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

    def use_threads(self, threads: int) -> None:
        """Leave the others asleep. Any thread may call it, also during a step."""
        lib.bq_engine_use_threads(self.pointer, threads)

    def progress(self) -> int:
        return int(lib.bq_engine_progress(self.pointer))

    def stage_seconds(self) -> dict[str, float]:
        return {name: lib.bq_engine_stage_seconds(self.pointer, stage) for stage, name in enumerate(STAGES)}

    @property
    def instruction_set(self) -> str:
        return str(ffi.string(lib.bq_engine_instruction_set(self.pointer)).decode())

    @property
    def row_unit(self) -> int:
        """The rows that one pass over the weights serves: look-ups take 32, and a tile of dot products 12."""
        return 32 if self.instruction_set in ("avx2", "avx512") else 12


def _view_logits(vocab_size: int, values: Any, rows: int, pitch: int) -> NDArray[np.float32]:
    return np.frombuffer(ffi.buffer(values, 4 * rows * pitch), np.float32).reshape(rows, pitch)[:, :vocab_size]


def _sizes(sizes: Any) -> Sizes:
    return Sizes(*(getattr(sizes, name) for name in Sizes._fields))


def _bounds(layers: range) -> tuple[int, int]:
    if layers.step != 1:
        raise ValueError(f"{layers} is not a run of layers")
    return layers.start, layers.stop


# cffi builds each struct from these for the length of one call. They keep the arrays inside them alive.


def _architecture_fields(geometry: Geometry) -> dict[str, Any]:
    return {**geometry, "layers": ffi.new("bq_layer_spec[]", geometry["layers"])}


def _array_field(element: str, array: NDArray[Any] | None, shape: tuple[int, ...], name: str) -> Any:
    if array is None:
        return ffi.NULL
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    return ffi.from_buffer(f"{element}[]", np.ascontiguousarray(array, np.float32 if element == "float" else np.int32))


def _span_fields(span: Span, width: int) -> tuple[Any, ...]:
    tokens, pages = ffi.new("int32_t[]", span.tokens), ffi.new("int32_t[]", span.pages)
    vectors = _array_field("float", span.vectors, (len(tokens), width), "a span's vectors")
    places = _array_field("int32_t", span.places, (len(tokens), 3), "a span's places")
    fields = (tokens, len(tokens), span.position, pages, len(pages), span.state, span.logit_rows, span.draft_rows)
    return *fields, vectors, span.pair_at, span.rope_offset, places, *_image_fields(span, width)


def _image_fields(span: Span, width: int) -> tuple[Any, ...]:
    if span.image_rows is None:
        return 0, 0, ffi.NULL, ffi.NULL
    count, levels = len(span.image_rows), 0 if span.image_vectors is None else len(span.image_vectors)
    rows = _array_field("int32_t", span.image_rows, (count,), "an image's rows")
    return count, levels, rows, _array_field("float", span.image_vectors, (levels, count, width), "an image's vectors")


def _capacity_fields(capacity: Capacity) -> dict[str, Any]:
    fields = {**vars(capacity), "kv_type": constant(f"kv_{capacity.kv_type}")}
    fields["gpu"] = open_gpu().driver if fields.pop("device") == "cuda" else ffi.NULL
    return fields


def _tensor_fields(layout: TensorLayout) -> list[tuple[Any, ...]]:
    signs = ffi.NULL if layout.signs is None else ffi.from_buffer("int8_t[]", layout.signs)
    return [(getattr(lib, f"BQ_{layout.type}"), layout.rows, layout.columns, layout.to_q8, signs, layout.is_array)]
