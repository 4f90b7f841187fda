"""A cut may lie between a layer's mixer and its FFN."""

import contextlib

import numpy as np
import pytest

from bonsaiq.native.engine import Span
from bonsaiq.native.handle import NativeError
from tests.support.engines import random_tokens
from tests.worker.split.crowd import alone, always_lend_the_ffn, kill, mixed, open_model, outcome, request


@pytest.mark.parametrize("name", ["sapling", "hybrid", "experts", "windows", "convolutions"])
def test_an_ffn_gives_the_same_bits_on_another_engine(models, name):
    with (
        contextlib.closing(open_model(models(name), **mixed(0))) as one,
        contextlib.closing(open_model(models(name), **mixed(1))) as other,
    ):
        span = Span(random_tokens(37, 0), 0, [0], 0, 37)
        for layer in one.engine.trunk[:-1]:
            whole, half = (
                step([span], range(layer + 1)) for step in (one.engine.step_to_vectors, one.engine.step_to_ffn)
            )
            assert not np.array_equal(half, whole) and np.array_equal(other.engine.run_ffn(layer, half), whole)


def test_what_cannot_run_apart_is_refused(models):
    with contextlib.closing(open_model(models("sapling"))) as loaded:
        engine = loaded.engine
        for layer, count in ((-1, 1), (engine.trunk[-1], 1), (0, 0), (0, loaded.plan.max_rows + 1)):
            with pytest.raises(NativeError, match="FFN"):
                engine.run_ffn(layer, np.zeros((count, engine.width), np.float32))
        with pytest.raises(NativeError, match="cannot run apart"):
            engine.step_to_ffn([Span([0], 0, [0], 0, 1)], engine.trunk)
    with contextlib.closing(open_model(models("shared KV"))) as loaded:
        assert loaded.plan.splits and not loaded.plan.ffn_share
        with pytest.raises(NativeError, match="no FFN apart"):
            loaded.engine.step_to_ffn([Span([0], 0, [0], 0, 1)], range(1))


@pytest.mark.parametrize("crowd", ["hybrid", "experts", "windows"], indirect=True)
def test_a_partner_runs_the_ffn_and_an_owner_that_loses_it_does(crowd, monkeypatch, caplog):
    caplog.set_level("INFO")
    always_lend_the_ffn(monkeypatch)
    body = request(500, cache_prompt=False, prompt_logprobs=True)
    expected = outcome(alone(crowd.model, body))
    _, partner = crowd.add(**mixed(0)), crowd.add(**mixed(1))
    assert outcome(crowd.run(body)) == expected
    assert "and an FFN" in caplog.text
    job_id = crowd.submit(body)
    crowd.read_to(job_id, 100)
    assert partner.is_helping
    kill(crowd, partner)
    assert outcome(crowd.finish(job_id)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("crowd", ["smollm"], indirect=True)
def test_smollm_gives_the_same_bits_with_a_lent_ffn(crowd, monkeypatch, caplog):
    caplog.set_level("INFO")
    always_lend_the_ffn(monkeypatch)
    body = request(100, max_tokens=3, cache_prompt=False, prompt_logprobs=True)
    crowd.add(**mixed(0), ctx_size=256)
    expected = outcome(crowd.run(body))
    crowd.add(**mixed(1), ctx_size=256)
    assert outcome(crowd.run(body)) == expected and "and an FFN" in caplog.text
