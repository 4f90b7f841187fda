"""The llguidance constraint keeps the same contract as the GBNF one."""

import random

import pytest

from bonsaiq.grammar.schema import engine
from bonsaiq.grammar.schema.compile import regex_source, schema_source
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.worker.reply.constraints.base import ConstraintError
from bonsaiq.worker.reply.constraints.guidance import GuidanceCompiler
from tests.support.toy_vocabulary import TOY, allowed, allowed_texts, toy_constraint

COMPILER = GuidanceCompiler(TOY, TOY.end_tokens)


def after(source, text=""):
    constraint = COMPILER.create(source)
    for token in TOY.spell(text):
        constraint.accept(token)
    return constraint


def test_end_tokens_come_exactly_when_the_text_is_complete():
    source = regex_source("ab?|cc")
    assert not allowed(after(source, "c")) & TOY.end_tokens and not after(source, "c").is_complete()
    assert allowed(after(source, "a")) == {*TOY.end_tokens, TOY.token("b")} and after(source, "a").is_complete()
    assert allowed(after(source, "ab")) == TOY.end_tokens
    with pytest.raises(ConstraintError):
        after(source, "c").accept(TOY.END)


def test_control_tokens_and_padding_never_match_as_text():
    constraint = after(schema_source({"type": "string"}), '"')
    assert TOY.THINK in allowed(constraint)
    for token in [*TOY.control_tokens, TOY.PADDING, TOY.token(b"\xff"), len(TOY.pieces), -1]:
        assert token not in allowed(constraint)
        with pytest.raises(ConstraintError):
            constraint.accept(token)


def test_every_tokenization_of_forced_text_is_allowed():
    assert allowed_texts(after(regex_source("cats"))) == {b"c", b"cat", b"cats"}


@pytest.mark.parametrize(
    ("pattern", "grammar"), [(r"[^é\0]*", r"[^é\x00]*"), ("(a|中)+ ?(cat|é)", '("a" | "中")+ " "? ("cat" | "é")')]
)
def test_masks_equal_the_gbnf_matchers_through_roll_backs_and_copies(pattern, grammar):
    rng, ours, theirs = random.Random(0), after(regex_source(pattern)), toy_constraint(f"root ::= {grammar}")
    depth = 0
    for _ in range(400):
        assert allowed(ours) == allowed(theirs) and ours.is_complete() == theirs.is_complete()
        tokens = sorted(allowed(ours) - TOY.end_tokens)
        if tokens and rng.random() < 0.7:
            token = rng.choice(tokens)
            ours.copy().accept(rng.choice(tokens))
            ours = ours.copy()
            ours.accept(token), theirs.accept(token)
            depth += 1
        else:
            count = rng.randint(0, depth)
            ours.roll_back(count), theirs.roll_back(count)
            depth -= count
    theirs.close()


def test_rolling_back_an_object_gives_the_masks_that_it_had():
    schema = {"properties": {"a": {"type": "integer"}, "b": {"enum": ["cat"]}}, "required": ["a"], "type": "object"}
    constraint, masks = after(schema_source(schema)), []
    for token in [*TOY.spell('{"b": "cat", "a": 12}'), TOY.END]:
        masks.append(allowed(constraint))
        constraint.accept(token)
    assert allowed(constraint) == TOY.end_tokens
    for mask in reversed(masks[5:]):
        constraint.roll_back(1)
        assert allowed(constraint) == mask
    with pytest.raises(ConstraintError):
        constraint.roll_back(6)
    constraint.reset()
    assert allowed(constraint) == masks[0]


def test_a_grammar_that_does_not_compile_is_a_constraint_error():
    with pytest.raises(ConstraintError, match="does not compile"):
        COMPILER.create(LarkSource(text="start: missing"))


def test_a_mask_past_its_work_limit_fails_that_constraint_alone(monkeypatch):
    source = regex_source("[ab]*a[ab]{30}")
    neighbour = after(source)
    monkeypatch.setattr(engine, "_LIMITS", engine.LLParserLimits(step_lexer_fuel=100, precompute_large_lexemes=False))
    with pytest.raises(ConstraintError, match="cannot go on"):
        after(source).mask()
    assert TOY.token("ab" * 20) in allowed(neighbour)
