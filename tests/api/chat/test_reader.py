import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.api.chat.reader import ReplyReader
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.markup import Reasoning
from tests.api.served import END_THINK, IM_START, REFERENCE, THINK, served

OPENED = Reasoning(end=[END_THINK])
SHUT = Reasoning(end=[END_THINK], starts=[[THINK]])


def encode(*parts):
    encode_text = served().tokenizer.encode
    return [
        token for part in parts for token in (encode_text(part, parse_special=True) if type(part) is str else [part])
    ]


def text_of(tokens):
    tokenizer = served().tokenizer
    return tokenizer.decode(token for token in tokens if token not in tokenizer.control_tokens)


def reader_of(reasoning):
    return ReplyReader(served(), Generation(prompt=[0], max_tokens=99, reasoning=reasoning), None)


def split(reasoning, calls):
    reader = reader_of(reasoning)
    parts = [*(reader.feed(tokens, text) for tokens, text in calls), reader.flush()]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts)


LEAD_BYTE = served().tokenizer.pieces.index(b"\xe3")
CASES = [
    (OPENED, encode("Hm.\n</think>\n\nYes."), ("Hm.", "Yes.")),
    (OPENED, encode("\n</think>\n\nYes.\n"), ("", "Yes.\n")),
    (OPENED, encode(" one\n\ntwo \n"), ("one\n\ntwo", "")),
    (OPENED, encode("盆栽</think>🌳</think>"), ("盆栽", "🌳</think>")),
    (OPENED, encode("a</", "think>b</think>c"), ("a</think>b", "c")),
    (OPENED, encode("a", IM_START, LEAD_BYTE, "</think>b"), ("a\ufffd", "b")),
    (OPENED, encode("a</think>\n", "\n", "\n", "  b"), ("a", "\n  b")),
    (OPENED, encode("a</think> b"), ("a", " b")),
    (SHUT, encode("<think>\nHm.\n</think>\n\nYes."), ("Hm.", "Yes.")),
    (SHUT, encode("\nYes <think>x</think>"), ("", "\nYes <think>x</think>")),
]


@pytest.mark.parametrize(("reasoning", "tokens", "expected"), CASES)
@given(data=st.data())
def test_one_result_however_tokens_and_text_arrive(reasoning, tokens, expected, data):
    """Text may lag behind its tokens by any amount, as it does while it might be a stop string."""
    text = text_of(tokens)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(tokens)))))
    calls, sent_tokens, sent_chars = [], 0, 0
    for cut in cuts:
        certain = len(text_of(tokens[:cut]).rstrip("\ufffd"))
        chars = data.draw(st.integers(sent_chars, max(sent_chars, certain)))
        calls.append((tokens[sent_tokens:cut], text[sent_chars:chars]))
        sent_tokens, sent_chars = cut, chars
    calls.append((tokens[sent_tokens:], text[sent_chars:]))
    assert split(reasoning, calls) == expected


def test_a_recorded_reply():
    case = REFERENCE[2]
    assert split(OPENED, [(case["tokens"], case["text"])]) == (
        "The story needs a fox and a tree.",
        case["message"]["content"],
    )


def test_text_is_not_held_back():
    reader = reader_of(OPENED)
    assert reader.feed(encode("a <"), "a <").reasoning == "a <"
    assert reader.feed(encode("</think>\n\nb"), "</think>\n\nb").content == "b"
