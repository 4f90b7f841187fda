"""An embedding model or a reranker from a GGUF file, which keeps the pooling, but no prompts and no shorter limit."""

from dataclasses import replace

from bonsaiq.models import cards
from bonsaiq.models.architecture import MAX_CONTEXT, Architecture, Projection
from bonsaiq.models.description import Model
from bonsaiq.models.encoders import parts
from bonsaiq.models.families.base import Family
from bonsaiq.models.fields import Fields
from bonsaiq.models.gguf.file import GgufFile
from bonsaiq.models.gguf.vocabulary import read_vocabulary
from bonsaiq.models.roles import tensor_shapes
from bonsaiq.models.tensors import select_tensors
from bonsaiq.protocol.encoder import Encoder, Frame, Pooling, Task
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_SCORES = "cls.output.weight"


def is_encoder(file: GgufFile, name: str, family: Family, keys: Fields, a: Architecture) -> bool:
    return family.may_encode and bool(a.both_ways or _pooling(keys) or _named_task(file, name))


def load_encoder(file: GgufFile, name: str, family: Family, keys: Fields, a: Architecture) -> Model:
    tokenizer_json = read_vocabulary(file.metadata).tokenizer_json
    tokenizer, stored = cards.checked_tokenizer(tokenizer_json, a.vocab_size), dict(file.tensors)
    pooling, has_head = _pooling(keys), _SCORES in stored or "cls.weight" in stored
    if a.both_ways:
        ranks = has_head or pooling == _RANK
        encoder = _bert(file.metadata.under("tokenizer.ggml."), tokenizer, a, pooling, ranks=ranks)
        if ranks:
            if "cls.weight" not in stored:
                raise ModelError(
                    "it was converted without its pooler, so its scores would be wrong; use the checkpoint"
                )
            a = parts.with_classifier(a)
    elif has_head or pooling == _RANK or (not pooling and _named_task(file, name) == "rerank"):
        encoder = parts.judge(tokenizer)
        if scores := stored.pop(_SCORES, None):
            stored["projection.0.weight"] = scores
            a = replace(a, projections=(Projection(a.width, 2 if scores.shape[1:] == (2,) else 1),))
    else:
        encoder = _decoder(tokenizer, a, pooling)

    tensors = select_tensors(tensor_shapes(a), stored, family.gguf_name)
    if encoder.labels and not a.projections:
        a, tensors = parts.with_verdict(a, tensors, [parts.needed_token(tokenizer, word) for word in ("yes", "no")])
    card = parts.encoder_card(name, tokenizer_json, a, encoder, keys.integer("context_length", high=MAX_CONTEXT))
    return Model(a, parts.without_output(tensors), None, card, tokenizer, file.parts)


def _pooling(keys: Fields) -> int:
    return keys.integer("pooling_type", 0, low=0, high=_RANK)


def _named_task(file: GgufFile, name: str) -> Task | None:
    return parts.named_task(name, file.metadata.text("general.name", ""))


def _bert(vocabulary: Fields, tokenizer: Tokenizer, a: Architecture, pooling: int, *, ranks: bool) -> Encoder:
    """Files name the frame's tokens under various keys, or not at all, yet no such model works without them."""
    is_bert = vocabulary.text("model") == "bert"
    texts = ("[CLS]", "[SEP]") if is_bert else ("<s>", "</s>")
    first, last = (
        vocabulary.integer(key, tokenizer.added_tokens.get(text), low=0, high=a.vocab_size - 1)
        for key, text in zip(("bos_token_id", "seperator_token_id" if is_bert else "eos_token_id"), texts, strict=True)
    )
    if not ranks:
        frame = Frame(before=(first,), after=(last,))
        return Encoder(task="embed", dimensions=a.width, frame=frame, pooling=(_POOLINGS.get(pooling, "mean"),))
    frame = Frame(before=(first,), between=(last,) if is_bert else (last, last), after=(last,))
    return Encoder(task="rerank", dimensions=1, frame=frame, pooling=("cls",), typed_pairs=is_bert and a.type_rows > 1)


def _decoder(tokenizer: Tokenizer, a: Architecture, pooling: int) -> Encoder:
    """Qwen3-Embedding. Its last token is not the one that the file names as its end."""
    return Encoder(
        task="embed",
        dimensions=a.width,
        frame=Frame(after=(parts.needed_token(tokenizer, "<|endoftext|>"),)),
        pooling=(_POOLINGS.get(pooling, "lasttoken"),),
        prompts={"query": f"Instruct: {parts.SEARCH_TASK}\nQuery:", "document": ""},
    )
