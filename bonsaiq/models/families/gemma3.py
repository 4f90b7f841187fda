"""Gemma 3."""

import math
from dataclasses import replace
from typing import ClassVar

from bonsaiq.models.architecture import Architecture
from bonsaiq.models.families.base import with_attention
from bonsaiq.models.families.gemma import Gemma
from bonsaiq.models.fields import Fields

_LAYERS_OF_27B = 62


class Gemma3(Gemma):
    name, model_types = "gemma3", ("gemma3", "gemma3_text")
    config_defaults: ClassVar = {
        **Gemma.config_defaults,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    }

    def from_gguf(self, keys: Fields, vocab_size: int) -> Architecture:
        a = super().from_gguf(keys, vocab_size)
        if len(a.layers) != _LAYERS_OF_27B:
            return a
        # GGUF has no key for this.
        return with_attention(a, score_scale=1 / math.sqrt(a.width / a.attentions[0].heads))

    def from_config(self, config: Fields) -> Architecture:
        a = super().from_config(config)
        a = with_attention(a, score_scale=1 / math.sqrt(config.number("query_pre_attn_scalar", low=1, high=1e6)))
        # A checkpoint leaves 1 out of its norms' weights. The converter adds it.
        norm = replace(a.output_norm, offset=1.0)
        return replace(a, layers=tuple(replace(layer, norm=norm) for layer in a.layers), output_norm=norm)
