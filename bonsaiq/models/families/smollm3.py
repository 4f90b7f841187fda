"""SmolLM3: Llama, without RoPE in every fourth layer."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import NO_ROPE, Architecture
from bonsaiq.models.families.base import Family, all_but_every, with_mixers
from bonsaiq.models.fields import Fields


class SmolLM3(Family):
    name, model_types = "smollm3", ("smollm3",)
    gguf_rope_adjacent = True
    config_defaults: ClassVar = {"rope_theta": 2e6, "tie_word_embeddings": True}

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys, vocab_size)
        return _turning(a, all_but_every(4, len(a.layers)))

    def from_config(self, config: Fields) -> Architecture:
        a, key = super().from_config(config), "no_rope_layers"
        if key in config:  # Despite the name, 1 means that the layer has RoPE.
            return _turning(a, (each.integer(key, low=0, high=1) == 1 for each in config.each(key, len(a.layers))))
        return _turning(a, all_but_every(config.integer("no_rope_layer_interval", 4), len(a.layers)))


def _turning(a: Architecture, has_rope: Iterable[bool]) -> Architecture:
    pairs = zip(a.attentions, has_rope, strict=True)
    return with_mixers(a, (attention if flag else replace(attention, rope=NO_ROPE) for attention, flag in pairs))
