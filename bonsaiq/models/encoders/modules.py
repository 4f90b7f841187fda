"""The files that sentence-transformers adds to a checkpoint."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import pydantic_core

from bonsaiq.models.architecture import MAX_CONTEXT, Activation, Projection
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.files import json_object, read_text, reading
from bonsaiq.protocol.encoder import Pooling
from bonsaiq.protocol.errors import ModelError

MODULES, _PROMPTS = "modules.json", "config_sentence_transformers.json"
# The Transformer module's settings. Early releases named the file after the family.
_TRANSFORMER = tuple(f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta"))
_MOST_MODULES = 8
_FOLDER = re.compile(r"\w[\w.-]*", re.ASCII)
# The older settings, one for each mode, in the order in which their results are joined.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {"Tanh": "tanh", "Identity": "identity", "GELU": "gelu", "SiLU": "silu"}


@dataclass
class Modules:
    """As sentence-transformers reads a checkpoint that has none of these files, it takes the mean of the rows."""

    max_length: int | None = None
    lower_case: bool = False
    pooling: tuple[Pooling, ...] = ()
    pools_prompt: bool = True
    # By the folder of its weights.
    dense: dict[str, Projection] = field(default_factory=dict)
    normalizes: bool = False
    # Only the first so many values are the model's vector.
    dimensions: int | None = None
    # The tokens whose logits make a score: the first less the second.
    verdict: tuple[int, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # What a reranker puts its logit through.
    activation: str | None = None


def module_files(files: Collection[str], folder: Path) -> Iterator[str]:
    """The repository's files that are read here. Each must be in `folder` before the next is asked for."""
    yield from (file for file in (MODULES, *_TRANSFORMER, _PROMPTS) if file in files)
    for _, path in _listed(folder):
        yield from (file for file in (f"{path}/config.json", f"{path}/model.safetensors") if file in files)


def has_pooling(folder: Path) -> bool:
    return any(kind in ("Pooling", "LogitScore") for kind, _ in _listed(folder))


def read_modules(folder: Path) -> Modules:
    modules = Modules()
    transformer = next((name for name in _TRANSFORMER if (folder / name).exists()), _TRANSFORMER[0])
    with reading(transformer):
        settings = _settings(folder / transformer, optional=True)
        modules.lower_case = settings.flag("do_lower_case", False)
        if "max_seq_length" in settings:
            modules.max_length = settings.integer("max_seq_length", high=MAX_CONTEXT)
    with reading(_PROMPTS):
        _read_model_settings(_settings(folder / _PROMPTS, optional=True), modules)

    listed = _listed(folder)
    kinds = " ".join(kind for kind, _ in listed)
    if listed and not re.fullmatch("Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?", kinds):
        raise ModelError(
            f"{MODULES}: the modules {shown(kinds)} are not supported; supported is a Transformer, then Pooling, any "
            "number of Dense, and Normalize"
        )
    for kind, path in listed[1:]:
        modules.normalizes = kind == "Normalize"
        with reading(f"{path}/config.json"):
            settings = _settings(folder / path / "config.json", optional=kind == "Normalize")
            if kind == "Pooling":
                modules.pooling, modules.pools_prompt = _pooling(settings), settings.flag("include_prompt", True)
            elif kind == "Dense":
                modules.dense[path] = _dense(settings)
            elif kind == "LogitScore":
                keys = ["true_token_id"] + ["false_token_id"] * ("false_token_id" in settings)
                modules.verdict = tuple(settings.integer(key, low=0) for key in keys)
    return modules


def _settings(path: Path, *, optional: bool) -> Fields:
    return Fields({} if optional and not path.exists() else json_object(read_text(path)))


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Each module's kind and folder."""
    if not (folder / MODULES).exists():
        return []
    with reading(MODULES):
        try:
            entries = pydantic_core.from_json(read_text(folder / MODULES))
        except ValueError as error:
            raise ModelError(f"broken JSON: {error}") from None
        if not isinstance(entries, list) or len(entries) > _MOST_MODULES:
            raise ModelError(f"it should be a list of at most {_MOST_MODULES} modules")
        return [_module(entry, is_first=not index) for index, entry in enumerate(entries)]


def _module(entry: object, *, is_first: bool) -> tuple[str, str]:
    match entry:
        case {"type": str(kind), "path": str(path)}:
            if not (path in ("", ".") if is_first else _FOLDER.fullmatch(path)):
                wanted = "empty, with the checkpoint beside this file" if is_first else "a folder beside this file"
                raise ModelError(f"the path {shown(path)} should be {wanted}")
            return kind.rpartition(".")[2], path
    raise ModelError("each module needs a `type` and a `path`")


def _read_model_settings(settings: Fields, modules: Modules) -> None:
    prompts = settings.section("prompts")
    modules.prompts = {name: prompts.text(name, "") for name in settings.get("prompts", {})}
    if name := settings.text("default_prompt_name", ""):
        if name not in modules.prompts:
            raise ModelError(f"default_prompt_name {shown(name)} is not among its prompts")
        modules.default_prompt = modules.prompts[name]
    modules.activation = settings.text("activation_fn", "") or None
    if "truncate_dim" in settings:
        modules.dimensions = settings.integer("truncate_dim")


def _pooling(settings: Fields) -> tuple[Pooling, ...]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.flag(f"pooling_mode_{flag}", False)]
    named = settings.get("pooling_mode", flagged or "mean")
    modes = named if isinstance(named, list) else [named]
    if not 1 <= len(modes) <= len(_POOLING_FLAGS) or any(mode not in get_args(Pooling) for mode in modes):
        raise ModelError(
            f"pooling_mode = {shown(named)} is not supported; supported are {', '.join(get_args(Pooling))}"
        )
    return tuple(modes)


def _dense(settings: Fields) -> Projection:
    settings.only("use_residual", False)
    settings.only("module_input_name", "sentence_embedding")
    settings.only("module_output_name", "sentence_embedding")
    activation = settings.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ModelError(
            f"the activation {shown(activation)} is not supported; supported are {', '.join(_ACTIVATIONS)}"
        )
    sizes = settings.integer("in_features"), settings.integer("out_features")
    return Projection(*sizes, settings.flag("bias", True), _ACTIVATIONS[activation])
