"""An embedding model or a reranker from a folder of sentence-transformers, or from a bare checkpoint."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bonsaiq.models import cards
from bonsaiq.models.architecture import Architecture, Projection
from bonsaiq.models.description import Model, StoredTensor, Tensor
from bonsaiq.models.encoders import parts
from bonsaiq.models.encoders.modules import Modules, has_pooling, read_modules
from bonsaiq.models.encoders.rotation import with_rotation
from bonsaiq.models.families.base import Family
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.files import ModelFile, json_object, read_text, reading
from bonsaiq.models.roles import OUTPUT, tensor_shapes
from bonsaiq.models.safetensors.file import read_safetensors
from bonsaiq.models.tensors import select_tensors
from bonsaiq.protocol.encoder import Encoder, Frame
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

_CONFIG = "config.json"
# Heads for other tasks, and buffers that only count.
_UNUSED = re.compile(r"(cls|pooler|classifier)\.|lm_head\.(?!weight)|embeddings\.(position|token_type)_ids$")


def is_encoder(folder: Path, name: str, config: Fields, family: Family, a: Architecture) -> bool:
    if not family.may_encode:
        return False
    classes = config.texts("architectures", ["ForCausalLM"])
    writes = not a.both_ways and all(str(each).endswith("ForCausalLM") for each in classes)
    return not writes or has_pooling(folder) or bool(parts.named_task(name))


def load_encoder(
    folder: Path,
    name: str,
    config: Fields,
    family: Family,
    a: Architecture,
    stored: dict[str, StoredTensor],
    files: list[ModelFile],
) -> Model:
    """`stored` is all that the checkpoint's `files` hold."""
    modules, files = read_modules(folder), list(files)
    with reading("tokenizer.json"):
        tokenizer_json = read_text(folder / "tokenizer.json")
        tokenizer_json = _lower_casing(tokenizer_json) if modules.lower_case else tokenizer_json
        tokenizer = cards.checked_tokenizer(tokenizer_json, a.vocab_size)
    with reading(_CONFIG):
        config.only("is_causal", not a.both_ways)
        classifies = any(str(each).endswith("Classification") for each in config.texts("architectures", []))
        classifies &= not modules.pooling
        if classifies and (labels := len(config.section("id2label").values) or config.integer("num_labels", 2)) != 1:
            raise ModelError(f"it sorts texts into {labels} classes, and a reranker gives one score")
        limit = family.trained_context(config)

    if classifies:
        a = parts.with_classifier(a) if a.both_ways else replace(a, projections=(Projection(a.width, 1),))
    tensors = select_tensors(tensor_shapes(a), _renamed(stored, family, a), partial(family.checkpoint_name, a))
    if classifies and a.both_ways:
        frame, is_typed = _pair_frame(tokenizer)
        encoder = Encoder(task="rerank", dimensions=1, frame=frame, pooling=("cls",))
        encoder = encoder.model_copy(update={"typed_pairs": is_typed and a.type_rows > 1})
    elif classifies or modules.verdict or not (a.both_ways or modules.pooling or parts.named_task(name) != "rerank"):
        encoder = parts.judge(tokenizer)
        if not classifies:
            if OUTPUT not in tensors and not config.flag("tie_word_embeddings", False):
                raise ModelError("tensor lm_head.weight is missing, and tie_word_embeddings is not set")
            a, tensors = parts.with_verdict(a, tensors, _verdict(modules, tokenizer))
    else:
        encoder = _embedder(modules, tokenizer, a)
        a = replace(a, projections=tuple(modules.dense.values()))
        for number, path in enumerate(modules.dense):
            with reading(f"{path}/model.safetensors"):
                files.append(ModelFile(folder / path / "model.safetensors"))
                tensors |= _dense_tensors(files[-1], a, number)

    settings = {
        "normalizes": modules.normalizes if encoder.task == "embed" else _has_sigmoid(config, modules),
        "prompts": modules.prompts,
        "default_prompt": modules.default_prompt or encoder.default_prompt,
    }
    limit = min(limit, modules.max_length or _tokenizer_limit(folder) or limit)
    card = parts.encoder_card(name, tokenizer_json, a, encoder.model_copy(update=settings), limit)
    model = Model(a, parts.without_output(tensors), None, card, tokenizer, tuple(files))
    return with_rotation(model) if a.both_ways else model


