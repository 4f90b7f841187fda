"""The tower of Qwen3-VL, Qwen3.5 and Ternary Bonsai 2. It sees a whole image at once, in the image's own shape."""

import math
from dataclasses import replace

from bonsaiq.models.architecture import MAX_LAYERS, Norm, Projection, Rope
from bonsaiq.models.description import TowerSpec
from bonsaiq.models.fields import Fields
from bonsaiq.models.towers.base import (
    GGUF_NAMES,
    PATCHES,
    POSITIONS,
    Names,
    Settings,
    TowerFamily,
    colours,
    whole_numbers,
)
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.images import ImageRules

_PAD, _START, _END = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
# Unless the files say otherwise.
_LEAST_TOKENS = 64
_CHECKPOINT_NAMES = {
    PATCHES: "patch_embed.proj",
    POSITIONS: "pos_embed",
    "attn_norm": "blocks.{}.norm1",
    "attn_qkv": "blocks.{}.attn.qkv",
    "attn_output": "blocks.{}.attn.proj",
    "ffn_norm": "blocks.{}.norm2",
    "ffn_up": "blocks.{}.mlp.linear_fc1",
    "ffn_down": "blocks.{}.mlp.linear_fc2",
    "output_norm": "merger.norm",
    "projection.1": "merger.linear_fc1",
    "projection.2": "merger.linear_fc2",
}


class QwenTower(TowerFamily):
    projector_type = "qwen3vl_merger"
    model_types = ("qwen3_5", "qwen3_5_moe", "qwen3_vl")
    languages = ("qwen35", "qwen35moe", "qwen3vl")
    markers = (_PAD, _START, _END)
    checkpoint_prefixes = ("model.visual.",)

    def from_gguf(self, keys: Fields, common: Settings) -> Settings:
        flags = whole_numbers(keys, "is_deepstack_layers", [], 1)[: common.layers]
        deepstack = tuple(layer for layer, flag in enumerate(flags) if flag)
        spec = replace(common.spec, merge=keys.integer("spatial_merge_size", 2, high=8), deepstack=deepstack)
        return replace(
            common, spec=spec, frames=2, pixels=keys.integer("image_min_pixels", _LEAST_TOKENS * spec.token_side**2)
        )

    def from_config(self, config: Fields, preprocessor: Fields) -> Settings:
        vision = config.section("vision_config")
        vision.only("hidden_act", "gelu_pytorch_tanh")
        vision.section("rope_parameters").only("rope_theta", 10000)
        layers = vision.integer("depth", 27, high=MAX_LAYERS)
        spec = TowerSpec(
            patch_size=vision.integer("patch_size", 16, high=64),
            merge=vision.integer("spatial_merge_size", 2, high=8),
            position_side=math.isqrt(vision.integer("num_position_embeddings", 2304)),
            mean=colours(preprocessor, "image_mean", low=0),
            deviation=colours(preprocessor, "image_std", low=1e-3),
            deepstack=tuple(sorted(set(whole_numbers(vision, "deepstack_visual_indexes", [], layers - 1)))),
        )
        least = preprocessor.get("min_pixels", _LEAST_TOKENS * spec.token_side**2)
        return Settings(
            layers=layers,
            width=vision.integer("hidden_size", 1152),
            heads=vision.integer("num_heads", 16),
            ffn_width=vision.integer("intermediate_size", 4304),
            epsilon=1e-6,
            spec=spec,
            frames=vision.integer("temporal_patch_size", 2, high=8),
            # An area, despite its name.
            pixels=preprocessor.section("size").integer("shortest_edge", least),
        )

    def sections(self, language: Fields, *, in_gguf: bool) -> tuple[int, ...]:
        if in_gguf:
            fields, key = language, "rope.dimension_sections"
        else:
            fields = language.section("rope_scaling" if language.get("rope_scaling") else "rope_parameters")
            key = "mrope_section"
            fields.only("mrope_interleaved", True)
        if len(sections := whole_numbers(fields, key, None, 256)) < 3:
            raise ModelError(f"{fields.prefix}{key} should have three numbers")
        return sections[:3]

    def rope(self, head_size: int) -> Rope:
        if head_size % 4:
            raise ModelError(f"its head size is {head_size}; only multiples of 4 are supported")
        return Rope(head_size, 10000.0, grid=True)

    def mergers(self, settings: Settings, model_width: int) -> list[Projection]:
        joined = settings.width * settings.spec.merge**2
        first, second = Projection(joined, joined, True, "gelu"), Projection(joined, model_width, True)
        # The last layer's merger has its norm before the patches are joined: that is the tower's output norm.
        deep = [replace(first, norm=Norm(settings.epsilon, centred=True)), second]
        return [first, second, *deep * len(settings.spec.deepstack)]

    def names(self, settings: Settings, *, in_gguf: bool) -> Names:
        names = {**GGUF_NAMES, "projection.1": "mm.0", "projection.2": "mm.2"} if in_gguf else dict(_CHECKPOINT_NAMES)
        for level, layer in enumerate(settings.spec.deepstack):
            home, stem = (f"v.deepstack.{layer}", "fc") if in_gguf else (f"deepstack_merger_list.{level}", "linear_fc")
            first, second = f"projection.{3 + 2 * level}", f"projection.{4 + 2 * level}"
            names |= {f"{first}.norm": f"{home}.norm", first: f"{home}.{stem}1", second: f"{home}.{stem}2"}
        return names if in_gguf else {role: f"model.visual.{name}" for role, name in names.items()}

    def rules(self, settings: Settings, token: int, max_tokens: int) -> ImageRules:
        side = settings.spec.token_side
        return ImageRules(
            token=token,
            opening=_START,
            closing=_END,
            placeholder=_START + _PAD + _END,
            token_side=side,
            min_tokens=-(-settings.pixels // side**2),
            max_tokens=max_tokens,
        )
