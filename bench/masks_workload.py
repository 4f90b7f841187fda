"""The vocabularies and walks on which masks are timed."""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from bonsaiq.models.load import load_model
from bonsaiq.text.tables import BYTE_ALPHABET
from bonsaiq.worker.reply.constraints.base import ConstraintError
from tests.support import gguf_writer
from tests.support.paths import SMOLLM


def is_whole_text(piece):
    return piece.decode(errors="ignore").encode() == piece


class Vocabulary:
    """SmolLM2's tokens, and up to `size` more, mixed like those of a large multilingual model that also writes code."""

    def __init__(self, size):
        self._model = load_model(SMOLLM)
        tokenizer = self._model.tokenizer
        self.encode = tokenizer.encode
        self.control_tokens = tokenizer.control_tokens
        self.end_token = self._model.card.eos_token
        self.words = [piece[1:].decode() for piece in tokenizer.pieces if piece[:1] == b" " and piece[1:].isalpha()]
        self.pieces = list(tokenizer.pieces)
        if size > len(self.pieces):
            self._grow(size)
        self.whole = np.array([is_whole_text(piece) and b"\0" not in piece for piece in self.pieces])
        self.closing = np.array([any(byte in b"\"'\n)]}>" for byte in piece) for piece in self.pieces])

    def _grow(self, size):
        rng = random.Random(0)
        source = json.loads(Path(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")).read_text())
        foreign = [text.replace("▁", " ").encode() for text, _ in source["model"]["vocab"][4:-1]]
        known = dict.fromkeys(self.pieces)

        def add(count, make):
            fresh = (piece for piece in iter(make, None) if piece not in known)
            for piece in islice(fresh, count):
                known[piece] = None

        def identifier():
            return (rng.choice("....____((-/,=[\t<:\"'$") + rng.choice(self.words[:8000])).encode()

        def operators():
            marks = "".join(rng.choices("\"\"''(())[]{},,;;::..=<>-*/\\$", k=rng.randint(2, 4)))
            return (rng.choice(["", " "]) + marks + rng.choice(["", "", "\n", "\n\n", "\r\n"])).encode()

        def fragment():
            piece = rng.choice(foreign)
            return piece if piece.isascii() else rng.choice([piece[:-1], piece[-2:]])

        add(25_000, identifier)
        add(4_000, operators)
        add(1_500, fragment)
        known |= dict.fromkeys(foreign)
        self.pieces += list(known)[len(set(self.pieces)) :][: size - len(self.pieces)]

    def write_gguf(self, path):
        """Only the vocabulary, for llama.cpp."""

        def extra(token):
            return "".join(BYTE_ALPHABET[byte] for byte in self.pieces[token]), 1

        card = self._model.card
        metadata = {
            **gguf_writer.architecture_metadata(self._model.architecture, card.trained_context),
            **gguf_writer.vocabulary_metadata(json.loads(card.tokenizer_json), len(self.pieces), "smollm", extra),
            "tokenizer.ggml.bos_token_id": card.bos_token,
            "tokenizer.ggml.eos_token_id": card.eos_token,
        }
        return gguf_writer.write_gguf(path, metadata, {})


def bits(mask, size):
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=size, bitorder="little").astype(bool)


def json_walk(rng, vocabulary, steps):
    """The start of a nested document of words and numbers, compact or indented, as the tokenizer splits it."""

    def text(most):
        return " ".join(rng.choices(vocabulary.words, k=rng.randint(1, most)))

    def value(depth):
        kind = rng.randrange(8 if depth < 4 else 5)
        if kind < 3:
            return text(12) + rng.choice(["", "", ".", '\n"é"'])
        if kind < 5:
            return rng.choice([rng.randrange(10_000), round(rng.uniform(-99, 99), 2), True, False, None])
        return [value(depth + 1) for _ in range(rng.randint(0, 4))] if kind == 5 else members(depth + 1, 4)

    def members(depth, count):
        return {text(2).replace(" ", "_"): value(depth) for _ in range(count)}

    document = json.dumps(members(0, steps), indent=rng.choice([None, 2, 4]), ensure_ascii=False)
    return vocabulary.encode(document, parse_special=False)[:steps]


def random_walk(rng, vocabulary, constraint, steps):
    """Allowed tokens at random. One in four closes something, or a walk would never leave its first string."""
    walk = []
    while len(walk) < steps:
        try:
            allowed = bits(constraint.mask(), len(vocabulary.pieces)) & vocabulary.whole
        except ConstraintError:
            break
        allowed[vocabulary.end_token] = False
        if rng.random() < 0.25 and (allowed & vocabulary.closing).any():
            allowed &= vocabulary.closing
        if not allowed.any():
            break
        walk.append(int(rng.choice(np.flatnonzero(allowed))))
        constraint.accept(walk[-1])
    return walk
