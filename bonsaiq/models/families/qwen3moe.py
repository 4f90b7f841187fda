"""Qwen3 with experts: 30B-A3B, 235B-A22B and Qwen3-Coder."""

from bonsaiq.models.families.base import Family, Ffn
from bonsaiq.models.families.experts import config_experts, gguf_experts
from bonsaiq.models.fields import Fields


class Qwen3Moe(Family):
    name, model_types = "qwen3moe", ("qwen3_moe",)
    qk_norm = True

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        return gguf_experts(keys)

    def settings(self, config: Fields) -> Fields:
        """Unlike Qwen3's, its config need not state the head size."""
        settings = super().settings(config)
        usual = settings.integer("hidden_size") // settings.integer("num_attention_heads")
        return settings.with_defaults({"head_dim": usual})

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        if has_no_experts(config, layer):
            return super().config_ffn(config, layer)
        return config_experts(config, "moe_intermediate_size", normalised=config.flag("norm_topk_prob", False))


def has_no_experts(config: Fields, layer: int) -> bool:
    """GGUF cannot say this of a layer."""
    return (
        layer in config.integers("mlp_only_layers", []) or (layer + 1) % config.integer("decoder_sparse_step", 1) != 0
    )
