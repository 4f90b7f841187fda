"""What the engine refuses, and sizes past 32 bits."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Capacity, Cells, Engine, Span, measure
from bonsaiq.native.handle import NativeError, live_handles
from bonsaiq.worker.model.geometry import engine_geometry, geometry_of, tensor_layout
from tests.support.engines import MAX_ROWS, all_logits, open_engine, pages_of, random_tokens, same_bits, span_of
from tests.support.paths import SAPLING
from tests.support.random_models import llama

TOKENS = random_tokens(140)
GEOMETRY = engine_geometry(load_model(str(SAPLING)))


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_pages_past_four_gibibytes_are_really_used(kv_type):
    page_bytes = measure(GEOMETRY, Capacity(kv_type, 1, 1, 1)).page_bytes
    first_beyond = 2**32 // page_bytes + 1
    with open_engine(SAPLING, kv_type=kv_type, pages=first_beyond + 4, max_draft_rows=1) as engine:
        expected = all_logits(engine, TOKENS)
        high, low = [first_beyond, first_beyond + 1, first_beyond + 2], [0, 1, 2]
        engine.step([Span(TOKENS[:130], 0, high, 0, 0)])
        # An offset that wrapped would land in the first pages, which this overwrites.
        engine.step([Span(random_tokens(300, seed=5), 0, [*low, 3, 4], 1, 0)])
        engine.copy_state(1, 0, 130)
        assert same_bits(engine.step([Span(TOKENS[130:], 130, high, 0, 10)]), expected[130:])
        for to, source in zip(low, high, strict=True):
            engine.copy_page(to, source)
        assert same_bits(engine.step([Span(TOKENS[130:], 130, low, 1, 10)]), expected[130:])


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([], "at least one span"),
        ([Span([], 0, [0], 1, 0)], "0 tokens"),
        ([Span([768], 0, [0], 1, 1)], "token 768 is outside"),
        ([Span([-1], 0, [0], 1, 1)], "token -1 is outside"),
        ([Span([1], -1, [0], 1, 1)], "position -1"),
        ([Span([1] * 65, 0, [0], 1, 1)], "1 pages cannot hold 65"),
        ([Span([1], 0, [64], 1, 1)], "page 64 is outside"),
        ([Span([1], 0, [0], 4, 1)], "state 4 is outside"),
        ([Span([1], 0, [0], 1, 2)], "2 rows of logits"),
        ([Span([1, 1], 0, [0], 1, 1, 1)], "cannot hold 1 drafts"),
        ([Span([1] * (MAX_ROWS + 1), 0, pages_of(1), 1, 1)], f"at most {MAX_ROWS} rows"),
        ([Span([1], 0, [0], 1, 1), Span([1], 0, [1], 1, 1)], "share state 1"),
        ([Span([1], 0, pages_of(0), 0, 1), Span([1], 7, [1], 1, 1)], "state 1 holds 0 tokens"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(spans, cause):
    with open_engine(SAPLING) as engine:
        expected = all_logits(engine, TOKENS[:20], sequence=2)
        engine.step([span_of(TOKENS, 0, 10)])
        with pytest.raises(NativeError, match=cause):
            engine.step(spans)
        assert same_bits(engine.step([span_of(TOKENS, 10, 20)]), expected[10:])


def test_copies_and_moves_stay_inside_their_pools():
    with open_engine(SAPLING) as engine:
        for call in (
            lambda: engine.copy_page(64, 0),
            lambda: engine.copy_page(0, -1),
            lambda: engine.copy_state(4, 0, 0),
            lambda: engine.copy_state(1, 0, 5),
            lambda: engine.move_state(-1, 0),
            lambda: engine.move_cells(Cells([0], 60), Cells([1], 0), 5),
            lambda: engine.draft([span_of(TOKENS, 1, 2)], chained=False),
        ):
            with pytest.raises(NativeError):
                call()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"width": 100}, "width is 100"),
        ({"head_size": 544}, "head size is 544"),
        ({"heads": 3}, "heads is 3"),
        ({"residual_scale": 0.0}, "residual scale is 0"),
        ({"score_scale": float("nan")}, "attention scale is nan"),
        ({"logit_scale": float("inf")}, "logit scale is inf"),
        ({"draft_head": True}, "of a hybrid model"),
    ],
)
def test_a_geometry_that_the_kernels_cannot_run_is_refused_by_name(change, cause):
    with pytest.raises(NativeError, match=cause):
        measure(geometry_of(llama(**change)), Capacity("q8", 1, 1, 1))


def test_too_many_kinds_of_attention_are_refused():
    kinds = [llama(1, rope_base=10.0**power).layers[0] for power in range(1, 6)]
    assert measure(geometry_of(replace(llama(), layers=(*kinds[:4], *kinds[:4]))), Capacity("q8", 1, 1, 1)).page_bytes
    with pytest.raises(NativeError, match="more than 4 kinds"):
        measure(geometry_of(replace(llama(), layers=tuple(kinds))), Capacity("q8", 1, 1, 1))


def test_a_wrong_or_missing_tensor_is_named_and_nothing_leaks():
    model, handles = load_model(str(SAPLING)), live_handles()
    layout, data = tensor_layout(model, "blk.0.ffn_up.weight"), model.tensors["blk.0.ffn_up.weight"].read()
    with Engine(GEOMETRY, Capacity("q8", 2, 1, 1, weight_bytes=2**20)) as engine:
        with pytest.raises(NativeError, match=r"blk\.0\.ffn_down\.weight is 512 x 256, not 256 x 512"):
            engine.load(0, "ffn_down.weight", layout, data)
        with pytest.raises(NativeError, match="does not have the size"):
            engine.load(0, "ffn_up.weight", layout, np.array(data[:-1]))
        with pytest.raises(NativeError, match=r"token_embd\.weight is missing"):
            engine.seal()
        with pytest.raises(NativeError, match="not sealed"):
            engine.step([span_of(TOKENS, 0, 1)])
    assert live_handles() == handles
    with pytest.raises(NativeError, match="is closed"):
        engine.progress()


@pytest.mark.parametrize(("value", "said"), [("Scalar", "runs scalar"), ("mmx", "asks for 'mmx', but this CPU runs")])
def test_the_environment_forces_an_instruction_set(value, said):
    script = "from tests.support.engines import *; print('runs', open_engine(sys.argv[1]).instruction_set)"
    command = [sys.executable, "-c", f"import sys; {script}", SAPLING]
    result = subprocess.run(command, env=os.environ | {"BONSAIQ_ISA": value}, capture_output=True, text=True)
    assert said in result.stdout + result.stderr
