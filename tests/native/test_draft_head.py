"""The engine's MTP head against the NumPy model's."""

from contextlib import closing

import numpy as np
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Span
from bonsaiq.worker.model.loading import load
from tests.support.paths import SAPLING
from tests.support.reference_model import ReferenceModel, log_softmax
from tests.support.sapling_requests import CHATS

TOKENS = CHATS[2]["prompt_ids"] + CHATS[2]["tokens"][:70]
PAGES = [1, 0]


@pytest.fixture(scope="module")
def engine():
    sizes = {"slots": 1, "parking_places": 0, "ctx_size": 128, "max_draft_rows": 3}
    with closing(load(load_model(str(SAPLING)), **sizes, threads=1, kv_type="f16")) as loaded:
        yield loaded.engine


def chain(engine, position):
    """The head's logits after each of the three tokens from `position` on."""
    spans = [Span([TOKENS[position + depth]], position + depth, PAGES, 0, 1) for depth in range(3)]
    return np.array([engine.draft([span], chained=depth > 0)[0].copy() for depth, span in enumerate(spans)])


def test_the_head_matches_the_float_model_at_each_depth(engine):
    reference = ReferenceModel(load_model(str(SAPLING)))
    first, second, third, control = [], [], [], []
    for position in (1, 24, 37, 63, 80):
        engine.step([Span(TOKENS[:position], 0, PAGES, 0, 0)])
        logits = chain(engine, position)
        for found, depth, chained in [(first, 0, 0), (second, 1, 1), (third, 2, 2), (control, 2, 1)]:
            expected = log_softmax(reference.draft_logits(TOKENS[: position + depth + 1], chained)[-1])
            found += list(np.abs(log_softmax(logits[depth]) - expected)[expected > -5])
    # The bounds that the trunk is held to.
    assert np.mean(first) <= 0.01 and np.mean(second) <= 0.01 and max(first + second) <= 0.1
    # Rounding compounds as the head reads its own states, but stays far below what one wrong state does.
    assert np.mean(third) < np.mean(control) / 10


@pytest.mark.parametrize("accepted", range(4))
def test_refused_drafts_leave_no_trace_in_the_head(engine, accepted):
    position = 62 + accepted
    engine.step([Span(TOKENS[:position], 0, PAGES, 0, 0)])
    expected = chain(engine, position)
    engine.step([Span(TOKENS[:61], 0, PAGES, 0, 0)])
    chain(engine, 61)
    engine.step([Span(TOKENS[61:position] + [7] * (3 - accepted), 61, PAGES, 0, 4, 3)])
    assert chain(engine, position).tobytes() == expected.tobytes()
