"""What is refused before a job is queued, beyond the syntax."""

import pytest

from bonsaiq.grammar.gbnf.check import check_source
from bonsaiq.protocol.constraint import GbnfSource, Trigger
from bonsaiq.protocol.errors import InvalidRequest
from tests.support.toy_vocabulary import TOY


@pytest.mark.parametrize(
    ("terminal", "said"),
    [
        ("<tool>", "column 22: `<tool>` is not one token"),
        (f"!<[{len(TOY.pieces)}]>", "column 22: this token id is not in the model's vocabulary"),
        (f"<[{'9' * 5000}]>", "not in the model's vocabulary"),
    ],
    ids=["spelling", "id", "huge id"],
)
def test_a_token_terminal_must_be_a_token_of_the_model(terminal, said):
    known = "root ::= <think>"
    check_source(GbnfSource(text=known), TOY)
    with pytest.raises(InvalidRequest, match=said):
        check_source(GbnfSource(text=f'{known} "a" {terminal}'), TOY)


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        ("token", len(TOY.pieces), "id below"),
        ("token", -1, "id below"),
        ("token", "a", "id below"),
        ("word", "", "1 to 2048 characters"),
        ("word", 7, "1 to 2048 characters"),
        ("word", "\ud800", "surrogates"),
        ("pattern", "a" * 3000, "1 to 2048 characters"),
        ("pattern", "(a", "missing \\)"),
        ("pattern", "a(?=b)", "look-around"),
        ("pattern_full", r"(a)\1", "back-references"),
        ("pattern", "[ab]{1000}" * 6, "limit of 5000 steps"),
        ("pattern", r"\pL{1000}", "too large"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_trigger_that_could_not_work(kind, value, said):
    triggers = (Trigger(kind="word", value="fine"), Trigger(kind=kind, value=value))
    with pytest.raises(InvalidRequest, match=f"trigger 1: .*{said}"):
        check_source(GbnfSource(text='root ::= "a"', triggers=triggers), TOY)


def test_too_many_triggers():
    with pytest.raises(InvalidRequest, match="at most 64"):
        check_source(GbnfSource(text='root ::= "a"', triggers=(Trigger(kind="word", value="a"),) * 65), TOY)
