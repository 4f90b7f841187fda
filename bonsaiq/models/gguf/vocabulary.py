"""A tokenizer.json from the tokenizer.ggml.* keys, which gives the ids that llama.cpp gives."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from bonsaiq.models.cards import end_of_turn
from bonsaiq.models.fields import Fields, shown
from bonsaiq.protocol.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES


@dataclass(frozen=True)
class _PreTokenizer:
    """What a name in tokenizer.ggml.pre stands for."""

    pattern: str
    # Every digit is cut out before the pattern applies.
    lone_digits: bool = False
    # A word that is in the vocabulary is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    add_bos: bool = False


PRE_TOKENIZERS = {
    "qwen35": _PreTokenizer(_QWEN35),
    "qwen2": _PreTokenizer(_QWEN2),
    "dbrx": _PreTokenizer(_LLAMA3),
    "gpt-2": _PreTokenizer(_GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer(_GPT2, lone_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _PreTokenizer(_LLAMA3, whole_words=True, add_bos=True)),
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    add_bos: bool


def read_vocabulary(metadata: Fields) -> Vocabulary:
    fields = metadata.under("tokenizer.ggml.")
    kind = fields.text("model")
    fields.only("model", "gpt2", "llama")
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
    for text in end_of_turn(vocab):
        types[vocab[text]] = _CONTROL
    added = [
        {"id": token, "content": texts[token], "special": types[token] != _USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token in used
        if types[token] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]

    if kind == "llama":
        parts, add_bos = _sentencepiece(fields, vocab, types), True
    else:
        pre = _pre_tokenizer(fields.text("pre"))
        parts, add_bos = _byte_level(fields, vocab, pre), pre.add_bos
    document = {"version": "1.0", "added_tokens": added, "normalizer": None, "post_processor": None, **parts}
    tokenizer_json = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return Vocabulary(tokenizer_json, fields.flag("add_bos_token", add_bos))


def _pre_tokenizer(name: str) -> _PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise ModelError(f"the pre-tokenizer {shown(name)} is not supported; supported are {', '.join(PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]


def _byte_level(fields: Fields, vocab: dict[str, int], pre: _PreTokenizer) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    digits = [{"type": "Digits", "individual_digits": True}] if pre.lone_digits else []
    split = {"type": "Split", "pattern": {"Regex": pre.pattern}, "behavior": "Isolated", "invert": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*digits, split, byte_level]},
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
    prefix = [{"type": "Prepend", "prepend": "▁"}] if fields.flag("add_space_prefix", True) else []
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
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": [pair[3:] for pair in ranked]},
    }
