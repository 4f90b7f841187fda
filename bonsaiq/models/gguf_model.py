"""A model from a GGUF file."""

from dataclasses import replace
from pathlib import Path

from bonsaiq.models import cards
from bonsaiq.models.description import Model
from bonsaiq.models.fields import Fields
from bonsaiq.models.gguf_architecture import mtp_layers, read_architecture, read_family
from bonsaiq.models.gguf_parts import read_parts
from bonsaiq.models.gguf_vocabulary import Vocabulary, read_vocabulary
from bonsaiq.models.hadamard import read_hadamard
from bonsaiq.models.layout import MAX_CONTEXT, check_geometry, select_tensors, stacked_in, tensor_shapes
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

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


def load_gguf(path: Path, name: str) -> Model:
    file, paths = read_parts(path)
    family = read_family(file.metadata)
    mtp = mtp_layers(file.metadata, family)
    if mtp and not any(name.startswith("blk.0.") for name in file.tensors):
        raise ModelError("it holds only an MTP head; give it as --mtp, beside the model's main file")
    architecture = read_architecture(file, family)
    check_geometry(architecture)

    # Drafts of any depth come from the first MTP layer.
    unused = tuple(f"blk.{layer}." for layer in mtp[1:])
    stored = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(unused)}
    shapes = tensor_shapes(architecture)
    tensors = select_tensors(shapes, stored, family.gguf_name)
    if hadamard := read_hadamard(file.metadata, file.tensors):
        rotated = {part for listed in hadamard.rotated for part in stacked_in(listed, shapes) or [listed]}
        hadamard = replace(hadamard, rotated=frozenset(rotated & shapes.keys()))
    context = file.metadata.integer(f"{family.name}.context_length", high=MAX_CONTEXT)
    vocabulary = read_vocabulary(file.metadata)
    tokenizer = cards.checked_tokenizer(vocabulary.tokenizer_json, architecture.vocab_size)
    card = _card(file.metadata, name, vocabulary, tokenizer, context)
    return Model(architecture, tensors, hadamard, card, tokenizer, paths)


def _card(metadata: Fields, name: str, vocabulary: Vocabulary, tokenizer: Tokenizer, context: int) -> ModelCard:
    def token(role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        return metadata.integer(key, low=0, high=tokenizer.vocab_size - 1) if key in metadata else None

    return ModelCard(
        name=name,
        tokenizer_json=vocabulary.tokenizer_json,
        vocab_size=tokenizer.vocab_size,
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        bos_token=token("bos"),
        eos_token=token("eos"),
        add_bos=vocabulary.add_bos and token("bos") is not None,
        end_tokens=cards.end_tokens(tokenizer, map(token, ("eos", "eot", "eom"))),
        sampling_defaults=cards.sampling_defaults(metadata.under("general.sampling."), _SAMPLING),
        trained_context=context,
        context_limit=context,
    )
