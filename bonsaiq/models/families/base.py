"""What most decoders share. A family overrides the parts in which it differs."""

from collections.abc import Mapping
from typing import ClassVar

from bonsaiq.models.architecture import (
    MAX_CONTEXT,
    MAX_LAYERS,
    MAX_VOCAB,
    Architecture,
    Attention,
    DenseFfn,
    LayerSpec,
    Norm,
)
from bonsaiq.models.families.rope import config_rope, gguf_rope
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.roles import split_name
from bonsaiq.protocol.errors import ModelError

Accepted = Mapping[str, tuple[object, ...]]
Names = Mapping[str, str]

# By general.architecture in a GGUF file, and by model_type in a config.json. Each subclass of `Family` enters itself.
FAMILIES: dict[str, "Family"] = {}
MODEL_TYPES: dict[str, "Family"] = {}


class Family:
    # Several kinds of checkpoint may convert to one GGUF architecture, which the first class of that name reads.
    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # How the names in a config's `architectures` may end.
    classes: ClassVar[tuple[str, ...]] = ("ForCausalLM", "ForConditionalGeneration")
    # Its models may embed or rerank: see `encoders`.
    may_encode = False

    # Fields of `Attention` that no file states.
    gated = qk_norm = bias = False
    # The converter reorders query and key rows, so that RoPE turns neighbours.
    gguf_rope_adjacent = False
    # The share of a head that RoPE turns, unless a config says otherwise. None: it must be all.
    partial_rope: float | None = None
    may_have_draft_head = False
    layer_types: tuple[str, ...] = ("full_attention",)

    # Settings that would change the arithmetic, each with the values that are accepted.
    gguf_fixed: ClassVar[Accepted] = {
        "expert_count": (0,),
        "attention.causal": (True,),
        "attention.sliding_window": (0,),
        "attention.scale": (0,),
    }
    config_fixed: ClassVar[Accepted] = {
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        **dict.fromkeys(("mlp_bias", "rope_interleaved", "use_sliding_window"), (False,)),
    }

    # The stored names of roles, with or without their suffixes. {} stands for the layer's number.
    gguf_names: ClassVar[Names] = {}
    checkpoint_names: ClassVar[Names] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "attn_norm": "model.layers.{}.input_layernorm",
        **{f"attn_{part}": f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"model.layers.{{}}.self_attn.{part}_norm" for part in "qk"},
        "attn_output": "model.layers.{}.self_attn.o_proj",
        "ffn_norm": "model.layers.{}.post_attention_layernorm",
        **{f"ffn_{part}": f"model.layers.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
    }

    def __init_subclass__(cls) -> None:
        FAMILIES.setdefault(cls.name, cls())
        MODEL_TYPES.update(dict.fromkeys(cls.model_types, cls()))

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        """`keys` are those under the family's name."""
        for key, accepted in self.gguf_fixed.items():
            keys.only(key, *accepted)
        width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
        head_size = keys.integer("attention.key_length", max(width // heads, 1))
        keys.only("attention.value_length", head_size)
        rope, mtp = gguf_rope(keys, head_size, self.gguf_rope_adjacent), self.mtp_layers(keys)
        ffn = DenseFfn(keys.integer("feed_forward_length"))
        norm = Norm(keys.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1))
        layers = tuple(
            LayerSpec(Attention(heads, kv_heads, head_size, rope, self.gated, self.qk_norm, self.bias), ffn, norm)
            for kv_heads in keys.by_layer("attention.head_count_kv", heads, mtp.stop)[: mtp.start]
        )
        return Architecture(self.name, width, vocab_size, layers, norm)

    def mtp_layers(self, keys: Fields) -> range:
        """A GGUF file's layers after the trunk's. Without any, the range is empty and still starts there."""
        blocks = keys.integer("block_count", high=MAX_LAYERS)
        most = blocks - 1 if self.may_have_draft_head else 0
        return range(blocks - keys.integer("nextn_predict_layers", 0, low=0, high=most), blocks)

    def from_config(self, config: Fields) -> Architecture:
        fixed = {"attn_output_gate": (self.gated,), "attention_bias": (self.bias,), **self.config_fixed}
        for key, accepted in fixed.items():
            config.only(key, *accepted)
        layers = config.integer("num_hidden_layers", high=MAX_LAYERS)
        kinds = config.texts("layer_types", [self.layer_types[0]] * layers)
        if unknown := [kind for kind in kinds if kind not in self.layer_types]:
            raise ModelError(f"layers of type {shown(unknown[0])} are not supported")
        if len(kinds) != layers:
            raise ModelError(f"layer_types has {len(kinds)} entries for {layers} layers")
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        head_size = config.integer("head_dim", None if self.qk_norm else max(width // heads, 1))
        kv_heads = config.integer("num_key_value_heads", heads)
        rope = config_rope(config, head_size, self.partial_rope)
        layer = LayerSpec(
            Attention(heads, kv_heads, head_size, rope, self.gated, self.qk_norm, self.bias),
            DenseFfn(config.integer("intermediate_size")),
            Norm(config.number("rms_norm_eps", 1e-6, low=1e-30, high=1)),
        )
        vocab_size = config.integer("vocab_size", high=MAX_VOCAB)
        return Architecture(self.name, width, vocab_size, (layer,) * layers, layer.norm)

    def trained_context(self, config: Fields) -> int:
        return config.integer("max_position_embeddings", 2048, high=MAX_CONTEXT)

    def gguf_name(self, name: str) -> str:
        """What a GGUF file calls one of `Model.tensors`."""
        return _stored_name(self.gguf_names, name)

    def checkpoint_name(self, a: Architecture, name: str) -> str:
        return _stored_name(self.checkpoint_names, name)


def find_family(name: str, among: Mapping[str, Family]) -> Family:
    if name not in among:
        raise ModelError(f"the architecture {shown(name)} is not supported; supported are {', '.join(among)}")
    return among[name]


def _stored_name(names: Names, name: str) -> str:
    layer, role = split_name(name)
    stem, dot, suffix = (role, "", "") if role in names else role.rpartition(".")
    return names[stem].format(layer) + dot + suffix if stem in names else name
