"""The GGUF container: metadata and where each tensor lies. Every count is checked before it is believed."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bonsaiq.models.description import StoredTensor, TensorType
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.files import MAX_HEADER_BYTES, ModelFile, cut_short
from bonsaiq.protocol.errors import ModelError

Opener = Callable[[Path], ModelFile]

MAX_KEYS = MAX_TENSORS = 1 << 16
# In all lists together. Bonsai 2 has half a million tokens and merges.
MAX_STRINGS = 1 << 22

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")

TYPE_IDS = {
    TensorType.F32: 0,
    TensorType.F16: 1,
    TensorType.Q4_0: 2,
    TensorType.Q4_1: 3,
    TensorType.Q5_0: 6,
    TensorType.Q5_1: 7,
    TensorType.Q8_0: 8,
    TensorType.Q2_K: 10,
    TensorType.Q3_K: 11,
    TensorType.Q4_K: 12,
    TensorType.Q5_K: 13,
    TensorType.Q6_K: 14,
    TensorType.IQ4_NL: 20,
    TensorType.IQ4_XS: 23,
    TensorType.BF16: 30,
    TensorType.TQ1_0: 34,
    TensorType.TQ2_0: 35,
    TensorType.MXFP4: 39,
    TensorType.Q1_0: 41,
    TensorType.Q2_0: 42,
    TensorType.PQ2_0: 142,
    TensorType.PTQ1_0: 143,
}
# Type id: name, weights per block, bytes per block. Unsupported types are here to be named, and stepped over.
_TYPES = {type_id: (kind.name, *kind.value[:2]) for kind, type_id in TYPE_IDS.items()} | {
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    40: ("NVFP4", 64, 36),
}
_Q2_0, _PQ2_0 = TYPE_IDS[TensorType.Q2_0], TYPE_IDS[TensorType.PQ2_0]


@dataclass(frozen=True)
class GgufFile:
    metadata: Fields
    tensors: dict[str, StoredTensor]
    data_offset: int
    parts: tuple[ModelFile, ...]


@dataclass(frozen=True)
class _Entry:
    name: str
    # Input width first.
    shape: tuple[int, ...]
    type_id: int
    # From the start of the data.
    offset: int

    @property
    def size_bytes(self) -> int | None:
        """None unless a row is a run of whole blocks."""
        _, block_weights, block_bytes = _TYPES[self.type_id]
        return None if self.shape[0] % block_weights else math.prod(self.shape) // block_weights * block_bytes


class _Cursor:
    def __init__(self, file: ModelFile) -> None:
        self.position = 0
        self._file = file
        # As much of the file's start as has been needed, and some more.
        self._data = b""
        self._strings_left = MAX_STRINGS

    def take(self, size_bytes: int) -> bytes:
        start, self.position = self.position, self.position + size_bytes
        return self._up_to(self.position)[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise ModelError(f"its header is damaged: it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self) -> list[str]:
        """`string` in a tight loop, since a vocabulary is most of a header."""
        count = self.count("strings", self._strings_left)
        self._strings_left -= count
        data, position, length_at, strings = self._data, self.position, _LENGTH.unpack_from, []
        for _ in range(count):
            if (start := position + 8) > len(data):
                data = self._up_to(start)
            if (position := start + length_at(data, position)[0]) > len(data):
                data = self._up_to(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _FLOAT32:
            return float(str(np.float32(self.number("f"))))  # 0.95 as it was typed, not 0.949999988
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind = self.number("I")
            if kind == _STRING:
                return self.strings()
            if kind in _NUMBERS:
                dtype = np.dtype("<" + _NUMBERS[kind])
                return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)
        raise ModelError(f"its header is damaged: key {shown(key)} has a value of type {kind}")

    def _up_to(self, end: int) -> bytes:
        if end > MAX_HEADER_BYTES:
            raise ModelError(f"its header is damaged: a length in it passes the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if end > self._file.size_bytes:
            raise cut_short(self._file.size_bytes, end)
        if end > (have := len(self._data)):
            self._data += self._file.read(have, min(2 * end, self._file.size_bytes) - have).tobytes()
        return self._data


def read_gguf(path: Path, open_file: Opener = ModelFile) -> GgufFile:
    file = open_file(path)
    cursor = _Cursor(file)
    _check_format(cursor, path)
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata = _read_metadata(cursor, key_count)
    entries = sorted((_read_entry(cursor) for _ in range(tensor_count)), key=lambda entry: entry.offset)

    if isinstance(metadata.get("general.quantization_version"), str):
        raise ModelError("general.quantization_version is a string, which marks oxibonsai's own block layout")
    alignment = metadata.integer("general.alignment", 32)
    if alignment & (alignment - 1):
        raise ModelError(f"general.alignment is {alignment}, but must be a power of two")
    data_offset = _round_up(cursor.position, alignment)
    entries = _settle_q2_0(entries, alignment, data_offset, file.size_bytes)
    _check_extents(entries, alignment, data_offset, file.size_bytes)

    tensors: dict[str, StoredTensor] = {}
    for entry in entries:
        if entry.name in tensors:
            raise ModelError(f"tensor {shown(entry.name)} appears twice")
        tensors[entry.name] = StoredTensor(_TYPES[entry.type_id][0], entry.shape, file, data_offset + entry.offset)
    return GgufFile(metadata, tensors, data_offset, (file,))


def _check_format(cursor: _Cursor, path: Path) -> None:
    if cursor.take(4) != b"GGUF":
        hint = "; give the folder that holds it" if path.suffix.lower() in (".safetensors", ".json") else ""
        raise ModelError(f"it is not a GGUF file{hint}")
    version = cursor.number("I")
    if version not in (2, 3):
        found = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ModelError(f"it is {found}; only little-endian versions 2 and 3 are supported")


def _read_metadata(cursor: _Cursor, count: int) -> Fields:
    values: dict[str, Any] = {}
    for _ in range(count):
        key = cursor.string()
        if key in values:
            raise ModelError(f"its header is damaged: key {shown(key)} appears twice")
        values[key] = cursor.value(key)
    return Fields(values)


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.string()
    shape = tuple(cursor.number("Q") for _ in range(cursor.count(f"dimensions for {shown(name)}", 4, "I")))
    entry = _Entry(name, shape or (1,), cursor.number("I"), cursor.number("Q"))
    if entry.type_id not in _TYPES:
        raise ModelError(f"tensor {shown(name)} has the unknown type {entry.type_id}")
    return entry


def _settle_q2_0(entries: list[_Entry], alignment: int, data_offset: int, file_bytes: int) -> list[_Entry]:
    """Id 42 means groups of 64, or in first-generation files PQ2_0's groups of 128. Only the sizes tell which."""
    ambiguous = [index for index, entry in enumerate(entries) if entry.type_id == _Q2_0]
    if not ambiguous:
        return entries
    ends = [entry.offset for entry in entries[1:]] + [_round_up(file_bytes - data_offset, alignment)]

    def fits(reading: list[_Entry], index: int) -> bool:
        size_bytes = reading[index].size_bytes
        return size_bytes is not None and reading[index].offset + _round_up(size_bytes, alignment) == ends[index]

    legacy = [replace(entry, type_id=_PQ2_0) if entry.type_id == _Q2_0 else entry for entry in entries]
    fitting = [reading for reading in (entries, legacy) if all(fits(reading, index) for index in ambiguous)]
    if len(fitting) == 1:
        return fitting[0]
    # A file that is only cut short fits in all but its last tensor, and is told so.
    for reading in (legacy, entries):
        if all(fits(reading, index) for index in ambiguous[:-1]):
            _check_extents(reading, alignment, data_offset, file_bytes)
    which = "both groups of 64 and" if fitting else "neither groups of 64 nor"
    raise ModelError(f"the sizes of its Q2_0 tensors fit {which} groups of 128")


def _check_extents(entries: list[_Entry], alignment: int, data_offset: int, file_bytes: int) -> None:
    end = 0
    for entry in entries:
        if (size_bytes := entry.size_bytes) is None:
            name, block_weights, _ = _TYPES[entry.type_id]
            raise ModelError(
                f"tensor {shown(entry.name)} has rows of {entry.shape[0]}, but {name} has blocks of {block_weights}"
            )
        if entry.offset < end or entry.offset % alignment:
            raise ModelError(f"its header is damaged: tensor {shown(entry.name)} is misaligned or overlaps another")
        end = entry.offset + size_bytes
    if entries and data_offset + end > file_bytes:
        raise cut_short(file_bytes, data_offset + end)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
