"""The native matcher against a plain recogniser, on seeded random grammars and walks."""

import math
import random

import pytest

from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.native.grammar import Limits
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.reply.constraints.base import ConstraintError
from tests.support.recogniser import Recogniser
from tests.support.toy_vocabulary import TOY, allowed, toy_constraint

RULES = ["root", "x", "y", "z"]
NARROW = ['"a"', '"a"', '"b"', '"ab"', '" "', '"("', '")"', "[ab]", '"é"', '"中文"', "[é-中]", r"[\ud000-\ue000]"]
WIDE = ["[a-z]", "[a-zA-Z]", "[a-zA-Z _]", "[0-9]", ".", '[^"]', "[^a]", "[^é]", r"[^\n\x85\u2028]", "[^中]", "[^(]"]
TOKENS = ["<[2]>", "<[3]>", "!<[3]>", "!<[4]>", "<[0]>", "<[5]>", f"<[{TOY.token('a')}]>", f"!<[{TOY.token('a')}]>"]
REPEATS = ["*", "+", "?", "?", "{0}", "{2}", "{2,}", "{0,2}", "{1,3}", "{2,4}", "{0,25}", "{3,8}"]


def random_grammar(rng):
    terminals = NARROW + rng.choice([[], WIDE, WIDE * 3]) + rng.choice([[], [], TOKENS])

    def item(depth):
        kind = rng.random()
        text = f"({choice(depth + 1)})" if kind < 0.2 and depth < 2 else rng.choice(RULES if kind < 0.5 else terminals)
        while rng.random() < 0.35:
            text += rng.choice(REPEATS)
        return text

    def choice(depth):
        lengths = (rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3]) for _ in range(rng.randint(1, 3)))
        return " | ".join(" ".join(item(depth) for _ in range(length)) or '""' for length in lengths)

    while True:
        # `e` can be empty in a way that the check for left recursion does not see, so the matcher meets that too.
        bodies = (rng.choice(["", "", "e "]) + choice(0) for _ in RULES)
        text = "".join(f"{name} ::= {body}\n" for name, body in zip(RULES, bodies, strict=True)) + 'e ::= "b"?'
        try:
            return parse(text)
        except InvalidRequest:
            continue


def compare_on_a_walk(seed, steps, most_items=math.inf):
    """Returns how many masks were compared. The recogniser unrolls repeats, so it stops at `most_items` parses."""
    rng = random.Random(seed)
    grammar = random_grammar(rng)
    # Every other walk has an automaton so small that it keeps moving to a new one.
    constraint = toy_constraint(grammar.text, limits=Limits(work=10**12, memory_bytes=seed % 2 << 30))
    history, walk = [Recogniser.start(grammar, TOY)], []
    for step in range(steps):
        if sum(len(items) for column, _ in history[-1].parses for items in column.waiting.values()) > most_items:
            return step
        where = f"seed {seed}, after {[TOY.pieces[token] for token in walk]}, in\n{grammar.text}"
        expected = history[-1].allowed()
        assert constraint.is_complete() == history[-1].is_complete(), where
        if expected:
            assert allowed(constraint) == expected, where
        else:
            with pytest.raises(ConstraintError, match="allows no token"):
                constraint.mask()
        with pytest.raises(ConstraintError, match="does not allow"):
            constraint.accept(rng.choice(sorted(set(range(len(TOY.pieces))) - expected)))

        choices = sorted(token for token in expected - TOY.end_tokens if len(TOY.pieces[token]) < 9)
        if choices and rng.random() < 0.9:
            walk.append(rng.choice(choices))
            history.append(history[-1].after(walk[-1]))
            constraint.accept(walk[-1])
        elif walk:
            count = rng.randint(1, len(walk))
            del walk[-count:], history[-count:]
            constraint = constraint.copy()
            constraint.roll_back(count)
        else:
            return step + 1
    return steps


def test_masks_equal_the_recogniser_s():
    for seed in range(20):
        compare_on_a_walk(seed, steps=6)


@pytest.mark.slow
def test_masks_equal_the_recogniser_s_on_many_more_grammars():
    assert sum(compare_on_a_walk(seed, steps=10, most_items=400) for seed in range(1000, 1080)) > 400
