"""GBNF constraints: special tokens, counters, ambiguity, limits, the cache and ownership."""

import gc
import itertools
import random

import pytest

from bonsaiq.grammar.gbnf.parser import parse
from bonsaiq.grammar.gbnf.tree import Choice, Grammar, Literal, Repeat
from bonsaiq.native.grammar import Limits, Vocabulary
from bonsaiq.native.handle import NativeError, live_handles
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.worker.reply.constraints.base import ConstraintError
from bonsaiq.worker.reply.constraints.gbnf import CACHE_GRAMMARS
from bonsaiq.worker.reply.constraints.gbnf_program import compile_grammar
from tests.support.toy_vocabulary import TOY, allowed, allowed_texts, toy_compiler, toy_constraint

NESTED = 'root ::= (word | "(" root ")") (" " root)?\nword ::= [a-z]{1,12}'


def toy_vocabulary():
    return Vocabulary(TOY.pieces, TOY.control_tokens, TOY.end_tokens)


def toy_matcher(grammar, **limits):
    vocabulary = toy_vocabulary()
    return compile_grammar(grammar, vocabulary, {}, Limits(**limits)).matcher(vocabulary)


def test_every_end_token_is_allowed_exactly_when_complete_and_forces_nothing():
    assert allowed_texts(toy_constraint('root ::= "cat" "s"?')) == {b"c", b"cat", b"cats"}
    assert allowed_texts(toy_constraint('root ::= "cat" "s"?', "cat")) == {b"s", b"<|end|>", b"<|eot|>"}
    assert allowed(toy_constraint('root ::= "cat" "s"?', "cat", TOY.END)) == TOY.end_tokens


def test_control_tokens_never_match_as_text_but_markers_do():
    anything = allowed_texts(toy_constraint("root ::= .+"))
    assert {b"<think>", b"a\0"} <= anything
    assert not anything & {b"<|call|>", b"<|end|>", b"", b"\0a"}
    assert allowed_texts(toy_constraint('root ::= "<|call|>"')) == {b"<"}


def test_token_terminals_take_one_whole_token():
    grammar = "root ::= <think> !</think>* </think> <|call|>"
    assert allowed(toy_constraint(grammar)) == {TOY.THINK}
    everything = set(range(len(TOY.pieces))) - TOY.end_tokens - {TOY.PADDING, TOY.token("\0a")}
    assert allowed(toy_constraint(grammar, TOY.THINK, b"\xff")) == everything
    assert allowed(toy_constraint(grammar, TOY.THINK, TOY.END_THINK)) == {TOY.CALL}
    assert allowed_texts(toy_constraint(f'root ::= "a" <[{TOY.token("b")}]>')) == {b"a"}


def test_a_character_may_be_split_over_tokens():
    # llama.cpp refuses C3 here, because one way to complete it is excluded.
    assert b"\xc3" in allowed_texts(toy_constraint("root ::= [^é]?"))
    pending = allowed_texts(toy_constraint("root ::= [^é]?", b"\xc3"))
    assert pending == {b"\x80", b"\x85", b"\xa8", b"\xad", b"\xb8", b"\xbf"}


def test_ill_formed_utf8_is_masked():
    ill_formed = {b"\x80", b"\xff", b"\xc0\x80", b"\xe0\x80", b"\xed\xa0", b"\xf4\x90", b"\xc3a"}
    assert not allowed_texts(toy_constraint("root ::= .*")) & ill_formed


@pytest.mark.parametrize("bounds", ["7f 80", "80 7ff", "123 4567", "7ff d800", "dfff 10000", "12345 10fffe"])
def test_a_range_holds_its_code_points_and_no_others(bounds):
    first, last = (int(bound, 16) for bound in bounds.split())
    matcher = toy_matcher(parse(f"root ::= [\\U{first:08x}-\\U{last:08x}]"))
    edges = [first, last, first | 0x3F, first | 0xFFF, last & ~0x3F, last & ~0xFFF, 0x7FF, 0xFFFF, 0x3FFFF]
    for code in [edge + step for edge in edges for step in (-1, 0, 1)] + list(range(0, 0x110000, 997)):
        if code >= 0 and not 0xD800 <= code <= 0xDFFF:
            matcher.reset()
            matcher.accept_text(chr(code).encode())
            assert matcher.is_complete() == (first <= code <= last), hex(code)


@pytest.mark.parametrize(
    "excluded", ["\x85", "\xe9", "\u0800", "\u2028", "中", "\ud7ff", "\ue000", "😀", "\U0010ffff", "b"]
)
def test_a_loop_that_excludes_one_character_excludes_it_in_every_slice(excluded):
    code = ord(excluded)
    texts = [f"a{chr(near)}" for near in (code - 1, code, code + 1) if near < 0x110000 and not 0xD800 <= near <= 0xDFFF]
    vocabulary = Vocabulary([text.encode() for text in texts], (), ())
    matcher = compile_grammar(parse(f"root ::= [^{excluded}]*"), vocabulary, {}, Limits()).matcher(vocabulary)
    assert allowed(matcher) == set(range(len(texts))) - {texts.index(f"a{excluded}")}


