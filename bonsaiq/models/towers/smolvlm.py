"""SmolVLM's tower, SigLIP. It sees an image as square tiles, each alone."""

from dataclasses import replace

from bonsaiq.models.architecture import MAX_LAYERS, NO_ROPE, Projection, Rope
from bonsaiq.models.description import TowerSpec
from bonsaiq.models.fields import Fields
from bonsaiq.models.towers.base import GGUF_NAMES, PATCHES, POSITIONS, Names, Settings, TowerFamily, colours
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.images import ImageRules, Tiling

_PAD, _AROUND = "<image>", "<fake_token_around_image>"
# The vocabulary has labels for so many rows and columns.
_MOST_ACROSS = 6
_USUALLY_ACROSS = 4
_CHECKPOINT_NAMES = {
    PATCHES: "embeddings.patch_embedding",
    POSITIONS: "embeddings.position_embedding",
    "attn_norm": "encoder.layers.{}.layer_norm1",
    **{f"attn_{part}": f"encoder.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
    "attn_output": "encoder.layers.{}.self_attn.out_proj",
    "ffn_norm": "encoder.layers.{}.layer_norm2",
    "ffn_up": "encoder.layers.{}.mlp.fc1",
    "ffn_down": "encoder.layers.{}.mlp.fc2",
    "output_norm": "post_layernorm",
}


class SmolVlmTower(TowerFamily):
    projector_type = "idefics3"
    model_types = ("idefics3", "smolvlm")
    languages = ("llama",)
    markers = (_PAD, _AROUND)
    checkpoint_prefixes = ("model.vision_model.", "model.connector.")

    def from_gguf(self, keys: Fields, common: Settings) -> Settings:
        spec = replace(common.spec, merge=keys.integer("projector.scale_factor", high=8))
        longer_side = keys.integer("preproc_image_size", _USUALLY_ACROSS * keys.integer("image_size"))
        return replace(common, spec=spec, pixels=longer_side)

    def from_config(self, config: Fields, preprocessor: Fields) -> Settings:
        vision = config.section("vision_config")
        vision.only("hidden_act", "gelu_pytorch_tanh")
        side, patch_size = vision.integer("image_size", 224, high=4096), vision.integer("patch_size", 32, high=64)
        preprocessor.section("max_image_size").only("longest_edge", side)
        longer_side = preprocessor.section("size").integer("longest_edge", _USUALLY_ACROSS * side)
        spec = TowerSpec(
            patch_size=patch_size,
            merge=config.integer("scale_factor", 2, high=8),
            position_side=side // patch_size,
            mean=colours(preprocessor, "image_mean", low=0),
            deviation=colours(preprocessor, "image_std", low=1e-3),
        )
        return Settings(
            layers=vision.integer("num_hidden_layers", 12, high=MAX_LAYERS),
            width=vision.integer("hidden_size", 1152),
            heads=vision.integer("num_attention_heads", 16),
            ffn_width=vision.integer("intermediate_size", 3072),
            epsilon=vision.number("layer_norm_eps", 1e-6, low=1e-30, high=1),
            spec=spec,
            pixels=longer_side if preprocessor.flag("do_image_splitting", True) else side,
        )

    def rope(self, head_size: int) -> Rope:
        return NO_ROPE

    def mergers(self, settings: Settings, model_width: int) -> list[Projection]:
        return [Projection(settings.width * settings.spec.merge**2, model_width)]

    def names(self, settings: Settings, *, in_gguf: bool) -> Names:
        if in_gguf:
            return {**GGUF_NAMES, "projection.1": "mm.model.fc"}
        names = {role: f"model.vision_model.{name}" for role, name in _CHECKPOINT_NAMES.items()}
        return names | {"projection.1": "model.connector.modality_projection.proj"}

    def rules(self, settings: Settings, token: int, max_tokens: int) -> ImageRules:
        spec = settings.spec
        side, odd_patches = divmod(spec.position_side, spec.merge)
        if odd_patches or not side:
            raise ModelError(f"its {spec.position_side} patches a side cannot be merged in runs of {spec.merge}")
        if max_tokens < side**2:
            raise ModelError(f"an image takes at least {side**2} tokens; raise --image-max-tokens")
        across = min(max(settings.pixels // (side * spec.token_side), 1), _MOST_ACROSS)
        return ImageRules(
            token=token,
            opening=_AROUND,
            closing=_AROUND,
            placeholder=_PAD,
            token_side=spec.token_side,
            min_tokens=side**2,
            max_tokens=max_tokens,
            tiling=Tiling(
                side=side, most_across=across, label="<row_{row}_col_{column}>", overview_label="<global-img>"
            ),
        )
