import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.text.tokenizer import Tokenizer
from tests.support.paths import DATA

SOURCE = (DATA / "sapling/tokenizer.json").read_text()
SAPLING = Tokenizer(SOURCE, 768)


def test_prompts_get_llama_cpps_ids():
    for case in json.loads((DATA / "sapling/reference.json").read_text()):
        assert SAPLING.encode(case["prompt"], parse_special=True) == case["prompt_ids"]
        assert SAPLING.decode(case["tokens"]).removesuffix("<|im_end|>") == case["text"]


def test_pieces_cover_every_row():
    assert len(SAPLING.pieces) == 768
    assert {bytes([byte]) for byte in range(256)} <= set(SAPLING.pieces)
    assert SAPLING.pieces[750] == b"<|im_end|>"
    assert set(SAPLING.pieces[757:]) == {b""}
    assert SAPLING.control_tokens == {748, 749, 750}


@pytest.mark.parametrize(
    ("text", "token"), [("<think>", 755), ("<|im_end|>", 750), (" ", 220), ("Ġ", None), ("", None), ("\ud800", None)]
)
def test_token_id(text, token):
    assert SAPLING.token_id(text) == token


@given(st.lists(st.sampled_from([*SAPLING.added_tokens, "<|", "im_end", "|>"]) | st.text(max_size=4)).map("".join))
def test_typed_text_survives_and_never_becomes_a_control_token(text):
    tokens = SAPLING.encode(text, parse_special=False)
    assert SAPLING.control_tokens.isdisjoint(tokens)
    assert SAPLING.decode(tokens) == text == SAPLING.decode(SAPLING.encode(text, parse_special=True))


def test_a_control_token_that_merges_reach_is_spelled_out():
    source = json.loads(SOURCE)
    control = source["model"]["vocab"]["im"]
    source["added_tokens"].append({**source["added_tokens"][0], "id": control, "content": "im"})
    tokenizer = Tokenizer(json.dumps(source), 768)
    assert tokenizer.encode("im", parse_special=True) == [control]
    assert tokenizer.encode("im", parse_special=False) == [tokenizer.token_id("i"), tokenizer.token_id("m")]


def test_an_added_token_that_the_model_lacks_is_plain_text():
    """Gemma 3 1B has the image token of its larger sizes, and no row for it."""
    last = max(SAPLING.added_tokens, key=SAPLING.added_tokens.get)
    tokenizer = Tokenizer(SOURCE, SAPLING.added_tokens[last])
    assert tokenizer.added_tokens.keys() == SAPLING.added_tokens.keys() - {last}
    tokenizer._encoder = None  # As when its tables were remembered.
    tokens = tokenizer.encode(last, parse_special=True)
    assert max(tokens) < tokenizer.vocab_size and tokenizer.decode(tokens) == last


def test_gemmas_added_runs_of_spaces_are_spaces():
    added = json.loads(SOURCE)["added_tokens"][0]
    source = {
        "version": "1.0",
        "added_tokens": [added | {"id": 3, "content": "▁▁", "special": False}, added | {"id": 4, "content": "<a▁b>"}],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        "model": {"type": "BPE", "vocab": {"x": 0, "y": 1, "▁": 2, "▁▁": 3}, "merges": [["▁", "▁"]]},
    }
    tokenizer = Tokenizer(json.dumps(source), 5)
    assert tokenizer.encode("x  y", parse_special=False) == [0, 3, 1]
    assert tokenizer.decode([0, 3, 1, 4]) == "x  y<a▁b>"


def test_a_files_truncation_is_not_applied():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = Tokenizer(json.dumps(json.loads(SOURCE) | {"truncation": truncation}), 768)
    assert len(tokenizer.encode("12345", parse_special=False)) == 5


def test_long_runs_of_blanks():
    assert SAPLING.decode(SAPLING.encode(" " * 300_000 + "x", parse_special=False)) == " " * 300_000 + "x"
    with pytest.raises(ValueError, match="too long a run of white space"):
        SAPLING.encode(" " * 1_500_000 + "x", parse_special=False)


def test_a_lone_surrogate_is_a_value_error():
    with pytest.raises(ValueError, match="surrogates"):
        SAPLING.encode("a\ud800", parse_special=False)
