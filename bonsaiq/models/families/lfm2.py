"""LFM2 and LFM2.5, with or without experts. Most layers are short convolutions."""

from collections.abc import Iterable
from typing import Any, ClassVar

from bonsaiq.models.architecture import MAX_LAYERS, Architecture, DenseFfn, ShortConv
from bonsaiq.models.families.base import Family, Ffn, with_mixers
from bonsaiq.models.families.experts import config_experts, gguf_experts
from bonsaiq.models.fields import Fields

_ROUTER = {"sigmoid": True, "sum_epsilon": 1e-6}


class Lfm2(Family):
    name, model_types = "lfm2", ("lfm2",)
    qk_norm = True
    layer_types = ("full_attention", "conv")
    config_fixed: ClassVar = {**Family.config_fixed, "conv_bias": (False,)}
    config_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 1e6, "norm_eps": 1e-5}
    # Nothing norms the embedding: this is the last norm.
    gguf_names: ClassVar = {"output_norm": "token_embd_norm"}
    checkpoint_renames: ClassVar = {
        ".feed_forward.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "output_norm": "model.embedding_norm",
        "attn_norm": "model.layers.{}.operator_norm",
        **{f"attn_{part}_norm": f"model.layers.{{}}.self_attn.{part}_layernorm" for part in "qk"},
        "attn_output": "model.layers.{}.self_attn.out_proj",
        **{f"shortconv.{part}": "model.layers.{}.conv." + part for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "model.layers.{}.ffn_norm",
        "exp_probs_b.bias": "model.layers.{}.mlp.expert_bias",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        key, layers = "attention.head_count_kv", self.mtp_layers(keys).stop
        kv_heads = [each.integer(key, low=0) for each in keys.each(key, layers)]  # 0 marks a convolution
        a = super().from_gguf(keys.changed({key: [count or 1 for count in kv_heads]}), vocab_size)
        return _hybrid(a, map(bool, kv_heads), keys.integer("shortconv.l_cache"))

    def settings(self, config: Fields) -> Fields:
        settings = super().settings(config)
        return settings.changed(
            {
                "rms_norm_eps": settings.number("norm_eps", low=1e-30, high=1),
                "tie_word_embeddings": settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True)),
                "head_dim": settings.integer("hidden_size") // settings.integer("num_attention_heads"),
            }
        )

    def from_config(self, config: Fields) -> Architecture:
        a, layers = super().from_config(config), range(config.integer("num_hidden_layers", high=MAX_LAYERS))
        listed = config.integers("full_attn_idxs", list(layers))
        attends = [kind != "conv" for kind in config.texts("layer_types", [])] or [each in listed for each in layers]
        return _hybrid(a, attends, config.integer("conv_L_cache", 3))

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        width = config.integer("block_ff_dim", config.get("intermediate_size"))
        if not config.flag("block_auto_adjust_ff_dim", True):
            return DenseFfn(width)
        step = config.integer("block_multiple_of", 256)
        width = int(config.number("block_ffn_dim_multiplier", 1, low=0.01, high=100) * (2 * width // 3))
        return DenseFfn(-(-width // step) * step)


class Lfm2Moe(Lfm2):
    name, model_types = "lfm2moe", ("lfm2_moe",)

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        if layer < keys.integer("leading_dense_block_count", 0, low=0):
            return DenseFfn(keys.integer("feed_forward_length"))
        scale = keys.number("expert_weights_scale", 0, high=1e3) or 1.0
        return gguf_experts(keys, **_ROUTER, choice_bias=True, weight_scale=scale)

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        if layer < config.integer("num_dense_layers", 2, low=0):
            return DenseFfn(config.integer("intermediate_size"))
        return config_experts(
            config,
            "moe_intermediate_size",
            **_ROUTER,
            choice_bias=config.flag("use_expert_bias", True),
            normalised=config.flag("norm_topk_prob", True),
            weight_scale=config.number("routed_scaling_factor", 1, low=1e-3, high=1e3),
        )


def _hybrid(a: Architecture, attends: Iterable[bool], taps: int) -> Architecture:
    pairs = zip(a.attentions, attends, strict=True)
    return with_mixers(a, (attention if flag else ShortConv(taps) for attention, flag in pairs))
