"""A model as the engine wants it, whichever kind of file it came from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.architecture import Architecture
from bonsaiq.models.files import ModelFile, reading
from bonsaiq.protocol.card import ModelCard
from bonsaiq.text.tokenizer import Tokenizer


class TensorType(Enum):
    """Storage formats, as (weights per block, bytes per block, what tells equal sizes apart)."""

    F32 = (1, 4, "")
    F16 = (1, 2, "IEEE")
    BF16 = (1, 2, "brain")
    Q8_0 = (32, 34, "")
    Q6_K = (256, 210, "")
    Q5_K = (256, 176, "")
    Q5_1 = (32, 24, "")
    Q5_0 = (32, 22, "")
    Q4_K = (256, 144, "")
    Q4_1 = (32, 20, "")
    Q4_0 = (32, 18, "linear")
    IQ4_NL = (32, 18, "table")
    IQ4_XS = (256, 136, "")
    MXFP4 = (32, 17, "")
    Q3_K = (256, 110, "")
    Q2_K = (256, 84, "")
    Q2_0 = (64, 18, "")
    # First-generation Q2_0 has the same bytes, and is read as this type.
    PQ2_0 = (128, 34, "")
    PTQ1_0 = (128, 28, "")
    TQ2_0 = (256, 66, "")
    TQ1_0 = (256, 54, "")
    Q1_0 = (128, 18, "")

    def size_bytes(self, weights: int) -> int:
        block_weights, block_bytes, _ = self.value
        return weights // block_weights * block_bytes


class Source(Protocol):
    """A `ModelFile`, or what `rearranged.py` makes of some of its bytes."""

    @property
    def path(self) -> Path: ...

    def read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as its file lists it. Its bytes lie inside the file, but its type may be one that we cannot run."""

    type_name: str
    # Input width first.
    shape: tuple[int, ...]
    file: Source
    offset: int

    @property
    def size_bytes(self) -> int:
        values = math.prod(self.shape)
        return values if self.type_name == "U8" else TensorType[self.type_name].size_bytes(values)


@dataclass(frozen=True)
class Tensor:
    """Where a tensor's bytes lie: `rows` runs of `columns` values. A vector has one row. Experts lie end to end."""

    type: TensorType
    rows: int
    columns: int
    file: Source
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def size_bytes(self) -> int:
        return self.type.size_bytes(self.rows * self.columns)

    def read(self) -> NDArray[np.uint8]:
        with reading(str(self.path)):
            return self.file.read(self.offset, self.size_bytes)


@dataclass(frozen=True)
class Hadamard:
    block_size: int
    # By input width. An identity sign mode gives vectors of ones.
    signs: Mapping[int, NDArray[np.int8]]
    # Tensors whose input is H(s * x). With a tied head, "output.weight" is among them.
    rotated: frozenset[str]
    # Rows of the embedding table are s * H(row).
    rotated_embedding: bool
    # The input of a rotated ssm_out has its value heads grouped by key head.
    grouped_values: bool


@dataclass(frozen=True)
class TowerSpec:
    """What lies around a tower's layers."""

    # In pixels. A square of `merge` patches a side becomes one token.
    patch_size: int
    merge: int
    # The learned positions are a square grid, which is stretched over the patches.
    position_side: int
    # Of red, green and blue, each from 0 to 1.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    # The result of the k-th of these layers, through a merger of its own, is added after the model's layer k.
    deepstack: tuple[int, ...] = ()
    # The model's M-RoPE, as in `Rope`. Without any, an image's tokens have positions as text has.
    sections: tuple[int, ...] = ()

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge


@dataclass(frozen=True)
class Tower:
    """A checked vision tower. Its first projection embeds a patch, and the others are its mergers."""

    architecture: Architecture
    tensors: Mapping[str, Tensor]
    positions: Tensor
    spec: TowerSpec
    files: tuple[ModelFile, ...] = ()


@dataclass(frozen=True)
class Model:
    """A checked model: every tensor that the architecture needs is present, with the right shape."""

    architecture: Architecture
    # By the names of `roles.py`. A tied head has no "output.weight".
    tensors: Mapping[str, Tensor]
    hadamard: Hadamard | None
    card: ModelCard
    # Built from the card. Checking the model needs it, and a large vocabulary takes over a second to build.
    tokenizer: Tokenizer
    # The files that hold the weights. A side MTP file is not among them, since it cannot change a reply.
    files: tuple[ModelFile, ...]
    # With one, the card says how it takes images.
    tower: Tower | None = None
