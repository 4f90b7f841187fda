"""A large vocabulary's tables are built once, and are the same from a file."""

import json

import pytest
import tokenizers

from bonsaiq import cache_files
from bonsaiq.models.fields import Fields
from bonsaiq.models.gguf import vocabulary
from bonsaiq.text.tables import BYTE_ALPHABET, LEAST_REMEMBERED_TOKENS
from bonsaiq.text.tokenizer import Tokenizer

LETTERS = BYTE_ALPHABET[48:123]
PAIRS = [(first, second) for first in LETTERS for second in LETTERS]
TOKENS = [*BYTE_ALPHABET, *map("".join, PAIRS), "<|im_end|>"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    assert len(TOKENS) > LEAST_REMEMBERED_TOKENS
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "bonsaiq"


def read(pre="gpt-2", tokens=TOKENS):
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": list(map(" ".join, PAIRS))}
    metadata = Fields({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return Tokenizer(vocabulary.read_vocabulary(metadata).tokenizer_json, len(tokens) + 3)


def facts(tokenizer):
    looked_up = tokenizer.token_id("ab"), tokenizer.tokens_beyond("<"), tokenizer.byte_by_byte(b"\xffa")
    return tokenizer.pieces, tokenizer.added_tokens, tokenizer.control_tokens, looked_up


def test_a_second_start_builds_nothing_until_text_is_encoded(monkeypatch):
    first = read()
    assert first.token_id("ab") == TOKENS.index("ab") and len(first.tokens_beyond("<")) == len(LETTERS)
    with monkeypatch.context() as patch:
        patch.delattr(tokenizers, "Tokenizer")
        patch.delattr(json, "dumps")
        second = read()
        assert facts(second) == facts(first)
    assert second.encode("abc<|im_end|>", parse_special=True) == [TOKENS.index("ab"), ord("c"), len(TOKENS) - 1]


@pytest.mark.parametrize("pair", [False, True])
def test_a_second_start_knows_an_encoders_frame_without_compiling(monkeypatch, pair):
    read().framing(pair=pair)
    monkeypatch.delattr(tokenizers, "Tokenizer")
    tokens, _, texts = read().framing(pair=pair)
    assert tokens == tuple(b"ab"[: 1 + pair]) and texts == tuple((token,) for token in tokens)


def test_another_vocabulary_never_gets_these_tables():
    assert len(read().encode("12", parse_special=False)) == 1
    assert len(read(pre="smollm").encode("12", parse_special=False)) == 2
    assert read(tokens=[*TOKENS[:-1], "<|end|>"]).pieces[len(TOKENS) - 1] == b"<|end|>"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"ab", b"ba")])
def test_a_damaged_file_is_made_again(cache, damage):
    expected = facts(read())
    files = {path: path.read_bytes() for path in cache.glob("*/*")}
    assert len(files) == 2
    for path, data in files.items():
        path.write_bytes(damage(data))
    assert facts(read()) == expected
    assert {path: path.read_bytes() for path in cache.glob("*/*")} == files


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("not a folder")
    assert read().token_id("ab") == TOKENS.index("ab")


def test_the_cache_is_bounded_and_follows_the_code(cache, tmp_path):
    code = tmp_path / "code.py"
    for release in range(cache_files.MOST_FILES + 5):
        code.write_text(str(release))
        assert cache_files.remembered("kind", b"same", [code], code.read_bytes) == code.read_bytes()
    assert len(list(cache.glob("kind/*"))) == cache_files.MOST_FILES
