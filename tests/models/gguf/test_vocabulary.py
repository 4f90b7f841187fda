import json
import os
from pathlib import Path

import pytest
import tokenizers

from bonsaiq.models.fields import Fields
from bonsaiq.models.gguf.file import read_gguf
from bonsaiq.models.gguf.vocabulary import read_vocabulary
from bonsaiq.models.load import load_model
from bonsaiq.text.tables import BYTE_ALPHABET
from bonsaiq.text.tokenizer import Tokenizer
from tests.models.vocabularies import MIXED_TEXT, RECORDED_IDS, VOCABULARIES, text_for, write_vocabulary
from tests.support.gguf_writer import vocabulary_metadata, write_gguf
from tests.support.paths import DATA, SAPLING, SMOLLM

RECORDED = json.loads(RECORDED_IDS.read_text())


def read(path):
    """The tokenizer, and whether it wants a BOS."""
    metadata = read_gguf(path).metadata
    vocabulary = read_vocabulary(metadata)
    return Tokenizer(vocabulary.tokenizer_json, len(metadata.texts("tokenizer.ggml.tokens"))), vocabulary.add_bos


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_llama_cpps(tmp_path, name):
    tokenizer, add_bos = read(write_vocabulary(tmp_path / "model.gguf", name))
    assert tokenizer.encode(text_for(name), parse_special=True) == RECORDED[name]["special"]
    assert tokenizer.encode(text_for(name), parse_special=False) == RECORDED[name]["plain"]
    assert add_bos == RECORDED[name]["add_bos"] or name == "gemma4"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-4o", ["नमस्ते", " привет", "Мир", " isn't"]),
        ("tekken", ["नमस्ते", " привет", "Мир", " isn", "'t"]),
        ("deepseek-llm", ["a", "\u3000\u3002", "b"]),
    ],
)
def test_words_are_the_makers_where_llama_cpps_are_not(name, words):
    tokens = [*BYTE_ALPHABET, *("".join(BYTE_ALPHABET[byte] for byte in word.encode()) for word in words)]
    keys = {"model": "gpt2", "pre": name, "tokens": list(dict.fromkeys(tokens)), "merges": []}
    document = json.loads(read_vocabulary(Fields({f"tokenizer.ggml.{key}": keys[key] for key in keys})).tokenizer_json)
    document["model"]["ignore_merges"] = True  # so that each word is one token
    tokenizer = Tokenizer(json.dumps(document), len(tokens))
    assert [tokenizer.decode([token]) for token in tokenizer.encode("".join(words), parse_special=False)] == words


def test_gemma_4_gets_a_bos_though_its_file_asks_for_none(tmp_path):
    metadata = read_gguf(write_vocabulary(tmp_path / "model.gguf", "gemma4")).metadata
    assert read_vocabulary(Fields({**metadata.values, "tokenizer.ggml.add_bos_token": False})).add_bos


def test_the_mixed_text_tells_the_families_apart():
    names = ["qwen35", "qwen2", "gpt-2", "smollm", "llama-bpe", "dbrx", "gpt-4o", "tekken", "sentencepiece", "phi3"]
    names += ["deepseek-llm", "deepseek-coder", "deepseek-v3", "minicpm5", "seed-coder"]
    assert len({tuple(RECORDED[name]["plain"]) for name in names}) == len(names)


def test_sentencepiece_pieces_are_bytes(tmp_path):
    tokenizer = read(write_vocabulary(tmp_path / "model.gguf", "sentencepiece"))[0]
    assert tokenizer.decode(tokenizer.encode("a  盆🌳\n<s>", parse_special=False)) == " a  盆🌳\n<s>"
    assert tokenizer.pieces[:4] == (b"<unk>", b"<s>", b"</s>", b"\0")


def assert_same_as_hugging_face(tokenizer, tokenizer_json):
    original = tokenizers.Tokenizer.from_str(tokenizer_json).compile()
    text = MIXED_TEXT + (DATA / "tensors.tsv").read_text()[:2000]
    for parse_special in (True, False):
        expected = original.encode(text, encode_special_tokens=not parse_special).ids
        assert tokenizer.encode(text, parse_special=parse_special) == expected
    assert tokenizer.pieces == Tokenizer(tokenizer_json, tokenizer.vocab_size).pieces


def test_saplings_gguf_vocabulary_equals_its_tokenizer_json():
    assert_same_as_hugging_face(load_model(str(SAPLING)).tokenizer, (DATA / "sapling/tokenizer.json").read_text())


def test_smollms_gguf_vocabulary_equals_its_tokenizer_json(tmp_path):
    card = load_model(SMOLLM).card
    metadata = vocabulary_metadata(json.loads(card.tokenizer_json), card.vocab_size, "smollm")
    path = write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama", **metadata}, {})
    tokenizer = Tokenizer(read_vocabulary(read_gguf(path).metadata).tokenizer_json, card.vocab_size)
    assert_same_as_hugging_face(tokenizer, card.tokenizer_json)


def test_added_tokens_keep_their_ids_after_padding_and_an_end_token_is_always_control():
    metadata = dict(read_gguf(SAPLING).metadata.values)
    texts, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"].copy()
    texts[765], types[765], types[750] = "a late é", 4, 4
    vocabulary = read_vocabulary(Fields(metadata | {"tokenizer.ggml.token_type": types}))
    tokenizer = Tokenizer(vocabulary.tokenizer_json, 768)
    assert tokenizer.encode("a late é", parse_special=False) == [765]
    assert tokenizer.pieces[764:767] == (b"", "a late é".encode(), b"")
    assert 750 not in tokenizer.encode("<|im_end|>", parse_special=False)


BETWEEN_TEXTS = "\n__ggml_vocab_test__\n"
PUBLISHED = ["qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "starcoder", "refact"]


@pytest.mark.parametrize("name", [*PUBLISHED, "deepseek-llm", "deepseek-coder", "gemma-4", "phi-3"])
def test_published_vocabularies_give_hugging_faces_ids(name):
    """llama.cpp's source has these vocabularies, and the ids that transformers gave for some mixed texts."""
    if not (source := os.environ.get("BONSAIQ_TEST_LLAMA_CPP")):
        pytest.skip("BONSAIQ_TEST_LLAMA_CPP does not name llama.cpp's source")
    path = Path(source) / f"models/ggml-vocab-{name}.gguf"
    tokenizer = read(path)[0]
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BETWEEN_TEXTS).split(BETWEEN_TEXTS)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, parse_special=False) for text in texts] == expected


def test_a_sentencepiece_tokenizer_json_as_transformers_writes_it():
    vocab = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    source = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": vocab[token], "special": True, **flags} for token in (0, 1)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {text: token for token, text in enumerate(vocab)},
            "merges": ["▁ a"],
        },
    }
    tokenizer = Tokenizer(json.dumps(source), len(vocab))
    assert tokenizer.encode("a é<s>a", parse_special=True) == [260, 258, 2 + 0xC3, 2 + 0xA9, 1, 259]
    assert tokenizer.decode(tokenizer.encode("a é<s>a", parse_special=False)) == " a é<s>a"
    assert tokenizer.token_id("a") == 259
