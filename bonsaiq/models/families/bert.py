"""BERT, and the encoders that share its layers: RoBERTa and XLM-RoBERTa."""

from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import (
    MAX_LAYERS,
    MAX_VOCAB,
    NO_ROPE,
    Activation,
    Architecture,
    Attention,
    DenseFfn,
    LayerSpec,
    Norm,
    Rope,
)
from bonsaiq.models.families.base import Family
from bonsaiq.models.fields import Fields
from bonsaiq.protocol.errors import ModelError

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_LAYER = "encoder.layer.{}."


class Bert(Family):
    name = "bert"
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    classes: ClassVar[tuple[str, ...]] = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
    may_encode = bias = True

    gguf_fixed: ClassVar = {"attention.causal": (False,), "expert_count": (0,)}
    config_fixed: ClassVar = {
        "hidden_act": tuple(_ACTIVATIONS),
        "position_embedding_type": ("absolute",),
        **dict.fromkeys(("is_decoder", "add_cross_attention"), (False,)),
    }
    gguf_names: ClassVar = {
        "attn_norm": "blk.{}.attn_output_norm",
        "ffn_norm": "blk.{}.layer_output_norm",
        "projection.0": "cls",
        "projection.1": "cls.output",
    }
    checkpoint_names: ClassVar = {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        **{f"attn_{part[0]}": f"{_LAYER}attention.self.{part}" for part in ("query", "key", "value")},
        "attn_output": _LAYER + "attention.output.dense",
        "attn_norm": _LAYER + "attention.output.LayerNorm",
        "ffn_up": _LAYER + "intermediate.dense",
        "ffn_down": _LAYER + "output.dense",
        "ffn_norm": _LAYER + "output.LayerNorm",
        "projection.0": "pooler.dense",
        "projection.1": "classifier",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        ffn = DenseFfn(keys.integer("feed_forward_length"), "gelu", ungated=True, bias=True)
        return replace(self._of_keys(keys, vocab_size, ffn, NO_ROPE), position_rows=keys.integer("context_length"))

    def _of_keys(self, keys: Fields, vocab_size: int, ffn: DenseFfn, rope: Rope) -> Architecture:
        for key, accepted in self.gguf_fixed.items():
            keys.only(key, *accepted)
        a = self._stack(
            keys.integer("embedding_length"),
            keys.integer("attention.head_count"),
            keys.integer("block_count", high=MAX_LAYERS),
            keys.number("attention.layer_norm_epsilon", low=1e-30, high=1),
            ffn,
            rope,
        )
        types = Fields(keys.values).integer("tokenizer.ggml.token_type_count", 2)
        return replace(a, vocab_size=vocab_size, type_rows=types)

    def from_config(self, config: Fields) -> Architecture:
        for key, accepted in self.config_fixed.items():
            config.only(key, *accepted)
        activation = _ACTIVATIONS[config.text("hidden_act", "gelu")]
        a = self._stack(
            config.integer("hidden_size"),
            config.integer("num_attention_heads"),
            config.integer("num_hidden_layers", high=MAX_LAYERS),
            config.number("layer_norm_eps", 1e-12, low=1e-30, high=1),
            DenseFfn(config.integer("intermediate_size"), activation, ungated=True, bias=True),
            NO_ROPE,
        )
        return replace(self._with_tables(a, config), position_rows=config.integer("max_position_embeddings", 512))

    def _with_tables(self, a: Architecture, config: Fields) -> Architecture:
        vocab_size = config.integer("vocab_size", high=MAX_VOCAB)
        return replace(a, vocab_size=vocab_size, type_rows=config.integer("type_vocab_size", 2))

    def _stack(self, width: int, heads: int, layers: int, epsilon: float, ffn: DenseFfn, rope: Rope) -> Architecture:
        if width % heads:
            raise ModelError(f"its hidden width of {width} cannot be shared evenly among {heads} heads")
        norm = Norm(epsilon, centred=True)
        attention = Attention(heads, heads, width // heads, rope, bias=self.bias, output_bias=self.bias, both_ways=True)
        layer = LayerSpec(attention, ffn, norm, norm_place="after")
        return Architecture(self.name, width, 0, (layer,) * layers, norm, embedding_norm=norm)


class Roberta(Bert):
    """Its positions begin after the padding token's. The GGUF converter cuts the rows before them off."""

    model_types = ("xlm-roberta", "roberta", "camembert")
    checkpoint_names: ClassVar = {
        **Bert.checkpoint_names,
        "projection.0": "classifier.dense",
        "projection.1": "classifier.out_proj",
    }

    def from_config(self, config: Fields) -> Architecture:
        a = super().from_config(config)
        return replace(a, first_position=config.integer("pad_token_id", 1, low=0, high=a.position_rows - 2) + 1)