@pytest.mark.parametrize(
    ("body", "inside", "outside"),
    [
        ('"a" [a-z]* | [b-z] [a-z]{2}', {b"a" * 25, b"cat"}, {b"cats"}),
        ('[a-z] [a-z]? "a"*', {b"a" * 25, b"ba"}, {b"cat"}),
        ('([a-z] "b")*', {b"ab", b"ab" * 20}, {b"aa"}),
        ('pair*\npair ::= [a-z] "b"', {b"ab", b"ab" * 20}, {b"aa"}),
        ("[a-z]{24}", {b"a" * 24}, {b"a" * 25}),
        ("[a-z]{25}", {b"a" * 25}, {b"ab" * 20}),
        ("[a-zA-Z]*", {b"Ab"}, {b" ab", b"_ab"}),
    ],
)
def test_a_slice_is_taken_whole_only_as_far_as_it_fits(body, inside, outside):
    assert allowed_texts(toy_constraint(f"root ::= {body}")) & (inside | outside) == inside


def test_a_dead_end_fails_with_a_reason():
    with pytest.raises(ConstraintError, match="allows no token"):
        toy_constraint('root ::= "a" <|end|>', "a").mask()


@pytest.mark.parametrize("body", [Literal("a"), Choice(((Repeat(Literal("a"), 1, 1, 0),), (Literal("b"),)))])
def test_a_repeat_is_exact_at_any_size(body):
    matcher = toy_matcher(Grammar("", {"root": Choice(((Repeat(body, 70_000, 70_020, 0),),))}, "root", ()))
    assert matcher.accept_text(b"a" * 69_999) == 69_999
    assert not matcher.is_complete()
    assert {b"a" * 8, b"a" * 24} & allowed_texts(matcher) == {b"a" * 8}
    assert matcher.accept_text(b"a" * 100) == 21
    assert allowed(matcher) == TOY.end_tokens


def test_a_huge_repeat_of_something_that_may_be_empty_costs_nothing():
    body = Choice(((Repeat(Literal("a"), 0, 1, 0),),))
    grammar = Grammar("", {"root": Choice(((Repeat(body, 10**9, 10**9, 0),),))}, "root", ())
    matcher = toy_matcher(grammar, work=50_000)
    assert b"a" * 25 in allowed_texts(matcher)
    assert matcher.is_complete()


@pytest.mark.parametrize(
    "text",
    [
        'root ::= ("a" | "aa" | "aaa")*',
        'root ::= (("a"*)*)*',
        'root ::= (word " "?)+\nword ::= [a-z]+',
        'root ::= word{1,1999}\nword ::= [a-z]+ " "?',
        'root ::= word{5,}\nword ::= [a-z]+ " "?',
        'root ::= "a" root | "a" "a" root | "a"',
        'root ::= word root?\nword ::= "a" word?',
        "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} | r{n + 1} [b]?\n" for n in range(40)) + 'r40 ::= "a"+',
    ],
    ids=range(8),
)
def test_the_work_on_an_ambiguous_grammar_does_not_grow_with_the_text(text):
    matcher = toy_matcher(parse(text))
    work = []
    for _ in range(2):
        assert matcher.accept_text(b"a" * 500) == 500
        assert b"a" * 25 in allowed_texts(matcher)
        work.append(matcher.work)
    assert work[1] <= work[0] < 500_000


@pytest.mark.parametrize("start", [".*", "any+", "any{0,1999}"])
def test_a_grammar_with_exponentially_many_states_meets_few_of_them(start):
    words = [bytes(letters) for letters in itertools.product(b"ab", repeat=12)]
    vocabulary = Vocabulary(words, (), ())
    grammar = parse(f'root ::= {start} "a" .{{30}} "!"\nany ::= [^\\n] | "\\n"')
    matcher = compile_grammar(grammar, vocabulary, {}, Limits(work=200_000)).matcher(vocabulary)
    matcher.accept(1234)
    assert len(allowed(matcher)) == len(words)


def test_the_work_on_the_most_ambiguous_grammar_grows_as_a_square():
    matcher = toy_matcher(parse('root ::= "a" root root | "a"'))
    work = []
    for _ in range(2):
        matcher.accept_text(b"a" * 200)
        matcher.accept(TOY.token("aa"))
        work.append(matcher.work)
    assert work[1] < 4.5 * work[0]


def nested_walk(seed):
    rng, constraint, walk = random.Random(seed), toy_constraint(NESTED), []
    for _ in range(30):
        walk.append(rng.choice(sorted(allowed(constraint) - TOY.end_tokens)))
        constraint.accept(walk[-1])
    return walk


