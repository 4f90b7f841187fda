"""A model from a GGUF file."""

from dataclasses import replace
from pathlib import Path

from bonsaiq.models import cards
from bonsaiq.models.architecture import MAX_CONTEXT, MAX_VOCAB
from bonsaiq.models.description import Model
from bonsaiq.models.encoders.gguf import is_encoder, load_encoder
from bonsaiq.models.families.base import FAMILIES, Family, find_family
from bonsaiq.models.fields import Fields
from bonsaiq.models.files import ModelFile
from bonsaiq.models.gguf.file import GgufFile, Opener
from bonsaiq.models.gguf.hadamard import read_hadamard
from bonsaiq.models.gguf.parts import read_parts
from bonsaiq.models.gguf.vocabulary import Vocabulary, read_vocabulary
from bonsaiq.models.roles import EMBEDDING, split_name, tensor_shapes
from bonsaiq.models.tensors import select_tensors, stacks
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import ModelError
from bonsaiq.protocol.recommended import BONSAI_2_27B, BONSAI_2_SMALL
from bonsaiq.text.tokenizer import Tokenizer

# Bonsai 2 and 2.5 are known by their rotation and their sizes, since a file's general.name may be anything.
_BONSAI_2_VOCAB, _WIDTH_OF_27B = 248_320, 5120
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def load_gguf(path: Path, name: str, open_file: Opener = ModelFile, *, ctx_size: int = MAX_CONTEXT) -> Model:
    file = read_parts(path, open_file)
    family, keys = read_family(file.metadata)
    family = family.within(ctx_size, keys)
    mtp, stored_layers = family.mtp_layers(keys), {split_name(name)[0] for name in file.tensors}
    if mtp and 0 not in stored_layers:
        raise ModelError("it holds only an MTP head; give it as --mtp, beside the model's main file")
    architecture = family.from_gguf(keys, _vocab_size(file))
    architecture.check()
    if is_encoder(file, name, family, keys, architecture):
        return load_encoder(file, name, family, keys, architecture)
    if mtp and mtp.start in stored_layers:
        architecture = architecture.with_draft_head()

    # Drafts of any depth come from the first MTP layer.
    stored = {name: tensor for name, tensor in file.tensors.items() if split_name(name)[0] not in mtp[1:]}
    architecture, stored = family.gguf_tensors(architecture, stored)
    shapes = tensor_shapes(architecture)
    tensors = select_tensors(shapes, stored, family.gguf_name)
    if hadamard := read_hadamard(file.metadata, file.tensors):
        parts = stacks(shapes)
        rotated = {part for listed in hadamard.rotated for part in parts.get(listed, [listed])}
        hadamard = replace(hadamard, rotated=frozenset(rotated & shapes.keys()))
    context = keys.integer("context_length", high=MAX_CONTEXT)
    vocabulary = read_vocabulary(file.metadata)
    tokenizer = cards.checked_tokenizer(vocabulary.tokenizer_json, architecture.vocab_size)
    card = _card(file.metadata, name, vocabulary, tokenizer, context)
    if hadamard and architecture.vocab_size == _BONSAI_2_VOCAB:
        advice = BONSAI_2_27B if architecture.width >= _WIDTH_OF_27B else BONSAI_2_SMALL
        card = card.model_copy(update={"sampling_advice": advice})
    return Model(architecture, tensors, hadamard, card, tokenizer, file.parts)


def read_family(metadata: Fields) -> tuple[Family, Fields]:
    """The family, and the keys under its name."""
    name, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if name == "clip" or kind in ("mmproj", "adapter"):
        found = "an adapter" if kind == "adapter" else "a vision projector"
        raise ModelError(f"it is {found}, not a language model; give the model's main file")
    return find_family(name, FAMILIES), metadata.under(name + ".")


def _vocab_size(file: GgufFile) -> int:
    if EMBEDDING not in file.tensors:
        raise ModelError(f"tensor {EMBEDDING} is missing")
    rows = file.tensors[EMBEDDING].shape[-1]
    if not 1 <= rows <= MAX_VOCAB:
        raise ModelError(f"it has {rows:,} tokens; supported are 1 to {MAX_VOCAB:,}")
    return rows


def _card(metadata: Fields, name: str, vocabulary: Vocabulary, tokenizer: Tokenizer, context: int) -> ModelCard:
    def token(role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        return metadata.integer(key, low=0, high=tokenizer.vocab_size - 1) if key in metadata else None

    suppressed = metadata.array(_SUPPRESSED).tolist() if _SUPPRESSED in metadata else []
    return ModelCard(
        name=name,
        tokenizer_json=vocabulary.tokenizer_json,
        vocab_size=tokenizer.vocab_size,
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        bos_token=token("bos"),
        eos_token=token("eos"),
        add_bos=vocabulary.add_bos and token("bos") is not None,
        end_tokens=cards.end_tokens(tokenizer, map(token, ("eos", "eot", "eom"))),
        suppressed_tokens=tuple(cards.token_ids(Fields({_SUPPRESSED: suppressed}), _SUPPRESSED, tokenizer.vocab_size)),
        sampling_defaults=cards.sampling_defaults(metadata.under("general.sampling."), _SAMPLING),
        trained_context=context,
        context_limit=context,
    )
