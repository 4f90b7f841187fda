"""gpt-oss: experts, biases everywhere, attention sinks, and a window on every other layer."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from bonsaiq.models.architecture import Architecture, Experts
from bonsaiq.models.description import StoredTensor, TensorType
from bonsaiq.models.families.base import SLIDING, Family, Ffn, config_sliding, gguf_sliding, with_mixers
from bonsaiq.models.families.experts import config_experts, gguf_experts
from bonsaiq.models.fields import Fields
from bonsaiq.models.rearranged import Bytes, by_slab
from bonsaiq.models.tensors import FLOATS, Stored, add_part, take_tensor

_FORM = {"activation": "clamped_swiglu", "bias": True}
# In a checkpoint, the experts' even rows are the gate's and the odd ones are up's.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class GptOss(Family):
    name, model_types = "gpt-oss", ("gpt_oss",)
    bias = True
    layer_types = ("full_attention", SLIDING)
    quantisations = ("mxfp4",)
    gguf_fixed: ClassVar = {"attention.causal": (True,), "attention.scale": (0,)}
    config_fixed: ClassVar = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
    config_defaults: ClassVar = {"rms_norm_eps": 1e-5, "rope_theta": 150000, "head_dim": 64, "sliding_window": 128}
    gguf_names: ClassVar = {"ffn_norm": "blk.{}.post_attention_norm"}
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "attn_sinks.weight": "model.layers.{}.self_attn.sinks",
        "ffn_gate_inp": "model.layers.{}.mlp.router",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        # Early files lack the key, and no published model rounds the ramp's ends.
        a = super().from_gguf(keys.with_defaults({"rope.scaling.yarn_truncate": False}), vocab_size)
        return _sliding(a, gguf_sliding(keys, 2, len(a.layers)), keys.integer("attention.sliding_window"))

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        return gguf_experts(keys, **_FORM)

    def from_config(self, config: Fields) -> Architecture:
        a = super().from_config(config)
        return _sliding(a, config_sliding(config, 2, len(a.layers)), config.integer("sliding_window"))

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        return config_experts(config, "intermediate_size", **_FORM)

    def checkpoint_tensors(self, a: Architecture, stored: Stored) -> Stored:
        stored, parts = dict(stored), {}
        for number, layer in enumerate(a.layers):
            e = layer.ffn
            assert isinstance(e, Experts)
            prefix = f"model.layers.{number}.mlp.experts."
            for whole, names in _PARTS.items():
                inputs, outputs = (e.width, a.width) if whole == "down_proj" else (a.width, e.width)
                shape, step = (inputs, outputs, e.count), len(names)
                matrices = _matrices(stored, prefix + whole, shape, step)
                biases = take_tensor(stored, f"{prefix}{whole}_bias", (outputs * step, e.count), FLOATS)
                for first, name in enumerate(names):
                    parts[f"{prefix}{name}.weight"] = matrices[first]
                    parts[f"{prefix}{name}.bias"] = _outputs(biases, shape[1:], slice(first, None, step))
        return add_part(stored, parts)


def _sliding(a: Architecture, slides: list[bool], window: int) -> Architecture:
    pairs = zip(a.attentions, slides, strict=True)
    return with_mixers(a, (replace(each, window=window * flag, sinks=True, output_bias=True) for each, flag in pairs))


def _matrices(stored: Stored, name: str, shape: tuple[int, int, int], step: int) -> list[StoredTensor]:
    """The `step` tensors of this shape whose rows take turns in `name`."""
    (inputs, outputs, count), turns = shape, [slice(first, None, step) for first in range(step)]
    if name in stored:  # Not quantised, and then transposed.
        source = take_tensor(stored, name, (outputs * step, inputs, count), FLOATS)
        return [_outputs(source, shape, turn) for turn in turns]
    blocks = take_tensor(stored, name + "_blocks", (16, inputs // 32, outputs * step, count), ("U8",))
    scales = take_tensor(stored, name + "_scales", (inputs // 32, outputs * step, count), ("U8",))
    return [by_slab(TensorType.MXFP4, shape, count, partial(_repacked, inputs, t), blocks, scales) for t in turns]


def _outputs(source: StoredTensor, shape: tuple[int, ...], turn: slice) -> StoredTensor:
    """From floats whose first dimension is the output."""
    kind = TensorType[source.type_name]

    def move(data: Bytes) -> Bytes:
        values = data.view(f"u{kind.size_bytes(1)}").reshape(-1, source.shape[0])
        return np.ascontiguousarray(values[:, turn].T).view(np.uint8)

    return by_slab(kind, shape, shape[-1], move, source)


def _repacked(inputs: int, turn: slice, blocks: Bytes, scales: Bytes) -> Bytes:
    """A checkpoint's byte j holds the codes 2j and 2j + 1. GGUF's holds j and j + 16, and follows the scale."""
    pairs = blocks.reshape(-1, inputs // 32, 16)[turn]
    low, high = pairs[..., :8], pairs[..., 8:]
    packed = np.empty((*pairs.shape[:2], 17), np.uint8)
    packed[..., 0] = scales.reshape(-1, inputs // 32)[turn]
    packed[..., 1::2], packed[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
    return packed