def test_work_does_not_depend_on_what_is_cached():
    vocabulary = toy_vocabulary()

    def work_of(compiled, walk, masks_from=0):
        matcher, work = compiled.matcher(vocabulary), []
        for step, token in enumerate(walk):
            if step >= masks_from:
                matcher.mask()
                work.append(matcher.work)
            matcher.accept(token)
            work.append(matcher.work)
        return work

    def fresh(**limits):
        return compile_grammar(parse(NESTED), vocabulary, {}, Limits(**limits))

    walk = nested_walk(0)
    cold = work_of(fresh(), walk)
    shared = fresh()
    for seed in range(1, 6):
        work_of(shared, nested_walk(seed))
    assert work_of(shared, walk) == work_of(shared, walk) == cold
    assert work_of(fresh(memory_bytes=0), walk) == cold
    # A resumed job takes its first tokens without masks.
    assert work_of(fresh(), walk, masks_from=20)[-20:] == cold[-20:]


def test_an_overrun_fails_at_the_same_token_cold_or_warm_and_spares_the_neighbour():
    compiler = toy_compiler(limits=Limits(work=200_000))
    source = GbnfSource(text='root ::= s | "b"+\ns ::= "a" s s | "a"')
    neighbour = compiler.create(source)

    def tokens_until_the_overrun():
        constraint = compiler.create(source)
        with pytest.raises(ConstraintError, match="more work for one token than the limit"):
            for count in itertools.count():  # noqa: B007
                constraint.mask()
                constraint.accept(TOY.token("a"))
                neighbour.accept(TOY.token("b"))
        return count

    assert tokens_until_the_overrun() == tokens_until_the_overrun() > 5
    assert allowed_texts(neighbour) == {b"b", b"bb", b"bbb", b"<|end|>", b"<|eot|>"}


def test_open_parses_past_the_memory_limit_fail_the_job():
    matcher = toy_matcher(parse('root ::= "(" root ")" | "a"'), work=100_000, memory_bytes=50_000)
    assert matcher.accept_text(b"(" * 500) == 500
    with pytest.raises(NativeError, match="more memory than the limit"):
        matcher.accept_text(b"(" * 5000)


def test_memory_stays_bounded_on_a_long_text_and_old_steps_can_still_be_rolled_back():
    vocabulary = toy_vocabulary()
    grammar = parse("root ::= block{50}\nblock ::= [a-z]{1000}")
    compiled = compile_grammar(grammar, vocabulary, {}, Limits(memory_bytes=200_000))
    matcher = compiled.matcher(vocabulary)
    for _ in range(50):
        assert matcher.accept_text(b"a" * 1000) == 1000
        assert compiled.held_bytes() < 400_000
    assert matcher.is_complete()
    matcher.roll_back(30_000)
    assert not matcher.is_complete()
    assert matcher.accept_text(b"a" * 40_000) == 30_000


def test_copies_and_jobs_do_not_see_each_other():
    compiler, source = toy_compiler(), GbnfSource(text='root ::= "a1" | "b2"')
    first = compiler.create(source)
    twin = first.copy()
    first.accept(TOY.token("a"))
    twin.accept(TOY.token("b"))
    assert (allowed_texts(first), allowed_texts(twin)) == ({b"1"}, {b"2"})
    first.reset()
    assert allowed_texts(first) == allowed_texts(compiler.create(source)) == {b"a", b"b"}
    assert allowed_texts(compiler.create(GbnfSource(text=source.text + '\nx ::= "x"', root="x"))) == {b"x"}


def test_the_cache_is_per_tenant_and_bounded():
    gc.collect()
    compiler = toy_compiler()

    def handles_after(text, tenant):
        compiler.create(GbnfSource(text=text), tenant).close()
        return live_handles()

    one = handles_after(NESTED, "ann")
    assert handles_after(NESTED, "ann") == one < handles_after(NESTED, "bob")
    counts = [handles_after(f'root ::= "{number}"', "ann") for number in range(CACHE_GRAMMARS + 20)]
    assert len(set(counts[-20:])) == 1

    small = toy_compiler(cache_bytes=100_000)
    for number in range(20):
        assert allowed_texts(small.create(GbnfSource(text=f'root ::= "x{number}"'))) == {b"x"}
        assert 0 < small.cached_bytes() <= 100_000


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_freeing_in_any_order_is_safe_and_leaks_nothing(order):
    gc.collect()
    before = live_handles()
    vocabulary = toy_vocabulary()
    compiled = compile_grammar(parse('root ::= "x"'), vocabulary, {}, Limits())
    handles = [vocabulary, compiled, compiled.matcher(vocabulary)]
    survivor = handles[2].copy()
    for index in order:
        handles[index].close()
        assert allowed_texts(survivor) == {b"x"}
    survivor.close()
    assert live_handles() == before


def test_a_grammar_refuses_another_model_s_vocabulary():
    compiled = compile_grammar(parse('root ::= "x"'), toy_vocabulary(), {}, Limits())
    with pytest.raises(NativeError, match="another model"):
        compiled.matcher(toy_vocabulary())


def test_a_source_that_skipped_the_api_fails_as_a_constraint_error():
    with pytest.raises(ConstraintError, match="line 1, column 10"):
        toy_constraint("root ::= missing")
    with pytest.raises(ConstraintError, match="not in the vocabulary"):
        toy_constraint("root ::= .", len(TOY.pieces))
