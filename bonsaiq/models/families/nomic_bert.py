"""Nomic's BERT: RoPE for the table of positions, SwiGLU, and no biases on matrices."""

from typing import ClassVar

from bonsaiq.models.architecture import MAX_CONTEXT, MAX_LAYERS, Architecture, DenseFfn, Rope
from bonsaiq.models.families.bert import Bert
from bonsaiq.models.families.rope import gguf_rope
from bonsaiq.models.fields import Fields

_LAYER = "encoder.layers.{}."


class NomicBert(Bert):
    name, model_types = "nomic-bert", ("nomic_bert",)
    classes = ("Model", "ForMaskedLM", "ForPreTraining")
    bias = False

    config_fixed: ClassVar = {
        "activation_function": ("swiglu",),
        "hidden_act": ("silu",),
        "rotary_emb_fraction": (1,),
        "rotary_emb_scale_base": (),
        "moe_every_n_layers": (0,),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), (False,)),
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), (False,)),
    }
    checkpoint_names: ClassVar = {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "emb_ln",
        "attn_qkv": _LAYER + "attn.Wqkv",
        "attn_output": _LAYER + "attn.out_proj",
        "attn_norm": _LAYER + "norm1",
        "ffn_up": _LAYER + "mlp.fc11",
        "ffn_gate": _LAYER + "mlp.fc12",
        "ffn_down": _LAYER + "mlp.fc2",
        "ffn_norm": _LAYER + "norm2",
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        rope = gguf_rope(keys, keys.integer("embedding_length") // keys.integer("attention.head_count"), adjacent=False)
        return self._of_keys(keys, vocab_size, DenseFfn(keys.integer("feed_forward_length")), rope)

    def from_config(self, config: Fields) -> Architecture:
        """Nomic's own code and transformers have different names for each setting."""

        def size(nomic: str, usual: str, high: int = 2**24) -> int:
            return config.integer(nomic if nomic in config else usual, high=high)

        for key, accepted in self.config_fixed.items():
            config.only(key, *accepted)
        # Dynamic scaling sets in only past the trained length, which is our limit.
        rope = config.section("rope_parameters")
        rope.only("rope_type", "default", "dynamic")
        base = config.number("rotary_emb_base", rope.number("rope_theta", 1000, low=2), low=2)
        width, heads = size("n_embd", "hidden_size"), size("n_head", "num_attention_heads")
        epsilon = "layer_norm_epsilon" if "layer_norm_epsilon" in config else "layer_norm_eps"
        a = self._stack(
            width,
            heads,
            size("n_layer", "num_hidden_layers", MAX_LAYERS),
            config.number(epsilon, 1e-12, low=1e-30, high=1),
            DenseFfn(size("n_inner", "intermediate_size")),
            Rope(width // heads, base),
        )
        return self._with_tables(a, config)

    def trained_context(self, config: Fields) -> int:
        return min(super().trained_context(config), config.integer("max_trained_positions", 2048, high=MAX_CONTEXT))
