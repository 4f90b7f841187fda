"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini.

LongRoPE has two sets of divisors. transformers changes sets when a sequence passes the original context, and computes
all its keys again. Here a key never depends on what follows it, so the context size chooses, as in llama.cpp. The
divisors are part of the model's identity, so workers that choose differently share neither a queue nor stored prompts.
"""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from bonsaiq.models.architecture import MAX_CONTEXT, Architecture, PairScaling
from bonsaiq.models.families.base import Family, trained_window, with_attention
from bonsaiq.models.fields import Fields
from bonsaiq.models.tensors import Stored, take_tensor
from bonsaiq.protocol.errors import ModelError

_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


class Phi3(Family):
    name, model_types = "phi3", ("phi3",)
    partial_rope = 1.0
    factors_key = "long_factor"
    gguf_fixed: ClassVar = {"attention.causal": (True,), "attention.scale": (0,)}
    config_defaults: ClassVar = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    gguf_names: ClassVar = {"ffn_gate_up": "blk.{}.ffn_up", "rope_freqs": "rope_factors_long"}
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "attn_qkv": "model.layers.{}.self_attn.qkv_proj",
        "ffn_gate_up": "model.layers.{}.mlp.gate_up_proj",
    }

    def within(self, ctx_size: int, settings: Fields) -> Family:
        key = "rope.scaling.original_context_length"
        original = settings.integer(key, high=MAX_CONTEXT) if key in settings else _original_context(settings)
        return ShortPhi3() if ctx_size <= original else self

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys.changed({"rope.scaling.attn_factor": None}), vocab_size)
        a = with_attention(a, window=trained_window(keys, "attention.sliding_window", "context_length"))
        if "rope.scaling.attn_factor" not in keys:
            return a
        keys.only("rope.scaling.factor", 0, 1)
        return _long(a, PairScaling((), keys.number("rope.scaling.attn_factor", low=0.1, high=100)))

    def gguf_tensors(self, a: Architecture, stored: Stored) -> tuple[Architecture, Stored]:
        if isinstance(a.attentions[0].rope.scaling, PairScaling) and _LONG not in stored:
            raise ModelError(f"tensor {_LONG} is missing")
        return a, {name: tensor for name, tensor in stored.items() if name != _SHORT}

    def from_config(self, config: Fields) -> Architecture:
        key = _rope_key(config)
        rope = config.section(key)
        # Early configs have other names for it.
        is_long = rope.text("rope_type", rope.text("type", "")) in ("longrope", "su", "yarn")
        usual = config.changed({key: config.get(key) | {"rope_type": "default"}}) if is_long else config
        a = with_attention(super().from_config(usual), window=trained_window(config))
        return _long(a, PairScaling(_divisors(a, rope, self.factors_key), _magnitude(config, rope))) if is_long else a


class ShortPhi3(Phi3):
    """For a context within the original one."""

    factors_key = "short_factor"

    def gguf_tensors(self, a: Architecture, stored: Stored) -> tuple[Architecture, Stored]:
        rope = a.attentions[0].rope
        if not isinstance(rope.scaling, PairScaling):
            return super().gguf_tensors(a, stored)
        stored = {name: tensor for name, tensor in stored.items() if name != _LONG}
        short = take_tensor(stored, _SHORT, (rope.dimensions // 2,), ("F32",))
        factors = Fields({_SHORT: short.file.read(short.offset, short.size_bytes).view(np.float32)})
        return _long(a, replace(rope.scaling, divisors=_divisors(a, factors, _SHORT))), stored


def _rope_key(config: Fields) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _original_context(config: Fields) -> int:
    key = "original_max_position_embeddings"
    return config.integer(key, config.section(_rope_key(config)).get(key, 4096), low=2, high=MAX_CONTEXT)


def _divisors(a: Architecture, fields: Fields, key: str) -> tuple[float, ...]:
    pairs = a.attentions[0].rope.dimensions // 2
    return tuple(each.number(key, low=1e-6, high=1e6) for each in fields.each(key, pairs))


def _magnitude(config: Fields, rope: Fields) -> float:
    original = _original_context(config)
    factor = rope.number("factor", config.integer("max_position_embeddings", high=MAX_CONTEXT) / original)
    # Rounded, since the last bit of a logarithm varies with the C library.
    usual = round(math.sqrt(1 + math.log(max(factor, 1), original)), 7)
    return rope.number("attention_factor", usual, low=0.1, high=100)


def _long(a: Architecture, scaling: PairScaling) -> Architecture:
    return with_attention(a, rope=replace(a.attentions[0].rope, scaling=scaling))
