"""Encoders, towers and projections."""

import numpy as np
import pytest

from bonsaiq.native.engine import Capacity, Span, instruction_sets
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.model.geometry import tensor_layout
from bonsaiq.worker.model.loading import build_engine
from tests.support.engines import random_model, random_tokens, same_bits
from tests.support.layer_zoo import ENCODER, TOWER, WIDTH
from tests.support.reference_model import ReferenceModel

# Around a vector, a segment of keys and a run of queries.
TEXTS = [random_tokens(length, length) for length in (1, 17, 128, 129, 530)]
PATCHES = np.random.default_rng(0).standard_normal((600, WIDTH), np.float32)
PLACES = np.stack([np.zeros(600), *np.divmod(np.arange(600), 25)], 1).astype(np.int32)
IMAGE = Span([0] * 600, 0, (), 0, 600, vectors=PATCHES, places=PLACES)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("encoder"), ENCODER)


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("tower"), TOWER)


def open_both_ways(model, threads=1, instruction_set=None):
    weight_bytes = sum(tensor_layout(model, name).loaded_bytes for name in model.tensors)
    return build_engine(model, Capacity("q8", threads, 1024, 1, weight_bytes=weight_bytes), instruction_set)


def text_span(tokens):
    return Span(tokens, 0, (), 0, len(tokens), pair_at=len(tokens) // 3)


def test_an_encoder_matches_the_float_model_and_packing_moves_no_bit(encoder):
    with open_both_ways(encoder) as engine, open_both_ways(encoder, threads=3) as other:
        alone = [engine.step_to_vectors([text_span(text)], engine.trunk) for text in TEXTS]
        for text, ours in zip(TEXTS, alone, strict=True):
            assert np.abs(ours - ReferenceModel(encoder).hidden(text, pair_at=len(text) // 3)).max() < 2e-5
        assert same_bits(other.step_to_vectors(list(map(text_span, TEXTS[::-1])), other.trunk), np.vstack(alone[::-1]))
        last_rows = other.step_to_vectors([text_span(text)._replace(logit_rows=1) for text in TEXTS], other.trunk)
        assert same_bits(last_rows, np.array([rows[-1] for rows in alone]))


def test_a_tower_matches_the_float_model_whole_or_in_slices(tower):
    with open_both_ways(tower) as engine:
        whole = engine.step_to_vectors([IMAGE], engine.trunk, normed=True)
        assert np.abs(whole - ReferenceModel(tower).hidden(IMAGE.tokens, vectors=PATCHES, places=PLACES)).max() < 2e-5
        rows = PATCHES
        for layer in engine.trunk:
            engine.step_to_vectors([IMAGE._replace(vectors=rows, logit_rows=0)], range(layer, layer + 1))
            rows = np.vstack([engine.next_vectors(count, normed=layer == 1) for count in (7, 520, 73)])
        assert same_bits(rows, whole)


def test_unfinished_rows_end_with_their_span_or_the_next_call(tower):
    with open_both_ways(tower) as engine:
        for interrupt in (
            lambda: engine.next_vectors(600),
            lambda: engine.project(0, np.ones((1, 588), np.float32)),
            lambda: engine.step_to_vectors([IMAGE], range(1)),
        ):
            engine.step_to_vectors([IMAGE._replace(logit_rows=0)], range(1))
            interrupt()
            with pytest.raises(NativeError, match="0 are unfinished"):
                engine.next_vectors(1)


def test_projections_match_the_float_model_for_any_number_of_rows(encoder, tower):
    for model in (encoder, tower):
        with open_both_ways(model) as engine:
            for number, spec in reversed(list(enumerate(model.architecture.projections))):
                rows = 3 * np.random.default_rng(number).standard_normal((300, spec.inputs), np.float32)
                ours = engine.project(number, rows)
                assert np.abs(ours - ReferenceModel(model).project(number, rows)).max() < 2e-5
                assert same_bits(engine.project(number, rows[-1:]), ours[-1:])


def test_every_instruction_set_gives_the_same_bits(encoder, tower):
    image = Span([0] * 150, 0, (), 0, 150, vectors=PATCHES[:150], places=PLACES[:150])
    for model, span in ((encoder, text_span(TEXTS[3])), (tower, image)):
        results = []
        for name in instruction_sets():
            with open_both_ways(model, instruction_set=name) as engine:
                results.append(engine.step_to_vectors([span], engine.trunk))
        assert len(results) > 1 and all(same_bits(results[0], other) for other in results)


def test_what_such_a_model_cannot_do_is_refused(encoder, tower):
    span = text_span(TEXTS[1])
    with open_both_ways(encoder) as engine, open_both_ways(tower) as blind:
        for call, cause in (
            (lambda: engine.step([span._replace(logit_rows=1)]), "gives no logits"),
            (lambda: engine.step_to_vectors([span], engine.trunk, normed=True), "no output norm"),
            (lambda: engine.step_to_vectors([span._replace(position=1)], engine.trunk), "a whole text"),
            (lambda: engine.step_to_vectors([text_span([1] * 701)], engine.trunk), "700 positions, not 701"),
            (lambda: blind.step_to_vectors([span._replace(pair_at=0)], blind.trunk), "as vectors"),
            (lambda: blind.step_to_vectors([IMAGE._replace(pair_at=1)], blind.trunk), "no second type"),
        ):
            with pytest.raises(NativeError, match=cause):
                call()
