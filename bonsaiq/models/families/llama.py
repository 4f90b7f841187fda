"""Llama 2 and 3, and SmolLM2."""

from typing import ClassVar

from bonsaiq.models.families.base import Family


class Llama(Family):
    name, model_types = "llama", ("llama",)
    gguf_rope_adjacent = True
    # Other families' configs name a window that they do not use.
    config_fixed: ClassVar = {**Family.config_fixed, "sliding_window": ()}
