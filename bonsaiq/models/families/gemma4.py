"""Gemma 4. The small models share KV and embed a token anew for each layer, and the 26B has experts beside its FFN."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from bonsaiq.models.architecture import Architecture, DenseFfn, Experts, PairScaling
from bonsaiq.models.families.base import Ffn, with_mixers
from bonsaiq.models.families.experts import gguf_experts
from bonsaiq.models.families.gemma import Gemma
from bonsaiq.models.fields import Fields
from bonsaiq.models.tensors import Stored
from bonsaiq.protocol.errors import ModelError

_FORM: dict[str, Any] = {"activation": "gelu_tanh", "own_norms": True}
_LAYER_NAMES = {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
# So large a divisor leaves a pair unturned. GGUF's rope_freqs has the same.
_UNTURNED = 1e30


class Gemma4(Gemma):
    name = "gemma4"
    model_types: ClassVar[tuple[str, ...]] = ("gemma4", "gemma4_text")
    config_defaults: ClassVar = {
        **Gemma.config_defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    gguf_names: ClassVar = {f"ffn_{part}_shexp": "blk.{}.ffn_" + part for part in ("gate", "up", "down")}
    checkpoint_names: ClassVar = {
        **Gemma.checkpoint_names,
        **{role: "model.layers.{}." + name for role, name in _LAYER_NAMES.items()},
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys, vocab_size)
        return _gemma4(a, keys, "attention.shared_kv_layers", "embedding_length_per_layer_input")

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        dense = super().gguf_ffn(keys, layer)
        return (
            gguf_experts(keys, **_FORM, shared_width=dense.width) if keys.integer("expert_count", 0, low=0) else dense
        )

    def gguf_tensors(self, a: Architecture, stored: Stored) -> tuple[Architecture, Stored]:
        if "rope_freqs.weight" not in stored:
            raise ModelError("tensor rope_freqs.weight is missing")
        a, stored = super().gguf_tensors(a, _without_unused(a, stored, r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight"))
        # No key says so.
        lacks_values = [f"blk.{number}.attn_v.weight" not in stored for number in range(len(a.layers))]
        return _values_from_keys(a, lacks_values), stored

    def from_config(self, config: Fields) -> Architecture:
        a = _gemma4(super().from_config(config), config, "num_kv_shared_layers", "hidden_size_per_layer_input")
        a = _values_from_keys(a, [config.flag("attention_k_eq_v", False)] * len(a.layers))
        rope = config.section("rope_parameters").section("full_attention")
        rope.only("rope_type", "proportional")
        rope.only("factor", 1)
        share, mixers = rope.number("partial_rotary_factor", 1 if "rope_type" in rope else 0.25, high=1), []
        for each in a.attentions:
            turned = int(share * each.head_size / 2)
            scaling = PairScaling((1.0,) * turned + (_UNTURNED,) * (each.head_size // 2 - turned))
            mixers.append(each if each.window else replace(each, rope=replace(each.rope, scaling=scaling)))
        return with_mixers(a, mixers)

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        first_sharing = config.integer("num_hidden_layers") - config.integer("num_kv_shared_layers", 0, low=0)
        is_double = config.flag("use_double_wide_mlp", False) and layer >= first_sharing
        width = config.integer("intermediate_size") * (2 if is_double else 1)
        if not config.flag("enable_moe_block", False):
            return DenseFfn(width, "gelu_tanh")
        expert_width = config.integer("moe_intermediate_size", config.get("expert_intermediate_size"))
        count, used = config.integer("num_experts"), config.integer("top_k_experts")
        return Experts(count, used, expert_width, **_FORM, shared_width=width)

    def global_settings(self, config: Fields) -> Fields:
        base = config.section("rope_parameters").section("full_attention").get("rope_theta", 1e6)
        return config.changed({"rope_parameters": {"rope_theta": base}, **_global_heads(config)})

    def checkpoint_tensors(self, a: Architecture, stored: Stored) -> Stored:
        unused = r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.weight"
        return _without_unused(a, super().checkpoint_tensors(a, stored), unused)


class Gemma4Unified(Gemma4):
    """The 12B, which has no towers. Its text model has neither experts nor embeddings by layer."""

    model_types = ("gemma4_unified", "gemma4_unified_text")
    config_defaults: ClassVar = {
        **Gemma4.config_defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _global_heads(config: Fields) -> dict[str, Any]:
    """transformers once had two keys for these, and then repeated them for each global layer."""
    if "per_layer_config" not in config:
        heads = {"head_dim": config.integer("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            heads["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        return heads
    by_layer = config.section("per_layer_config")
    first, *others = [by_layer.get(key) for key in config.get("per_layer_config")] or [{}]
    if (
        not isinstance(first, dict)
        or first.keys() - {"head_dim", "num_key_value_heads"}
        or others != [first] * len(others)
    ):
        raise ModelError("per_layer_config may only give all global layers one head_dim and num_key_value_heads")
    return first


def _gemma4(a: Architecture, fields: Fields, sharing_key: str, input_width_key: str) -> Architecture:
    first_sharing = len(a.layers) - fields.integer(sharing_key, 0, low=0, high=len(a.layers) - 1)
    if {each.window for each in a.attentions} != {each.window for each in a.attentions[:first_sharing]}:
        raise ModelError(f"{fields.prefix}{sharing_key} leaves a kind of layer with no KV to share")
    mixers = [
        replace(each, score_scale=1.0, value_norm=True, shares_kv=number >= first_sharing)
        for number, each in enumerate(a.attentions)
    ]
    layers = tuple(replace(layer, scaled_output=True) for layer in with_mixers(a, mixers).layers)
    return replace(a, layers=layers, layer_input_width=fields.integer(input_width_key, 0, low=0))


def _values_from_keys(a: Architecture, flags: list[bool]) -> Architecture:
    """Only a global layer with keys of its own can do without a value matrix."""
    pairs = zip(a.attentions, flags, strict=True)
    return with_mixers(a, (replace(m, values_from_keys=flag and not m.window and not m.shares_kv) for m, flag in pairs))


def _without_unused(a: Architecture, stored: Stored, kv_pattern: str) -> Stored:
    """Published files have keys' and values' weights even for the layers that share another's."""
    sharing = {str(number) for number, each in enumerate(a.attentions) if each.shares_kv}
    matches = {name: re.fullmatch(kv_pattern, name) for name in stored}
    return {name: stored[name] for name, match in matches.items() if not match or match[1] not in sharing}
