"""Llama 2 and 3, and SmolLM2. The GGUF files of Mistral and Mixtral are of this family too."""

from typing import ClassVar

from bonsaiq.models.families.base import Family, Ffn
from bonsaiq.models.families.experts import gguf_experts
from bonsaiq.models.fields import Fields


class Llama(Family):
    name = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    gguf_rope_adjacent = True
    # Other families' configs name a window that they do not use.
    config_fixed: ClassVar = {**Family.config_fixed, "sliding_window": ()}

    def gguf_ffn(self, keys: Fields, layer: int) -> Ffn:
        return gguf_experts(keys) if keys.integer("expert_count", 0, low=0) else super().gguf_ffn(keys, layer)
