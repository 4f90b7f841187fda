"""A cut may lie between a layer's mixer and its FFN."""

import contextlib

import numpy as np
import pytest

from bonsaiq.native.engine import Span
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.split import plan
from tests.support.engines import random_tokens
from tests.worker.split.crowd import alone, kill, mixed, open_model, request


@pytest.mark.parametrize("name", ["sapling", "experts", "windows", "convolutions"])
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


def test_an_owner_that_loses_its_partner_runs_the_ffn_itself(crowd, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(plan, "_finer_cuts", lambda _, layers: [(layers, True)])
    body = request(500)
    expected = alone(crowd.model, body).reply
    _, partner = crowd.add(), crowd.add()
    assert crowd.run(body.model_copy(update={"cache_prompt": False})).reply == expected
    assert "and an FFN" in caplog.text
    job_id = crowd.submit(body)
    crowd.read_to(job_id, 100)
    assert partner.is_helping
    kill(crowd, partner)
    assert crowd.finish(job_id).reply == expected
