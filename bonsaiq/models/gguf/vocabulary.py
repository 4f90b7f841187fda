"""A tokenizer.json from the tokenizer.ggml.* keys, which gives the ids that llama.cpp gives."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import msgpack

from bonsaiq.cache_files import remembered
from bonsaiq.models import cards
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.gguf.encoder_vocabularies import unigram, word_piece
from bonsaiq.models.gguf.pre_tokenizers import PreTokenizer, find_pre_tokenizer
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tables import LEAST_REMEMBERED_TOKENS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# All that the conversion depends on.
_READ_KEYS = ("tokenizer.ggml.", "general.architecture")
# Phi-3's other added tokens swallow the white space after them.
_PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    add_bos: bool


def read_vocabulary(metadata: Fields) -> Vocabulary:
    """A large one is converted once, since ranking SentencePiece's merges takes seconds."""
    if len(metadata.texts("tokenizer.ggml.tokens", [])) < LEAST_REMEMBERED_TOKENS:
        return _convert(metadata)
    read = {key: value for key, value in metadata.values.items() if key.startswith(_READ_KEYS)}
    source = msgpack.packb(read, default=lambda array: [array.dtype.str, array.tobytes()])
    code = [*Path(__file__).parent.glob("*.py"), Path(cards.__file__)]
    packed = remembered("vocabularies-v1", source, code, lambda: msgpack.packb(astuple(_convert(metadata))))
    return Vocabulary(*msgpack.unpackb(packed))


def _convert(metadata: Fields) -> Vocabulary:
    fields = metadata.under("tokenizer.ggml.")
    kind = fields.text("model")
    fields.only("model", "gpt2", "llama", "gemma4", "bert", "t5")
    texts = fields.texts("tokens")
    types = fields.array("token_type").tolist() if "token_type" in fields else [_NORMAL] * len(texts)
    if len(types) != len(texts):
        raise ModelError(f"tokenizer.ggml.token_type has {len(types)} entries for {len(texts)} tokens")

    # Added tokens are in the vocabulary too, or the tokenizers library would renumber them.
    used = [token for token, text in enumerate(texts) if text and types[token] != _UNUSED]
    vocab = {texts[token]: token for token in used}
    if len(vocab) != len(used):
        [(text, _)] = Counter(texts[token] for token in used).most_common(1)
        raise ModelError(f"tokenizer.ggml.tokens holds {shown(text)} twice")
    # Some converters mislabel these, which would let a message end its own turn.
    for text in cards.end_of_turn(vocab):
        types[vocab[text]] = _CONTROL
    added = [
        {"id": token, "content": texts[token], "special": types[token] != _USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token in used
        if types[token] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]

    if kind == "gpt2":
        pre = find_pre_tokenizer(fields.text("pre"))
        parts, add_bos = _byte_level(fields, vocab, pre), fields.flag("add_bos_token", pre.add_bos)
    elif kind == "bert":
        added = [token for token in added if token["special"]]
        parts, add_bos = (
            word_piece(fields, vocab, {token for token in used if types[token] in (_UNKNOWN, _CONTROL)}),
            False,
        )
    elif kind == "t5":
        parts, add_bos = unigram(fields, texts), False
    elif kind == "gemma4":  # The model fails without a BOS, though early files ask for none.
        parts, add_bos = _by_character(vocab, fields.texts("merges"), space_prefix=False), True
    else:
        parts, add_bos = _sentencepiece(fields, vocab, types), fields.flag("add_bos_token", True)
        if metadata.get("general.architecture") == "phi3":
            added = [token | {"rstrip": token["content"] not in _PHI3_KEEP_SPACE} for token in added]
    document = {"version": "1.0", "added_tokens": added, "normalizer": None, "post_processor": None, **parts}
    return Vocabulary(json.dumps(document, ensure_ascii=False, separators=(",", ":")), add_bos)


def _byte_level(fields: Fields, vocab: dict[str, int], pre: PreTokenizer) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*pre.steps(), byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": pre.whole_words, "vocab": vocab, "merges": fields.texts("merges")},
    }


def _sentencepiece(fields: Fields, vocab: dict[str, int], types: list[int]) -> dict[str, Any]:
    """SentencePiece joins the neighbours that make the token of highest score. That is BPE, with merges so ranked."""
    scores = fields.array("scores", "f").tolist()
    if len(scores) != len(types):
        raise ModelError(f"tokenizer.ggml.scores has {len(scores)} entries for {len(types)} tokens")
    normal = {text for text, token in vocab.items() if types[token] == _NORMAL}
    if (longest := max(map(len, normal), default=0)) > 1024:
        raise ModelError(f"tokenizer.ggml.tokens holds a token of {longest} characters, and the limit is 1024")
    # Among equal scores SentencePiece takes the leftmost pair. In a run of spaces that has the longest left half.
    ranked = sorted(
        (-scores[vocab[text]], -cut, vocab[text], text[:cut], text[cut:])
        for text in normal
        for cut in range(1, len(text))
        if text[:cut] in normal and text[cut:] in normal
    )
    return _by_character(vocab, [pair[3:] for pair in ranked], space_prefix=fields.flag("add_space_prefix", True))


def _by_character(vocab: dict[str, int], merges: Sequence[Sequence[str]], *, space_prefix: bool) -> dict[str, Any]:
    """BPE over the whole text's characters. One that is no token is spelled in bytes."""
    prefix = [{"type": "Prepend", "prepend": "▁"}] if space_prefix else []
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
        },
        "pre_tokenizer": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ],
        },
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }
