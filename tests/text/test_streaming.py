"""Streamed text equals whole text, however characters and stop strings are split over tokens."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bonsaiq.text.detokenizer import Detokenizer
from bonsaiq.text.stops import StopStrings
from bonsaiq.text.tokenizer import Tokenizer
from tests.support.paths import DATA

SAPLING = Tokenizer((DATA / "sapling/tokenizer.json").read_text(), 768)


class Pieces:
    """A vocabulary whose token i is the i-th piece."""

    control_tokens = frozenset()

    def __init__(self, pieces):
        self.pieces = pieces


def stream(pieces, stops):
    detokenizer, cutter = Detokenizer(Pieces(pieces)), StopStrings(stops)
    parts = [cutter.push(detokenizer.push(token)) for token in range(len(pieces))]
    return [*parts, cutter.push(detokenizer.flush()) + cutter.flush()], cutter.matched


def whole(data, stops):
    text = data.decode(errors="replace")
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            stop = max(hits, key=len)
            return text[: end - len(stop)], stop
    return text, None


# Stray continuation bytes, cut characters, an overlong form, a surrogate and a code point past the last.
INVALID = [b"\x80", b"\xc3", b"\xe7\x9b", b"\xf0\x9f\x8c", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xff"]
CHARACTERS = "aabé盆🌳\ufffd"
DATA_BYTES = st.lists(st.sampled_from([character.encode() for character in CHARACTERS * 3] + INVALID)).map(b"".join)


@st.composite
def bytes_and_stops(draw):
    """Most stop strings are cut from the text, so that they match and overlap."""
    data = draw(DATA_BYTES)
    text = data.decode(errors="replace")
    spans = draw(st.lists(st.tuples(st.integers(0, min(len(text), 6)), st.integers(1, 5)), max_size=4))
    return data, [text[start : start + size] for start, size in spans] + [draw(st.text(CHARACTERS, max_size=4))]


@settings(max_examples=500)
@given(bytes_and_stops(), st.lists(st.integers(0, 5)))
@example((b"aaab", ["aab"]), [1, 1, 1])
@example((b"a\xf0\x9f", ["a\ufffd"]), [2])
def test_any_split_and_any_token_limit_give_the_whole_text(case, sizes):
    data, stops = case
    pieces = []
    for size in sizes:
        pieces, data = [*pieces, data[:size]], data[size:]
    pieces.append(data)
    for limit in range(len(pieces) + 1):
        parts, matched = stream(pieces[:limit], stops)
        assert ("".join(parts), matched) == whole(b"".join(pieces[:limit]), stops)


@pytest.mark.parametrize(
    ("pieces", "stops", "parts", "matched"),
    [
        ([b"x\xf0\x9f", b"\x8c", b"\xb3y"], [], ["x", "", "🌳y", ""], None),
        ([b"x\xf0\x9f"], [], ["x", "\ufffd"], None),
        ([b"a E", b"N", b"D b", b"more"], ["END"], ["a ", "", "", "", ""], "END"),
        ([b"a E", b"N", b"E", b"x"], ["END"], ["a ", "", "EN", "Ex", ""], None),
        ([b"a E", b"N"], ["END"], ["a ", "", "EN"], None),
        ([b"xabc"], ["abc", "b"], ["xa", ""], "b"),
        ([b"xabc"], ["bc", "abc"], ["x", ""], "abc"),
    ],
)
def test_text_is_released_as_soon_as_it_is_certain(pieces, stops, parts, matched):
    assert stream(pieces, stops) == (parts, matched)


def test_control_tokens_are_silent_and_markers_are_not():
    detokenizer = Detokenizer(SAPLING)
    tokens = [*SAPLING.encode("<think>盆<|im_start|>栽", parse_special=True), 767]
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == "<think>盆栽"
