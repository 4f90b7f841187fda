"""Granite 3 and 4, without experts or Mamba layers: Llama with four scales."""

from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import Architecture, DenseFfn
from bonsaiq.models.families.base import Family
from bonsaiq.models.fields import Fields


class Granite(Family):
    name, model_types = "granite", ("granite",)
    gguf_rope_adjacent = True
    gguf_fixed: ClassVar = {
        **{key: accepted for key, accepted in Family.gguf_fixed.items() if key != "attention.scale"},
        "rope.scaling.finetuned": (True,),  # Here false means that there is no RoPE.
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        # 0 stands for no scale.
        embedding, scores, residual = (
            _scale(keys, key) if keys.number(key, 0) else None
            for key in ("embedding_scale", "attention.scale", "residual_scale")
        )
        a = super().from_gguf(keys, vocab_size)
        return _scaled(a, embedding or 1.0, scores, residual or 1.0, _scale(keys, "logit_scale"))

    def from_config(self, config: Fields) -> Architecture:
        keys = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
        return _scaled(super().from_config(config), *(_scale(config, key, 1) for key in keys))


class Granite4(Granite):
    """Its checkpoints are those of a hybrid whose every layer has attention, and only the shared expert."""

    model_types = ("granitemoehybrid",)
    layer_types = ("attention", "full_attention")
    config_fixed: ClassVar = {**Family.config_fixed, "num_local_experts": (0,), "position_embedding_type": ("rope",)}
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "ffn_gate_up": "model.layers.{}.shared_mlp.input_linear",
        "ffn_down": "model.layers.{}.shared_mlp.output_linear",
    }

    def from_config(self, config: Fields) -> Architecture:
        a, ffn = super().from_config(config), DenseFfn(config.integer("shared_intermediate_size"))
        # Without these, transformers takes every layer for Mamba, and uses no RoPE.
        config.texts("layer_types")
        config.text("position_embedding_type")
        return replace(a, layers=tuple(replace(layer, ffn=ffn) for layer in a.layers))


def _scale(fields: Fields, key: str, default: float | None = None) -> float:
    return fields.number(key, default, low=1e-6, high=1e6)


def _scaled(a: Architecture, embedding: float, scores: float | None, residual: float, divisor: float) -> Architecture:
    layers = tuple(
        replace(layer, mixer=replace(attention, score_scale=scores), residual_scale=residual)
        for layer, attention in zip(a.layers, a.attentions, strict=True)
    )
    return replace(a, layers=layers, embedding_scale=embedding, logit_scale=1 / divisor)
