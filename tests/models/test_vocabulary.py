import json

import pytest
import tokenizers

from bonsaiq.models.fields import Fields
from bonsaiq.models.gguf_file import read_gguf
from bonsaiq.models.gguf_vocabulary import read_vocabulary
from bonsaiq.models.load import load_model
from bonsaiq.text.tokenizer import Tokenizer
from tests.models.vocabularies import MIXED_TEXT, RECORDED_IDS, VOCABULARIES, write_model
from tests.support.gguf_writer import vocabulary_metadata, write_gguf
from tests.support.paths import DATA, SAPLING, SMOLLM

RECORDED = json.loads(RECORDED_IDS.read_text())


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_llama_cpps(tmp_path, name):
    model = load_model(str(write_model(tmp_path / "model.gguf", name)))
    assert model.tokenizer.encode(MIXED_TEXT, parse_special=True) == RECORDED[name]["special"]
    assert model.tokenizer.encode(MIXED_TEXT, parse_special=False) == RECORDED[name]["plain"]
    assert model.card.add_bos == name.startswith(("llama", "sentencepiece"))


def test_the_mixed_text_tells_the_families_apart():
    names = ("qwen35", "qwen2", "gpt-2", "smollm", "llama-bpe")
    assert len({tuple(RECORDED[name]["plain"]) for name in names}) == len(names)


def test_sentencepiece_pieces_are_bytes(tmp_path):
    tokenizer = load_model(str(write_model(tmp_path / "model.gguf", "sentencepiece"))).tokenizer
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
