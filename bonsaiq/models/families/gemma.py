"""What Gemma 3 and 4 share: norms around each branch, GELU, and on most layers a window and a RoPE of their own."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from bonsaiq.models.architecture import MAX_LAYERS, Architecture, DenseFfn, LayerSpec
from bonsaiq.models.families.base import SLIDING, Family, Ffn, config_sliding, gguf_sliding, with_attention
from bonsaiq.models.fields import Fields
from bonsaiq.protocol.errors import ModelError

_SLIDING_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")


class Gemma(Family):
    """The settings are read twice, as if all layers were global and as if all slid."""

    qk_norm = True
    layer_types = ("full_attention", SLIDING)
    gguf_fixed: ClassVar = {"attention.causal": (True,), "attention.scale": (0,), "attn_logit_softcapping": (0,)}
    config_fixed: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False, "vision"),
    }
    # A checkpoint with a tower leaves out every setting that has its default.
    config_defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    checkpoint_names: ClassVar = {
        **Family.checkpoint_names,
        "post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
        "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        # Ollama's files have other keys for RoPE, and leave out its scaling.
        if "rope.freq_base" not in keys:
            raise ModelError(f"{keys.prefix}rope.freq_base is missing, as in Ollama's files; fetch one for llama.cpp")
        own = {key: keys.get(key + "_swa", keys.get(key)) for key in _SLIDING_KEYS}
        own |= {"rope.freq_base": keys.number("rope.freq_base_swa", 10000, low=2), "rope.scaling.type": "none"}
        full, sliding = super().from_gguf(keys, vocab_size), super().from_gguf(keys.changed(own), vocab_size)
        window = keys.integer("attention.sliding_window", 0, low=0)
        slides = gguf_sliding(keys, 6 if window else 1, len(full.layers))
        return _joined(full, sliding, slides, window, keys)

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        key, layers = "feed_forward_length", self.mtp_layers(keys).stop
        return DenseFfn(keys.each(key, layers)[layer].integer(key), "gelu_tanh")

    def from_config(self, config: Fields) -> Architecture:
        layers = config.integer("num_hidden_layers", high=MAX_LAYERS)
        full, sliding = map(super().from_config, (self.global_settings(config), _sliding_settings(config)))
        slides = config_sliding(config, config.integer("sliding_window_pattern", 6), layers)
        return _joined(full, sliding, slides, config.integer("sliding_window"), config)

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        return DenseFfn(config.integer("intermediate_size"), "gelu_tanh")

    def global_settings(self, config: Fields) -> Fields:
        rope = config.section("rope_parameters").get("full_attention")
        return config.changed({"rope_parameters": rope}).with_defaults({"rope_theta": 1e6})


def _sliding_settings(config: Fields) -> Fields:
    rope, base = config.section("rope_parameters").get(SLIDING), config.number("rope_local_base_freq", 10000, low=2)
    return config.changed({"rope_parameters": rope, "rope_scaling": None, "rope_theta": base})


def _joined(full: Architecture, sliding: Architecture, slides: list[bool], window: int, fields: Fields) -> Architecture:
    rope = replace(sliding.attentions[0].rope, ignores_rope_freqs=True)
    sliding = with_attention(sliding, window=window, rope=rope)
    layers: list[LayerSpec] = [(sliding if flag else full).layers[number] for number, flag in enumerate(slides)]
    return replace(
        full,
        layers=tuple(replace(layer, norm_place="around") for layer in layers),
        embedding_scale=math.sqrt(full.width),
        logit_cap=fields.number("final_logit_softcapping", 0, high=1e6),
    )
