"""Lazy grammars: each kind of trigger, the replay, and going back across the point where one fired."""

import pytest

from bonsaiq.protocol.constraint import Trigger
from bonsaiq.worker.reply.constraints.base import ConstraintError
from tests.support.toy_vocabulary import TOY, allowed_texts, toy_constraint


def lazy(grammar, kind, value, *tokens):
    return toy_constraint(f"root ::= {grammar}", *tokens, triggers=(Trigger(kind=kind, value=value),))


@pytest.mark.parametrize(
    ("grammar", "kind", "value", "tokens"),
    [
        ('<|call|> "x"', "token", TOY.CALL, ["cat", TOY.CALL]),
        ('"<|call|>" "x"', "token", TOY.CALL, ["cat", TOY.CALL]),
        ('<|call|> "x"', "word", "<|call|>", [*TOY.spell("<|call|>"), TOY.CALL]),
        ('<think> "x"', "word", "<think>", ["cat", TOY.THINK]),
        ('"cat" "x"', "word", "cat", ["12", " cat"]),
        ('"ts abx"', "word", "ts a", ["cats", " ab"]),
        ('"éx"', "word", "é", [b"a\xc3", b"\xa9"]),
        ('"b" <think> "x"', "word", "b<think>", ["ab", TOY.THINK]),
        ('"123x"', "pattern", r"\d{3}", ["cat", "12", "3"]),
        ('"ats1x"', "pattern", r"(z*)c(at)(s)1", ["a", "cats", "1"]),
        ('"é\\nx"', "pattern", r"\u00e9[^]", ["aé", "\n"]),
        ('"12x"', "pattern_full", r"\s*[a-z]+(12)", [" cat", "12"]),
        ('" cat12x"', "pattern_full", r"\s*[a-z]+12", [" cat", "12"]),
    ],
)
def test_nothing_is_masked_until_the_last_token_fires(grammar, kind, value, tokens):
    waiting = lazy(grammar, kind, value, *tokens[:-1])
    assert waiting.mask() is None
    assert waiting.is_complete()
    fired = lazy(grammar, kind, value, *tokens)
    assert allowed_texts(fired) == {b"x"}
    assert not fired.is_complete()


def test_a_full_pattern_must_cover_the_whole_text():
    assert lazy('"12"', "pattern_full", "12", "a", "12").mask() is None


def test_the_earliest_of_several_triggers_wins():
    triggers = (Trigger(kind="word", value="ts"), Trigger(kind="pattern", value="at"))
    assert allowed_texts(toy_constraint('root ::= "atsx"', "cats", triggers=triggers)) == {b"x"}


def test_it_fires_once():
    assert allowed_texts(lazy('"cat" "cat" "x"', "word", "cat", "cat", "cat")) == {b"x"}


def test_replayed_text_that_does_not_fit_fails_with_its_place_and_changes_nothing():
    constraint = lazy('"cat" "x"', "word", "cat", "12")
    with pytest.raises(ConstraintError, match=r"fired at byte 2 .* does not allow byte 5"):
        constraint.accept(TOY.token("cats"))
    assert constraint.mask() is None
    constraint.accept(TOY.token("cat"))
    assert allowed_texts(constraint) == {b"x"}


def test_roll_back_copy_and_reset_cross_the_trigger():
    constraint = lazy('"cat" "x" "y"', "word", "cat", "12", "c", "a", "t", "x")
    twin = constraint.copy()
    constraint.roll_back(1)
    assert allowed_texts(constraint) == {b"x"}
    constraint.roll_back(1)
    assert constraint.mask() is None
    constraint.accept(TOY.token("t"))
    assert allowed_texts(constraint) == {b"x"}
    constraint.roll_back(2)
    constraint.accept(TOY.token("t"))
    assert constraint.mask() is None

    assert allowed_texts(twin) == {b"y"}
    twin.reset()
    twin.accept(TOY.token("t"))
    assert twin.mask() is None


def test_a_pattern_that_would_stall_a_backtracking_engine():
    assert lazy('"a"', "pattern", "(a+)+b$", *["a" * 25] * 200).mask() is None
