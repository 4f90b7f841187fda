"""Qwen3.5 and Ternary Bonsai 2. Most layers are DeltaNet, and an MTP head may follow."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import Architecture, DeltaNet, Norm
from bonsaiq.models.families.base import Family, all_but_every
from bonsaiq.models.fields import Fields
from bonsaiq.protocol.errors import ModelError

_DELTA_NET_NAMES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_conv1d": "conv1d",
    "ssm_a_log": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


class Qwen35(Family):
    name = "qwen35"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    gated = qk_norm = may_have_draft_head = True
    partial_rope = 0.25
    layer_types = ("full_attention", "linear_attention")
    gguf_names: ClassVar = {"ffn_norm": "blk.{}.post_attention_norm"}
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        **{role: "model.layers.{}.linear_attn." + name for role, name in _DELTA_NET_NAMES.items()},
        "nextn.eh_proj": "mtp.fc",
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.shared_head_norm": "mtp.norm",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys, vocab_size)
        recurrent, layers = _by_interval(keys, a), len(a.layers)
        if (key := "attention.recurrent_layers") in keys:
            flags = keys.array(key, "biu")
            if len(flags) not in (layers, self.mtp_layers(keys).stop):
                raise ModelError(f"{keys.prefix}{key} has {len(flags)} entries for {layers} layers")
            recurrent = flags[:layers].tolist()
        delta_net = DeltaNet(
            key_heads=keys.integer("ssm.group_count"),
            value_heads=keys.integer("ssm.time_step_rank"),
            head_size=keys.integer("ssm.state_size"),
            conv_kernel=keys.integer("ssm.conv_kernel", low=2, high=8),
        )
        keys.only("ssm.inner_size", delta_net.value_heads * delta_net.head_size)
        return _hybrid(a, recurrent, delta_net, a.output_norm)

    def from_config(self, config: Fields) -> Architecture:
        a = super().from_config(config)
        recurrent = [kind == "linear_attention" for kind in config.texts("layer_types", [])] or _by_interval(config, a)
        delta_net = DeltaNet(
            key_heads=config.integer("linear_num_key_heads"),
            value_heads=config.integer("linear_num_value_heads"),
            head_size=config.integer("linear_key_head_dim"),
            conv_kernel=config.integer("linear_conv_kernel_dim", low=2, high=8),
            grouped_heads=True,
        )
        config.only("linear_value_head_dim", delta_net.head_size)
        # A checkpoint leaves 1 out of its norms' weights. The converter adds it.
        return _hybrid(a, recurrent, delta_net, replace(a.output_norm, offset=1.0))

    def checkpoint_name(self, a: Architecture, name: str) -> str:
        return super().checkpoint_name(a, name).replace(f"model.layers.{len(a.layers)}.", "mtp.layers.0.")


def _by_interval(fields: Fields, a: Architecture) -> list[bool]:
    return all_but_every(fields.integer("full_attention_interval", 4), len(a.layers))


def _hybrid(a: Architecture, recurrent: Iterable[bool], delta_net: DeltaNet, norm: Norm) -> Architecture:
    pairs = zip(a.layers, recurrent, strict=True)
    layers = tuple(replace(layer, mixer=delta_net if flag else layer.mixer, norm=norm) for layer, flag in pairs)
    return replace(a, layers=layers, output_norm=norm)
