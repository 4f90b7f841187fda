"""The parts of a tokenizer.json for the two kinds of vocabulary that encoders have."""

import base64
from collections.abc import Collection
from typing import Any

from bonsaiq.models.fields import Fields
from bonsaiq.protocol.errors import ModelError


def word_piece(fields: Fields, vocab: dict[str, int], whole: Collection[int]) -> dict[str, Any]:
    """GGUF marks a word's start, where WordPiece marks what goes on. The tokens in `whole` have no mark."""
    respelt = {
        text if token in whole else text[1:] if text.startswith("▁") else "##" + text: token
        for text, token in vocab.items()
    }
    unknown = fields.integer("unknown_token_id", 100, low=0)
    if not (unknown_text := next((text for text, token in respelt.items() if token == unknown), None)):
        raise ModelError(f"tokenizer.ggml.unknown_token_id is {unknown}, which is not a token")
    lower_case = fields.flag("normalizer.lowercase", True)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": fields.flag("normalizer.strip_accents", lower_case),
            "lowercase": lower_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown_text,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": respelt,
        },
    }


def unigram(fields: Fields, texts: list[str]) -> dict[str, Any]:
    scores = fields.array("scores", "f").tolist()
    if len(scores) != len(texts):
        raise ModelError(f"tokenizer.ggml.scores has {len(scores)} entries for {len(texts)} tokens")
    normalizer = None
    if "precompiled_charsmap" in fields:
        table = base64.b64encode(fields.array("precompiled_charsmap").astype("u1").tobytes()).decode()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": table}
    scheme = "always" if fields.flag("add_space_prefix", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    squeeze = [{"type": "WhitespaceSplit"}] if fields.flag("remove_extra_whitespaces", False) else []
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*squeeze, spaces]},
        "decoder": spaces,
        "model": {
            "type": "Unigram",
            "unk_id": fields.integer("unknown_token_id", 3, low=0, high=len(texts) - 1),
            "vocab": list(zip(texts, scores, strict=True)),
        },
    }
