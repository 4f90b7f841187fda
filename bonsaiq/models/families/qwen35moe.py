"""Qwen3.5 and 3.6 with experts, of which one is shared and gated."""

from typing import ClassVar

from bonsaiq.models.architecture import Experts
from bonsaiq.models.families.base import Ffn
from bonsaiq.models.families.experts import config_experts, gguf_experts
from bonsaiq.models.families.qwen35 import Qwen35
from bonsaiq.models.fields import Fields


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe", "qwen3_5_moe_text")

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        return gguf_experts(keys, shared_width=keys.integer("expert_shared_feed_forward_length"), shared_gate=True)

    def config_ffn(self, config: Fields, layer: int) -> Ffn:
        return experts_with_shared(config)


def experts_with_shared(config: Fields, *, normalised: bool = True) -> Experts:
    shared = config.integer("shared_expert_intermediate_size")
    return config_experts(config, "moe_intermediate_size", normalised=normalised, shared_width=shared, shared_gate=True)
