"""Granite 3 and 4, without Mamba layers: Llama with four scales, and perhaps experts."""

from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import Architecture, DenseFfn
from bonsaiq.models.families.base import Family, Ffn
from bonsaiq.models.families.experts import config_experts, gguf_experts
from bonsaiq.models.fields import Fields


class Granite(Family):
    name = "granite"
    model_types: ClassVar[tuple[str, ...]] = ("granite",)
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


class GraniteMoe(Granite):
    name = "granitemoe"
    model_types: ClassVar[tuple[str, ...]] = ("granitemoe", "granitemoeshared")
    checkpoint_renames: ClassVar = {
        ".block_sparse_moe.": ".mlp.",
        ".mlp.router.layer.": ".mlp.router.",
        ".mlp.input_linear.": ".mlp.experts.gate_up_proj.",
        ".mlp.output_linear.": ".mlp.experts.down_proj.",
    }
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "ffn_gate_inp": "model.layers.{}.mlp.router",
        **dict.fromkeys(("ffn_gate_up", "ffn_gate_up_shexp"), "model.layers.{}.shared_mlp.input_linear"),
        **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "model.layers.{}.shared_mlp.output_linear"),
    }

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        return gguf_experts(keys, shared_width=keys.integer("expert_shared_feed_forward_length", 0, low=0))

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        shared_width = config.integer("shared_intermediate_size", 0, low=0)
        return config_experts(config, "intermediate_size", shared_width=shared_width)


class Granite4(GraniteMoe):
    """Its checkpoints are those of a hybrid whose every layer has attention. A dense one has only the shared expert."""

    name, model_types = "granite", ("granitemoehybrid",)
    layer_types = ("attention", "full_attention")
    config_fixed: ClassVar = {**Family.config_fixed, "position_embedding_type": ("rope",)}

    def from_config(self, config: Fields) -> Architecture:
        a = super().from_config(config)
        # Without these, transformers takes every layer for Mamba, and uses no RoPE.
        config.texts("layer_types")
        config.text("position_embedding_type")
        return a

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        if config.integer("num_local_experts", 0, low=0):
            return super().config_ffn(config, layer)
        return DenseFfn(config.integer("shared_intermediate_size"))


def _scale(fields: Fields, key: str, default: float | None = None) -> float:
    return fields.number(key, default, low=1e-6, high=1e6)


def _scaled(a: Architecture, embedding: float, scores: float | None, residual: float, divisor: float) -> Architecture:
    layers = tuple(
        replace(layer, mixer=replace(attention, score_scale=scores), residual_scale=residual)
        for layer, attention in zip(a.layers, a.attentions, strict=True)
    )
    return replace(a, layers=layers, embedding_scale=embedding, logit_scale=1 / divisor)
