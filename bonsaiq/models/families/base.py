"""What most decoders share. A family overrides the parts in which it differs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bonsaiq.models.architecture import (
    MAX_CONTEXT,
    MAX_LAYERS,
    MAX_VOCAB,
    Architecture,
    Attention,
    DeltaNet,
    DenseFfn,
    Experts,
    LayerSpec,
    Norm,
    ShortConv,
)
from bonsaiq.models.families.experts import experts_stacked
from bonsaiq.models.families.rope import config_rope, gguf_rope
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.roles import split_name
from bonsaiq.models.tensors import Stored
from bonsaiq.protocol.errors import ModelError

Accepted = Mapping[str, tuple[object, ...]]
Names = Mapping[str, str]
Ffn = DenseFfn | Experts

SLIDING = "sliding_attention"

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
    # What a checkpoint's quant_method may be.
    quantisations: tuple[str, ...] = ()

    # Settings that would change the arithmetic, each with the values that are accepted.
    gguf_fixed: ClassVar[Accepted] = {
        "attention.causal": (True,),
        "attention.sliding_window": (0,),
        "attention.scale": (0,),
    }
    config_fixed: ClassVar[Accepted] = {
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        **dict.fromkeys(("mlp_bias", "rope_interleaved", "use_sliding_window"), (False,)),
    }

    # What transformers takes for a setting that a config leaves out.
    config_defaults: ClassVar[Mapping[str, Any]] = {}

    # Parts of a checkpoint's names, and what they are read as.
    checkpoint_renames: ClassVar[Names] = {}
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
        "ffn_gate_inp": "model.layers.{}.mlp.gate",
        **{f"ffn_{p}_exps": f"model.layers.{{}}.mlp.experts.{p}_proj" for p in ("gate", "up", "gate_up", "down")},
        **{f"ffn_{part}_shexp": f"model.layers.{{}}.mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "model.layers.{}.mlp.shared_expert_gate",
    }

    def __init_subclass__(cls) -> None:
        if "model_types" in vars(cls):  # Or it only holds what some families share.
            FAMILIES.setdefault(cls.name, cls())
            MODEL_TYPES.update(dict.fromkeys(cls.model_types, cls()))

    def within(self, ctx_size: int, settings: Fields) -> "Family":
        """What reads the model if no sequence will be longer than `ctx_size`. `settings` are of either kind of file."""
        return self

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        """`keys` are those under the family's name."""
        for key, accepted in self.gguf_fixed.items():
            keys.only(key, *accepted)
        width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
        head_size = keys.integer("attention.key_length", max(width // heads, 1))
        keys.only("attention.value_length", head_size)
        rope, mtp = gguf_rope(keys, head_size, self.gguf_rope_adjacent), self.mtp_layers(keys)
        norm = Norm(keys.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1))
        layers, key = [], "attention.head_count_kv"
        for number, own in enumerate(keys.each(key, mtp.stop)[: mtp.start]):
            attention = Attention(heads, own.integer(key, heads), head_size, rope, self.gated, self.qk_norm, self.bias)
            layers.append(LayerSpec(attention, self.gguf_ffn(keys, number), norm))
        return Architecture(self.name, width, vocab_size, tuple(layers), norm)

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        keys.only("expert_count", 0)
        return DenseFfn(keys.integer("feed_forward_length"))

    def gguf_tensors(self, a: Architecture, stored: Stored) -> tuple[Architecture, Stored]:
        """The file's tensors in the form and under the names that `gguf_name` expects, and what they add to `a`."""
        return a, experts_stacked(stored)

    def mtp_layers(self, keys: Fields) -> range:
        """A GGUF file's layers after the trunk's. Without any, the range is empty and still starts there."""
        blocks = keys.integer("block_count", high=MAX_LAYERS)
        most = blocks - 1 if self.may_have_draft_head else 0
        return range(blocks - keys.integer("nextn_predict_layers", 0, low=0, high=most), blocks)

    def settings(self, config: Fields) -> Fields:
        """What `from_config` takes. A model that can also see keeps its language model's settings apart."""
        return (config.section("text_config") if "text_config" in config else config).with_defaults(
            self.config_defaults
        )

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
        attention = Attention(heads, kv_heads, head_size, rope, self.gated, self.qk_norm, self.bias)
        norm = Norm(config.number("rms_norm_eps", 1e-6, low=1e-30, high=1))
        specs = tuple(LayerSpec(attention, self.config_ffn(config, number), norm) for number in range(layers))
        return Architecture(self.name, width, config.integer("vocab_size", high=MAX_VOCAB), specs, norm)

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        return DenseFfn(config.integer("intermediate_size"))

    def checkpoint_tensors(self, a: Architecture, stored: Stored) -> Stored:
        """The language model's tensors in the form and under the names that `checkpoint_name` expects."""
        for old, new in self.checkpoint_renames.items():
            stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
        return experts_stacked(stored)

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


def with_mixers(a: Architecture, mixers: Iterable[Attention | DeltaNet | ShortConv]) -> Architecture:
    return replace(a, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in zip(a.layers, mixers, strict=True)))


def with_attention(a: Architecture, **changes: Any) -> Architecture:
    """For a model whose every layer has attention."""
    return with_mixers(a, (replace(attention, **changes) for attention in a.attentions))


def all_but_every(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def gguf_sliding(keys: Fields, usual_period: int, layers: int) -> list[bool]:
    """Which layers have the window. The file has a flag for each, or the period of the global ones."""
    key = "attention.sliding_window_pattern"
    if type(keys.get(key, usual_period)) is int:
        return all_but_every(keys.integer(key, usual_period), layers)
    return [each.flag(key, False) for each in keys.each(key, layers)]


def config_sliding(config: Fields, usual_period: int, layers: int) -> list[bool]:
    return [kind == SLIDING for kind in config.texts("layer_types", [])] or all_but_every(usual_period, layers)


def trained_window(fields: Fields, key: str = "sliding_window", context_key: str = "max_position_embeddings") -> int:
    """The window of all layers. One that the trained context never fills is none."""
    window = fields.integer(key, 0, low=0, high=MAX_CONTEXT)
    return window if window < fields.integer(context_key, MAX_CONTEXT, high=MAX_CONTEXT) else 0


def _stored_name(names: Names, name: str) -> str:
    layer, role = split_name(name)
    stem, dot, suffix = (role, "", "") if role in names else role.rpartition(".")
    return names[stem].format(layer) + dot + suffix if stem in names else name
