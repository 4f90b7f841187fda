"""Layers may run apart, and their KV and state move between engines, with no change to any bit."""

import hashlib
import itertools

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import NUMERICS_VERSION, PAGE_TOKENS, instruction_sets
from bonsaiq.native.handle import NativeError
from tests.support.engines import all_logits, motley_model, open_engine, pages_of, random_tokens, same_bits, span_of
from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf
from tests.support.reference_model import ReferenceModel

TOKENS = random_tokens(110)
PROMPT, CHUNKS = 100, [(0, 70), (70, 71), (71, 100)]
# What an engine exports is stored, so whoever moves a bit of it must raise the version.
PINNED = {1: {"q8": "14ded9e836de2ccb", "f16": "99865265c45396f5"}}


@pytest.fixture(scope="module", params=["sapling q8", "motley f16", "llama q8"])
def opened(request, tmp_path_factory):
    """A way to open one model, and its logits for TOKENS."""
    (name, kv_type), folder = request.param.split(), tmp_path_factory.mktemp("m")
    makers = {
        "motley": motley_model,
        "llama": lambda at: load_model(str(write_random_gguf(at / "m", llama(3), "Q8_0"))),
    }
    model = makers[name](folder) if name in makers else load_model(str(SAPLING))

    def open_it(**options):
        return open_engine(model, kv_type=kv_type, **options)

    with open_it() as engine:
        return open_it, all_logits(engine, TOKENS)


def exported(engine, layers, position, sequence=0):
    lengths = (min(PAGE_TOKENS, position - start) for start in range(0, position, PAGE_TOKENS))
    pages = [
        engine.export_page(page, layers, length) for page, length in zip(pages_of(sequence), lengths, strict=False)
    ]
    return pages, engine.export_state(sequence, layers, position)


def hand_over(to, source, layers, position, sequence=0):
    pages, state = exported(source, layers, position)
    for page, data in zip(pages_of(sequence), pages, strict=False):
        to.import_page(page, layers, data)
    to.import_state(sequence, layers, position, state)


def test_layers_up_to_any_cut_and_then_the_rest_equal_the_whole(opened):
    open_it, expected = opened
    with open_it() as engine:
        for cut in engine.trunk[1:]:
            # The first layers run chunks ahead of the others, as in a pipeline.
            spans = [span_of(TOKENS, start, end) for start, end in CHUNKS]
            spans = [span._replace(vectors=engine.step_to_vectors([span], range(cut))) for span in spans]
            assert same_bits(np.vstack([engine.step([span], cut).copy() for span in spans]), expected[:PROMPT])
            assert same_bits(all_logits(engine, TOKENS, start=PROMPT), expected[PROMPT:])


def test_three_engines_read_a_prompt_and_a_fourth_goes_on(opened):
    open_it, expected = opened
    with open_it() as owner:
        all_logits(owner, random_tokens(140, seed=9), sequence=2)
        spans = [span_of(TOKENS, start, end) for start, end in CHUNKS]
        cuts = (0, 1, len(owner.trunk) - 1, len(owner.trunk))
        for bounds, instruction_set in zip(itertools.pairwise(cuts), itertools.cycle(instruction_sets())):
            with open_it(instruction_set=instruction_set, threads=2) as partner:
                spans = [span._replace(vectors=partner.step_to_vectors([span], range(*bounds))) for span in spans]
                hand_over(owner, partner, range(*bounds), PROMPT, sequence=2)
        assert same_bits(all_logits(owner, TOKENS, sequence=2, start=PROMPT), expected[PROMPT:])


def test_an_export_depends_on_the_tokens_alone(opened):
    """Not on the CPU, the chunks, refused drafts, an MTP head, or what another sequence left in the page."""
    open_it, _ = opened
    with open_it() as plain, open_it(instruction_set=instruction_sets()[-1], max_draft_rows=4) as other:
        all_logits(other, random_tokens(140, seed=9), sequence=1)
        for position in 5, PROMPT:
            all_logits(plain, TOKENS[:position])
            all_logits(other, TOKENS[: position - 3], chunk=13, sequence=1)
            other.step([span_of([*TOKENS[:position], 1, 2], position - 3, position + 2, 1, draft_rows=4)])
            for layers in range(1, len(plain.trunk)), range(1):
                assert exported(other, layers, position, 1) == exported(plain, layers, position)


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_the_numerics_version_pins_an_export(kv_type):
    with open_engine(SAPLING, kv_type=kv_type) as engine:
        all_logits(engine, [37 * i % 740 for i in range(PROMPT)])
        pages, state = exported(engine, engine.trunk, PROMPT)
    assert hashlib.sha256(b"".join([*pages, state])).hexdigest()[:16] == PINNED[NUMERICS_VERSION][kv_type]


