"""A model from a Hugging Face folder."""

from functools import partial
from pathlib import Path
from typing import Any

from bonsaiq.models import cards
from bonsaiq.models.architecture import MAX_CONTEXT, Architecture
from bonsaiq.models.description import Model, StoredTensor
from bonsaiq.models.encoders.folder import is_encoder, load_encoder
from bonsaiq.models.families.base import MODEL_TYPES, Family, find_family
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.files import ModelFile, json_object, read_text, reading
from bonsaiq.models.roles import tensor_shapes
from bonsaiq.models.safetensors.file import read_safetensors
from bonsaiq.models.tensors import add_part, select_tensors
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

CONFIG, WEIGHTS, WEIGHTS_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# Every file that is read, besides the weights.
DESCRIPTION_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    WEIGHTS_INDEX,
)

_TOWERS = (
    *("visual.", "vision_model.", "connector."),
    *("vision_tower.", "audio_tower.", "multi_modal_projector.", "embed_vision.", "embed_audio."),
    "vision_embedder.",
)
_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
}


def load_folder(folder: Path, name: str, *, ctx_size: int = MAX_CONTEXT) -> Model:
    config, family, architecture = read_config(folder, ctx_size)
    with reading(CONFIG):
        tied = config.flag("tie_word_embeddings", family.settings(config).flag("tie_word_embeddings", False))
    files = []
    stored: dict[str, StoredTensor] = {}
    for file in weight_files(folder):
        with reading(file):
            files.append(ModelFile(folder / file))
            stored = add_part(stored, _language_tensors(read_safetensors(files[-1])))
    if is_encoder(folder, name, config, family, architecture):
        return load_encoder(folder, name, config, family, architecture, stored, files)

    stored = family.checkpoint_tensors(architecture, stored)
    # As in transformers, a stored head that is not the embedding overrules the config.
    head = stored.get("lm_head.weight")
    if tied and head and _is_copy(head, stored.setdefault("model.embed_tokens.weight", head)):
        del stored["lm_head.weight"]
    if not tied and "lm_head.weight" not in stored:
        raise ModelError("tensor lm_head.weight is missing, and tie_word_embeddings is not set")
    stored_name = partial(family.checkpoint_name, architecture)
    if family.may_have_draft_head and stored_name(f"blk.{len(architecture.layers)}.nextn.eh_proj.weight") in stored:
        architecture = architecture.with_draft_head()
    # A checkpoint has the logarithm of -ssm_a.
    shapes = {name + "_log" * name.endswith("ssm_a"): shape for name, shape in tensor_shapes(architecture).items()}
    tensors = select_tensors(shapes, stored, stored_name)

    with reading("tokenizer.json"):
        tokenizer_json = read_text(folder / "tokenizer.json")
        tokenizer = cards.checked_tokenizer(tokenizer_json, architecture.vocab_size)
    card = _card(folder, name, family, family.settings(config), tokenizer_json, tokenizer)
    return Model(architecture, tensors, None, card, tokenizer, tuple(files))


