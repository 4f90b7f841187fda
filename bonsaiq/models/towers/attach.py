"""Gives a language model its tower."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from bonsaiq.models.architecture import MAX_LAYERS
from bonsaiq.models.description import Model, StoredTensor, Tower, TowerSpec
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.files import ModelFile, json_object, read_text, reading
from bonsaiq.models.gguf.file import GgufFile
from bonsaiq.models.gguf.parts import read_parts
from bonsaiq.models.safetensors.file import read_safetensors
from bonsaiq.models.safetensors.folder import CONFIG
from bonsaiq.models.towers.base import Settings, TowerFamily, colours
from bonsaiq.models.towers.qwen import QwenTower
from bonsaiq.models.towers.smolvlm import SmolVlmTower
from bonsaiq.protocol.errors import ModelError

TOWERS = (QwenTower(), SmolVlmTower())
# transformers 5 moved the first file's settings into the second.
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"

# Picks a name from those of the files around a model.
Choose = Callable[[Collection[str]], str | None]


def may_have_tower(model: Model) -> bool:
    return any(family.suits(model) for family in TOWERS)


def with_projector(model: Model, model_path: Path, path: Path, max_tokens: int) -> Model:
    """`path` is an mmproj GGUF file."""
    file = read_parts(path)
    if file.metadata.text("general.architecture") != "clip":
        raise ModelError("it is not a vision projector; those have mmproj in their names")
    clip = file.metadata.under("clip.")
    kind = clip.text("projector_type", clip.text("vision.projector_type", ""))
    if (family := next((family for family in TOWERS if family.projector_type == kind), None)) is None:
        known = " and ".join(family.projector_type for family in TOWERS)
        raise ModelError(f"the projector type {shown(kind)} is not supported; supported are {known}")
    if not family.suits(model):
        wanted = f"{' or '.join(family.languages)} model with the control tokens {', '.join(family.markers)}"
        raise ModelError(f"it is the projector of a {wanted}")
    keys, width, stored = clip.under("vision."), model.architecture.width, _with_ffn_in_order(file)
    if (theirs := keys.integer("projection_dim", width)) != width:
        raise ModelError(f"it is the projector of a model of width {theirs}, not {width}")
    settings = family.from_gguf(keys, _gguf_settings(keys, stored))
    tower = family.tower(settings, stored, width, in_gguf=True)
    return _attached(model, model_path, family, settings, tower, file.parts, max_tokens)


def with_own_tower(model: Model, folder: Path, beside: Callable[[Choose], Path | None], max_tokens: int) -> Model:
    """Unchanged if the checkpoint has none. `beside` finds one more of its files."""
    config = _read_json(folder / CONFIG)
    family = next((family for family in TOWERS if config.get("model_type") in family.model_types), None)
    if family is None or not family.suits(model):
        return model
    stored = {name: tensor for file in model.files for name, tensor in read_safetensors(file).items()}
    stored = {name: tensor for name, tensor in stored.items() if name.startswith(family.checkpoint_prefixes)}
    if not stored:
        return model
    path = beside(lambda files: next((name for name in (_PREPROCESSOR, _PROCESSOR) if name in files), None))
    preprocessor = _read_json(path) if path else Fields({})
    if "image_processor" in preprocessor:
        preprocessor = preprocessor.section("image_processor")
    settings = family.from_config(config, preprocessor)
    tower = family.tower(settings, stored, model.architecture.width, in_gguf=False)
    return _attached(model, folder, family, settings, tower, model.files, max_tokens)


def _attached(
    model: Model,
    model_path: Path,
    family: TowerFamily,
    settings: Settings,
    tower: Tower,
    files: tuple[ModelFile, ...],
    max_tokens: int,
) -> Model:
    if len(tower.spec.deepstack) >= len(model.architecture.layers):
        raise ModelError(f"it adds to {len(tower.spec.deepstack)} layers, and the model has too few")
    sections = family.sections(_language_settings(model, model_path), in_gguf=not model_path.is_dir())
    tower = replace(tower, spec=replace(tower.spec, sections=sections), files=files)
    rules = family.rules(settings, model.tokenizer.added_tokens[family.markers[0]], max_tokens)
    return replace(model, tower=tower, card=model.card.model_copy(update={"images": rules}))


def _language_settings(model: Model, path: Path) -> Fields:
    if path.is_dir():
        return _read_json(path / CONFIG).section("text_config")
    return read_parts(path).metadata.under(f"{model.architecture.family}.")


def _read_json(path: Path) -> Fields:
    with reading(path.name):
        return Fields(json_object(read_text(path)))


def _gguf_settings(keys: Fields, stored: dict[str, StoredTensor]) -> Settings:
    patch_size = keys.integer("patch_size", high=64)
    spec = TowerSpec(
        patch_size=patch_size,
        merge=1,
        position_side=keys.integer("image_size", high=4096) // patch_size,
        mean=colours(keys, "image_mean", low=0),
        deviation=colours(keys, "image_std", low=1e-3),
    )
    up = stored.get("v.blk.0.ffn_up.weight")
    return Settings(
        layers=keys.integer("block_count", high=MAX_LAYERS),
        width=keys.integer("embedding_length"),
        heads=keys.integer("attention.head_count"),
        ffn_width=up.shape[-1] if up else keys.integer("feed_forward_length"),
        epsilon=keys.number("attention.layer_norm_epsilon", low=1e-30, high=1),
        spec=spec,
    )


def _with_ffn_in_order(file: GgufFile) -> dict[str, StoredTensor]:
    """Early converters gave ffn_up and ffn_down each other's names."""
    up = file.tensors.get("v.blk.0.ffn_up.weight")
    if up is None or up.shape[0] == file.metadata.integer("clip.vision.embedding_length"):
        return file.tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(word, word) for word in name.split(".")): each for name, each in file.tensors.items()}
