"""What the towers share: a vision transformer over square patches, whose neighbours are merged into tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from bonsaiq.models.architecture import Architecture, Attention, DenseFfn, LayerSpec, Norm, Projection, Rope
from bonsaiq.models.description import Model, StoredTensor, Tensor, TensorType, Tower, TowerSpec
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.roles import split_name, tensor_shapes
from bonsaiq.models.tensors import select_tensors
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.images import ImageRules

# Stored names by role, without their suffixes. {} stands for the layer's number.
Names = Mapping[str, str]

PATCHES, POSITIONS = "projection.0", "position_embd"
GGUF_NAMES: Names = {
    PATCHES: "v.patch_embd",
    POSITIONS: "v.position_embd",
    "output_norm": "v.post_ln",
    "attn_norm": "v.blk.{}.ln1",
    "ffn_norm": "v.blk.{}.ln2",
    "attn_output": "v.blk.{}.attn_out",
    **{role: "v.blk.{}." + role for role in ("attn_qkv", "attn_q", "attn_k", "attn_v", "ffn_up", "ffn_down")},
}


@dataclass(frozen=True)
class Settings:
    """What either kind of file says of a tower."""

    layers: int
    width: int
    heads: int
    ffn_width: int
    epsilon: float
    spec: TowerSpec
    # A video's frames that one patch spans. A still image fills them all.
    frames: int = 1
    # The least area that an image is stretched to, or for tiles its longer side.
    pixels: int = 0


class TowerFamily(ABC):
    projector_type: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # The families of language models that it may belong to, and the control tokens that they then have.
    languages: ClassVar[tuple[str, ...]]
    markers: ClassVar[tuple[str, ...]]
    checkpoint_prefixes: ClassVar[tuple[str, ...]]

    @abstractmethod
    def from_gguf(self, keys: Fields, common: Settings) -> Settings:
        """`keys` are those under clip.vision."""

    @abstractmethod
    def from_config(self, config: Fields, preprocessor: Fields) -> Settings: ...

    @abstractmethod
    def rope(self, head_size: int) -> Rope: ...

    @abstractmethod
    def mergers(self, settings: Settings, model_width: int) -> list[Projection]:
        """The last layer's merger, and then one of as many projections for each deepstack layer."""

    @abstractmethod
    def names(self, settings: Settings, *, in_gguf: bool) -> Names: ...

    @abstractmethod
    def rules(self, settings: Settings, token: int, max_tokens: int) -> ImageRules:
        """`token` is the first marker's."""

    def sections(self, language: Fields, *, in_gguf: bool) -> tuple[int, ...]:
        """M-RoPE's, from the language model's settings."""
        return ()

    def suits(self, model: Model) -> bool:
        tokenizer = model.tokenizer
        has_markers = all(tokenizer.token_id(marker) in tokenizer.control_tokens for marker in self.markers)
        return has_markers and model.architecture.family in self.languages

    def tower(self, settings: Settings, stored: Mapping[str, StoredTensor], width: int, *, in_gguf: bool) -> Tower:
        """`width` is the language model's."""
        a, names, spec = self._architecture(settings, width), self.names(settings, in_gguf=in_gguf), settings.spec

        def stored_name(name: str) -> str:
            layer, role = split_name(name)
            stem, _, suffix = role.rpartition(".")
            return f"{names[stem].format(layer)}.{suffix}" if stem in names else name

        rest, shapes = dict(stored), tensor_shapes(a)
        del shapes[f"{PATCHES}.weight"]
        kernel = _patch_kernel(rest, stored_name(f"{PATCHES}.weight"), settings, in_gguf=in_gguf)
        positions = _floats(rest, stored_name(f"{POSITIONS}.weight"), (settings.width, spec.position_side**2))
        tensors = select_tensors(shapes, rest, stored_name) | {f"{PATCHES}.weight": kernel}
        return Tower(a, tensors, positions, spec)

    def _architecture(self, settings: Settings, model_width: int) -> Architecture:
        width, heads = settings.width, settings.heads
        if width % heads:
            raise ModelError(f"its width of {width} cannot be shared evenly among {heads} heads")
        if settings.layers - 1 in settings.spec.deepstack:
            raise ModelError("deepstack from the tower's last layer is not supported")
        size, norm = width // heads, Norm(settings.epsilon, centred=True)
        attention = Attention(heads, heads, size, self.rope(size), bias=True, output_bias=True, both_ways=True)
        layer = LayerSpec(attention, DenseFfn(settings.ffn_width, "gelu_tanh", ungated=True, bias=True), norm)
        patches = Projection(3 * settings.spec.patch_size**2, width, bias=True)
        projections = (patches, *self.mergers(settings, model_width))
        a = Architecture(self.projector_type, width, 0, (layer,) * settings.layers, norm, projections=projections)
        a.check()
        return a