def test_the_mtp_head_follows_a_range_that_ends_the_trunk_and_its_part_moves_too():
    with open_engine(SAPLING, max_draft_rows=1) as source, open_engine(SAPLING, max_draft_rows=1) as other:
        prompt, next_token = span_of(TOKENS, 0, PROMPT), [span_of(TOKENS, PROMPT, PROMPT + 1)]
        other.step([prompt])
        expected = other.draft(next_token, chained=False).copy()
        all_logits(other, random_tokens(140, seed=9))
        source.step([prompt._replace(vectors=source.step_to_vectors([prompt], range(2)))], 2)
        hand_over(other, source, source.all_layers, PROMPT)
        assert same_bits(other.draft(next_token, chained=False), expected)


def test_a_span_of_vectors_shares_a_step_with_tokens(tmp_path):
    model = load_model(str(write_random_gguf(tmp_path / "m.gguf", llama())))
    embedded = span_of([0] * 20, 0, 20, 1)._replace(vectors=ReferenceModel(model).embed(TOKENS[:20]))
    with open_engine(model) as engine:
        assert same_bits(*np.split(engine.step([span_of(TOKENS, 0, 20), embedded]), 2))


def test_only_the_wanted_vectors_leave_however_few_logits_fit():
    with open_engine(SAPLING, max_logit_rows=1) as engine:
        whole = engine.step_to_vectors([span_of(TOKENS, 0, 20)], engine.trunk)
        spans = [span_of(TOKENS, 0, 9, s)._replace(logit_rows=rows) for s, rows in enumerate((2, 0, 3))]
        assert same_bits(engine.step_to_vectors(spans, engine.trunk), whole[[7, 8, 6, 7, 8]])


def ahead_in_one_layer(engine, span):
    engine.step_to_vectors([span._replace(state=1, position=0)], range(1))
    engine.step([span._replace(state=1, position=len(span.tokens))])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e, span: e.step([span], 1), "enter layer 1 as vectors"),
        (lambda e, span: e.step([span], -1), "layers -1 up to"),
        (lambda e, span: e.step_to_vectors([span], range(1, 1)), "layers 1 up to 1"),
        (lambda e, span: e.step_to_vectors([span], e.all_layers), "are not a range"),
        (lambda e, span: e.step_to_vectors([span], range(0, 4, 2)), "not a run of layers"),
        (lambda e, span: e.step_to_vectors([span._replace(draft_rows=1)], range(1)), "cannot hold 1 drafts"),
        (lambda e, span: e.step_to_vectors([span._replace(logit_rows=-1)], range(1)), "cannot give -1 rows"),
        (
            lambda e, span: e.step([span._replace(vectors=np.zeros((9, e.width)))]),
            "vectors must have the shape .10, 256.",
        ),
        (ahead_in_one_layer, "holds 0 tokens and 0 drafts in layer 1"),
        (lambda e, _: e.export_state(0, e.trunk, 11), "cannot go on at position 11"),
        (lambda e, _: e.export_state(4, e.trunk, 0), "state 4 is outside"),
        (lambda e, _: e.export_page(64, e.trunk), "page 64 is outside"),
        (lambda e, _: e.export_page(0, e.trunk, 65), "cannot hold 65 tokens"),
        (lambda e, _: e.export_page(0, range(99)), "layers 0 up to 99"),
        (lambda e, _: e.import_page(pages_of(0)[0], e.trunk, b"short"), "bytes of a page, not 5"),
        (lambda e, _: e.import_state(0, e.trunk, 3, b"short"), "bytes of a state, not 5"),
        (lambda e, _: e.import_state(0, e.trunk, -1, e.export_state(1, e.trunk, 0)), "position -1"),
    ],
)
def test_a_bad_call_is_refused_and_harms_no_sequence(drafting, call, cause):
    expected = all_logits(drafting, TOKENS[:20], sequence=2)
    drafting.step([span_of(TOKENS, 0, 10)])
    with pytest.raises((NativeError, ValueError), match=cause):
        call(drafting, span_of(TOKENS, 10, 20)._replace(pages=pages_of(1)))
    assert same_bits(drafting.step([span_of(TOKENS, 10, 20)]), expected[10:])


@pytest.fixture(scope="module")
def drafting():
    with open_engine(SAPLING, max_draft_rows=1) as engine:
        yield engine
