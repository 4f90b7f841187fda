"""Mistral, Mixtral and Ministral 3. The first two convert to Llama's GGUF files, which state no window."""

from dataclasses import replace
from typing import Any, ClassVar

from bonsaiq.models.architecture import MAX_CONTEXT, Architecture, Yarn
from bonsaiq.models.families.base import Family, Ffn, trained_window, with_attention
from bonsaiq.models.families.experts import config_experts
from bonsaiq.models.families.llama import Llama
from bonsaiq.models.families.rope import yarn_magnitude
from bonsaiq.models.fields import Fields


class Mistral(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("mistral",)
    config_fixed: ClassVar = dict(Family.config_fixed)
    config_defaults: ClassVar[dict[str, Any]] = {"sliding_window": 4096, "max_position_embeddings": 131072}

    def from_config(self, config: Fields) -> Architecture:
        return with_attention(super().from_config(config), window=trained_window(config))


class Mixtral(Mistral):
    model_types = ("mixtral",)
    config_defaults: ClassVar = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072}
    checkpoint_renames: ClassVar = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        return config_experts(config, "intermediate_size")


class Mistral3(Mistral):
    """A `mistral3` checkpoint is a tower around Ministral 3, or around Mistral, which lacks the settings read here."""

    name, model_types = "mistral3", ("mistral3", "ministral3")
    config_defaults: ClassVar = {"rms_norm_eps": 1e-5}

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys.changed({"rope.scaling.yarn_log_multiplier": None}), vocab_size)
        a = _damped(a, 1.0, keys.number("rope.scaling.yarn_log_multiplier", 0, high=100))
        return _growing(a, keys.number("attention.temperature_scale", 0), keys, "rope.scaling.original_context_length")

    def from_config(self, config: Fields) -> Architecture:
        config.only("model_type", "mistral", "ministral3")
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.section(key)
        usual = {name: value for name, value in config.get(key, {}).items() if not name.startswith("mscale")}
        a = super().from_config(config.changed({key: usual}))
        a = _damped(a, rope.number("mscale", 0, high=100), rope.number("mscale_all_dim", 0, high=100))
        return _growing(a, rope.number("llama_4_scaling_beta", 0), rope, "original_max_position_embeddings")


def _damped(a: Architecture, mscale: float, mscale_all_dim: float) -> Architecture:
    """Given both, YaRN's magnitude is the ratio of two."""
    rope = a.attentions[0].rope
    if not (mscale and mscale_all_dim and isinstance(yarn := rope.scaling, Yarn)):
        return a
    magnitude = yarn_magnitude(yarn.factor, mscale) / yarn_magnitude(yarn.factor, mscale_all_dim)
    return with_attention(a, rope=replace(rope, scaling=replace(yarn, magnitude=magnitude)))


def _growing(a: Architecture, growth: float, fields: Fields, period_key: str) -> Architecture:
    if not growth:
        return a
    return with_attention(a, query_growth=growth, growth_period=fields.integer(period_key, high=MAX_CONTEXT))