def _is_copy(one: StoredTensor, other: StoredTensor) -> bool:
    """By a sample, since a head that was trained on its own differs everywhere."""
    if (one.type_name, one.shape) != (other.type_name, other.shape):
        return False
    size = min(one.size_bytes, 4096)
    starts = ((one.size_bytes - size) * step // 16 for step in range(17))
    return all(
        one.file.read(one.offset + at, size).data == other.file.read(other.offset + at, size).data for at in starts
    )


def _language_tensors(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Without a vision tower, and without RoPE's frequencies, which old checkpoints store and the settings give."""
    return {
        name.replace("language_model.", ""): tensor
        for name, tensor in stored.items()
        if not name.removeprefix("model.").startswith(_TOWERS) and not name.endswith("rotary_emb.inv_freq")
    }


def read_config(folder: Path, ctx_size: int = MAX_CONTEXT) -> tuple[Fields, Family, Architecture]:
    if not (folder / CONFIG).exists():
        if (folder / "adapter_config.json").exists():
            raise ModelError("it is an adapter, not a language model; merge it into its base model first")
        hint = "; give one of its .gguf files" if any(folder.glob("*.gguf")) else ""
        raise ModelError(f"the folder has no {CONFIG}{hint}")
    config = _read_json(folder / CONFIG)
    with reading(CONFIG):
        family = find_family(config.text("model_type"), MODEL_TYPES)
        for name in config.texts("architectures", []):
            if not str(name).endswith(family.classes):
                raise ModelError(f"it is a {shown(name)}, not a model that writes text, embeds or reranks")
        if config.section("quantization_config").get("quant_method") not in family.quantisations:
            config.only("quantization_config")
        family = family.within(ctx_size, family.settings(config))
        architecture = family.from_config(family.settings(config))
        architecture.check()
    return config, family, architecture


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        if not (folder / WEIGHTS).exists() and any(folder.glob("pytorch_model*.bin")):
            raise ModelError("its weights are pickled (.bin); only safetensors are supported")
        return [WEIGHTS]
    weight_map = _read_json(folder / WEIGHTS_INDEX).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) and file.isprintable() and "/" not in file for file in files):
        raise ModelError(f"{WEIGHTS_INDEX}: weight_map must map tensors to files in the same folder")
    return sorted(set(files))


def _read_json(path: Path, *, optional: bool = False) -> Fields:
    with reading(path.name):
        return Fields({} if optional and not path.exists() else json_object(read_text(path)))


def _card(
    folder: Path, name: str, family: Family, config: Fields, tokenizer_json: str, tokenizer: Tokenizer
) -> ModelCard:
    vocab_size = tokenizer.vocab_size
    with reading(CONFIG):
        context = family.trained_context(config)
        starts, ends = (cards.token_ids(config, f"{role}_token_id", vocab_size) for role in ("bos", "eos"))

    generation = _read_json(folder / "generation_config.json", optional=True)
    with reading("generation_config.json"):
        ends = cards.token_ids(generation, "eos_token_id", vocab_size) + ends
        suppressed = cards.token_ids(generation, "suppress_tokens", vocab_size)
        sampling = cards.sampling_defaults(generation, _SAMPLING)
        if not generation.flag("do_sample", True):
            sampling["temperature"] = 0.0

    settings = _read_json(folder / "tokenizer_config.json", optional=True)
    with reading("tokenizer_config.json"):
        # The chat template spells these two, so the tokenizer's names come before the config's ids.
        starts = _named_token(settings, "bos_token", tokenizer) + starts
        ends = _named_token(settings, "eos_token", tokenizer) + ends
        add_bos = settings.flag("add_bos_token", bool(starts) and tokenizer.frames_text_with(starts[0]))
        template = _inline_template(settings)
    if (folder / "chat_template.jinja").exists():
        with reading("chat_template.jinja"):
            template = read_text(folder / "chat_template.jinja")
    if not template:  # some models that also see keep theirs only with the processor
        processor = _read_json(folder / "chat_template.json", optional=True)
        with reading("chat_template.json"):
            template = _inline_template(processor)

    return ModelCard(
        name=name,
        tokenizer_json=tokenizer_json,
        vocab_size=vocab_size,
        chat_template=template or None,
        bos_token=starts[0] if starts else None,
        eos_token=ends[0] if ends else None,
        add_bos=add_bos and bool(starts),
        end_tokens=cards.end_tokens(tokenizer, ends),
        suppressed_tokens=tuple(suppressed),
        sampling_defaults=sampling,
        trained_context=context,
        context_limit=context,
    )


def _named_token(settings: Fields, key: str, tokenizer: Tokenizer) -> list[int]:
    value = settings.get(key)
    text = value.get("content") if isinstance(value, dict) else value
    if not text:
        return []
    token = tokenizer.token_id(text) if isinstance(text, str) else None
    if token is None:
        raise ModelError(f"{key} {shown(text)} is not a token")
    return [token]


def _inline_template(settings: Fields) -> str:
    templates: Any = settings.get("chat_template")
    if not isinstance(templates, list):
        return settings.text("chat_template", "")
    for entry in templates:
        match entry:
            case {"name": "default", "template": str(template)}:
                return template
    raise ModelError("chat_template lists no template named default")