def colours(fields: Fields, key: str, *, low: float) -> tuple[float, ...]:
    """A value for each of red, green and blue, as float32 has it, so that both kinds of file agree."""
    value = fields.get(key, [0.5] * 3)
    values = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(values, list) or len(values) != 3:
        raise ModelError(f"{fields.prefix}{key} is {shown(value)}, but must be three numbers")
    return tuple(float(np.float32(Fields({key: each}).number(key, low=low, high=1))) for each in values)


def whole_numbers(fields: Fields, key: str, default: list[int] | None, high: int) -> tuple[int, ...]:
    value = fields.get(key, default)
    values = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(values, list) or not all(isinstance(each, int) and 0 <= each <= high for each in values):
        raise ModelError(f"{fields.prefix}{key} is {shown(value)}, but must be a list of whole numbers up to {high}")
    return tuple(map(int, values))


def as_floats(tensor: Tensor) -> NDArray[np.float32]:
    """Of an F32, F16 or BF16 tensor, as rows."""
    data = tensor.read()
    if tensor.type is TensorType.BF16:
        data = (data.view("<u2").astype("<u4") << 16).view(np.uint8)
    values = data.view("<f2" if tensor.type is TensorType.F16 else "<f4")
    return values.astype(np.float32).reshape(tensor.rows, tensor.columns)


@dataclass(frozen=True)
class _FrameSum(Tensor):
    """The frames' kernels all meet the same pixels, so their sum serves."""

    parts: tuple[Tensor, ...] = ()

    def read(self) -> NDArray[np.uint8]:
        total = np.zeros((self.rows, 3, self.columns // 3), np.float32)
        for part in self.parts:
            for frame in as_floats(part).reshape(self.rows, 3, -1, self.columns // 3).transpose(2, 0, 1, 3):
                total += frame
        return total.reshape(-1).view(np.uint8)


def _patch_kernel(stored: dict[str, StoredTensor], name: str, settings: Settings, *, in_gguf: bool) -> Tensor:
    side, frames, width = settings.spec.patch_size, settings.frames, settings.width
    if in_gguf or frames == 1:
        names = [name, *(f"{name}.{frame}" for frame in range(1, frames))]
        parts = tuple(_floats(stored, each, (side, side, 3, width)) for each in names)
    else:
        parts = (_floats(stored, name, (side, side, frames, 3, width)),)
    return _FrameSum(TensorType.F32, width, 3 * side**2, parts[0].file, parts[0].offset, parts=parts)


def _floats(stored: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> Tensor:
    """Takes it out of `stored`."""
    if (found := stored.pop(name, None)) is None:
        raise ModelError(f"tensor {name} is missing")
    if found.shape != shape:
        raise ModelError(f"tensor {name} has shape {list(found.shape)}, but the settings call for {list(shape)}")
    if found.type_name not in ("F32", "F16", "BF16"):
        raise ModelError(f"tensor {name} has type {found.type_name}; supported are F32, F16, BF16")
    return Tensor(TensorType[found.type_name], shape[-1], math.prod(shape[:-1]), found.file, found.offset)