def _lower_casing(tokenizer_json: str) -> str:
    document = json_object(tokenizer_json)
    steps = [step for step in ({"type": "Lowercase"}, document.get("normalizer")) if step]
    return json.dumps(document | {"normalizer": {"type": "Sequence", "normalizers": steps}})


def _renamed(stored: dict[str, StoredTensor], family: Family, a: Architecture) -> dict[str, StoredTensor]:
    """A model with a head keeps the rest under a prefix. A decoder's names have one, and an encoder's none."""
    head = {family.checkpoint_name(a, name) for name in tensor_shapes(a) if name.startswith("projection.")}
    tensors = {}
    for name, tensor in stored.items():
        name = re.sub(r"^(bert|roberta|nomic_bert|model)\.", "", name)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        if not a.both_ways:
            name = {"lm_head.weight": name, "score.weight": "projection.0.weight"}.get(name, f"model.{name}")
        if name in head or not _UNUSED.match(name):
            tensors[name] = tensor
    return tensors


def _embedder(modules: Modules, tokenizer: Tokenizer, a: Architecture) -> Encoder:
    pooling = modules.pooling or (("mean",) if a.both_ways else ("lasttoken",))
    width = a.width * len(pooling)
    for path, dense in modules.dense.items():
        if dense.inputs != width:
            raise ModelError(f"{path}/config.json: in_features is {dense.inputs}, but {width} values come before it")
        width = dense.outputs
    width = min(width, modules.dimensions or width)
    tokens, _, [text] = tokenizer.framing(pair=False)
    before, after = _around(tokens, text)
    frame = Frame(before=before, after=after)
    return Encoder(task="embed", dimensions=width, frame=frame, pooling=pooling, pools_prompt=modules.pools_prompt)


def _pair_frame(tokenizer: Tokenizer) -> tuple[Frame, bool]:
    """And whether a document's tokens are of type 1."""
    tokens, types, [query, document] = tokenizer.framing(pair=True)
    before, rest = _around(tokens, query)
    between, after = _around(rest, document)
    return Frame(before=before, between=between, after=after), types[-1] == 1


def _around(tokens: Sequence[int], text: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    for start in range(len(tokens)):
        if text and list(tokens[start : start + len(text)]) == list(text):
            return tuple(tokens[:start]), tuple(tokens[start + len(text) :])
    raise ModelError("tokenizer.json: its post-processor does not keep the text")


def _verdict(modules: Modules, tokenizer: Tokenizer) -> tuple[int, ...]:
    if max(modules.verdict, default=0) >= tokenizer.vocab_size:
        raise ModelError(f"LogitScore names token {max(modules.verdict)}, but there are {tokenizer.vocab_size}")
    return modules.verdict or tuple(parts.needed_token(tokenizer, answer) for answer in ("yes", "no"))


def _dense_tensors(file: ModelFile, a: Architecture, number: int) -> dict[str, Tensor]:
    prefix = f"projection.{number}."
    shapes = {name: shape for name, shape in tensor_shapes(a).items() if name.startswith(prefix)}
    return select_tensors(shapes, read_safetensors(file), lambda name: name.replace(prefix, "linear."))


def _has_sigmoid(config: Fields, modules: Modules) -> bool:
    """Each release of sentence-transformers has had its own place for this."""
    with reading(_CONFIG):
        oldest = config.text("sbert_ce_default_activation_function", "Sigmoid")
        name = modules.activation or config.section("sentence_transformers").text("activation_fn", oldest)
    if not name.endswith(("Sigmoid", "Identity")):
        raise ModelError(f"the activation {shown(name)} is not supported for a score; supported are Sigmoid, Identity")
    return name.endswith("Sigmoid")


def _tokenizer_limit(folder: Path) -> int | None:
    """Files write 1e30 for none."""
    path = folder / "tokenizer_config.json"
    with reading(path.name):
        settings = Fields(json_object(read_text(path)) if path.exists() else {})
        return int(settings.number("model_max_length", 0, high=1e40)) or None
