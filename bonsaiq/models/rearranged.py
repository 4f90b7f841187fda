"""Tensors that a file holds in another order than the engine wants. Their bytes are moved only when they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.description import StoredTensor, TensorType

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class _Slabs:
    """Reads like a file of equal slabs. A slab is one expert's share, say, so that little is in memory at once."""

    path: Path
    slab_bytes: int
    make_slab: Callable[[int], Bytes]

    def read(self, offset: int, size_bytes: int) -> Bytes:
        data, done = np.empty(size_bytes, np.uint8), 0
        while done < size_bytes:
            number, start = divmod(offset + done, self.slab_bytes)
            piece = self.make_slab(number).ravel()[start : start + size_bytes - done]
            data[done : done + len(piece)] = piece
            done += len(piece)
        return data


def by_slab(
    kind: TensorType, shape: tuple[int, ...], slabs: int, move: Callable[..., Bytes], *sources: StoredTensor
) -> StoredTensor:
    """The result and each source consist of `slabs` equal parts. `move` makes a part from those of the sources."""

    def make_slab(number: int) -> Bytes:
        sizes = [source.size_bytes // slabs for source in sources]
        return move(*(s.file.read(s.offset + number * size, size) for s, size in zip(sources, sizes, strict=True)))

    slab_bytes = kind.size_bytes(math.prod(shape)) // slabs
    return StoredTensor(kind.name, shape, _Slabs(sources[0].file.path, slab_bytes, make_slab), 0)


def stacked(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Tensors of one type and shape, along a new last dimension."""
    size = parts[0].size_bytes
    source = _Slabs(parts[0].file.path, size, lambda number: parts[number].file.read(parts[number].offset, size))
    return replace(parts[0], shape=(*parts[0].shape, len(parts)), file=source, offset=0)


def from_groups(
    source: StoredTensor, shape: tuple[int, ...], groups: int, *runs: slice, slabs: int = 1
) -> StoredTensor:
    """`source` is `groups` equal groups of rows of shape[0] values. This takes the first run of each, then the next.

    With `slabs`, it does so within each slab.
    """
    kind = TensorType[source.type_name]

    def move(data: Bytes) -> Bytes:
        rows = data.reshape(groups // slabs, -1, kind.size_bytes(shape[0]))
        return np.concatenate([rows[:, run].ravel() for run in runs])

    return by_slab(kind, shape, slabs, move, source)
