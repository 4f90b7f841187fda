"""Experts, windows, convolutions and the rest: their numbers, and that nothing moves a bit of them."""

from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.architecture import DenseFfn, Experts
from bonsaiq.native.engine import Capacity, Cells, Span, instruction_sets, measure
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.model.geometry import geometry_of
from tests.support.engines import (
    DEVICE,
    all_logits,
    open_engine,
    pages_of,
    random_model,
    random_tokens,
    same_bits,
    span_of,
)
from tests.support.layer_zoo import DECODERS, WIDTH, zoo_model
from tests.support.random_models import llama
from tests.support.reference_model import ReferenceModel

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU refuses these models")
# Twice round the longest ring, and past two segments.
TOKENS = random_tokens(700)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: zoo_model(tmp_path_factory.mktemp("zoo"), name) for name in DECODERS}


@pytest.fixture(params=DECODERS)
def model(models, request):
    return models[request.param]


def distance(ours, exact):
    """Of the worst row, so that a fault at one window's edge is not averaged away."""
    return np.sqrt(np.mean((ours - exact) ** 2, -1)).max() / exact.std()


def follow_choices(reference, engine):
    """Rounding may swap a row's last expert, which is no fault. So the float model takes the engine's."""
    layers = enumerate(reference.architecture.layers)
    reference.forced_experts = {n: engine.chosen_experts(n) for n, layer in layers if isinstance(layer.ffn, Experts)}


def test_threads_that_share_a_wide_row_take_their_own_part_of_its_biases(tmp_path):
    a = llama(1)
    a = replace(a, layers=(replace(a.layers[0], ffn=DenseFfn(3104, bias=True)),))
    model = random_model(tmp_path, a)
    with open_engine(model, threads=1) as alone, open_engine(model, threads=3) as several:
        assert same_bits(all_logits(several, TOKENS[:6], 2), all_logits(alone, TOKENS[:6], 2))


def sliding(window, layers=1):
    a = llama(layers)
    return replace(a, layers=tuple(replace(each, mixer=replace(each.mixer, window=window)) for each in a.layers))


@pytest.mark.parametrize(("kv_type", "bound", "agreement"), [("f16", 2e-3, 0.99), ("q8", 0.08, 0.9)])
def test_logits_and_chosen_experts_match_the_float_model(model, kv_type, bound, agreement):
    reference, tokens = ReferenceModel(model), TOKENS[:320]
    with open_engine(model, kv_type=kv_type) as engine:
        ours = all_logits(engine, tokens, 320)
        follow_choices(reference, engine)
    assert distance(ours, reference.logits(tokens)) < bound
    for layer, ids in reference.forced_experts.items():
        assert (ids == reference.chosen_experts[layer]).all(1).mean() >= agreement


def test_equal_scores_go_to_the_lower_ids(tmp_path):
    a = llama(1)
    a = replace(a, layers=(replace(a.layers[0], ffn=Experts(7, 3, 32, bias=True)),))
    given = {"ffn_gate_inp": 0, "ffn_gate_inp.bias": [0, 1, 1, 1, 2, 1, 0]}
    with open_engine(random_model(tmp_path, a, **given)) as engine:
        all_logits(engine, TOKENS[:2])
        assert engine.chosen_experts(0).tolist() == [[1, 2, 4]] * 2


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_chunks_threads_and_neighbours_move_no_bit(model, kv_type):
    with open_engine(model, kv_type=kv_type) as engine:
        expected = all_logits(engine, TOKENS, 320)
    # Its rings are shorter, too.
    with open_engine(model, kv_type=kv_type, threads=2, max_rows=48, max_logit_rows=48) as engine:
        other, position, rng = TOKENS[::-1], 0, np.random.default_rng(0)
        for step in range(len(TOKENS)):
            end = min(position + rng.choice([1, 1, 2, 13, 47]), len(TOKENS))
            logits = engine.step([span_of(other, step, step + 1, 1), span_of(TOKENS, position, end)])
            assert same_bits(logits[1:], expected[position:end])
            if (position := end) == len(TOKENS):
                break


def test_every_instruction_set_gives_the_same_bits(model):
    results = []
    for name in instruction_sets():
        with open_engine(model, instruction_set=name) as engine:
            results.append(all_logits(engine, TOKENS[:90], 89))
    assert len(results) > 1 and all(same_bits(results[0], other) for other in results)


def test_rejected_drafts_leave_no_trace(model):
    with open_engine(model, max_draft_rows=5, max_rows=8, max_logit_rows=8) as engine:
        expected, position = all_logits(engine, TOKENS[:240], 8, sequence=1), 0
        for step in range(60):
            kept = step % 6
            guess = [*TOKENS[: position + 1 + kept], *[7] * (5 - kept)]
            logits = engine.step([span_of(guess, position, position + 6, draft_rows=5)])
            assert same_bits(logits[: 1 + kept], expected[position : position + 1 + kept])
            position += 1 + kept
            if step % 7 == 3:
                engine.copy_state(2, 0, position)
                engine.copy_state(0, 2, position)


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
@pytest.mark.parametrize("position", [9, 64, 599])
def test_exported_parts_are_the_same_bytes_from_any_engine_and_go_on_in_another(model, kv_type, position):
    def exported(engine):
        pages = enumerate(pages_of(0)[: -(-position // 64)])
        return (
            [engine.export_state(0, layers, position) for layers in parts],
            [engine.export_page(page, engine.trunk, min(64, position - 64 * index)) for index, page in pages],
        )

    parts = [range(layer, layer + 1) for layer in range(len(model.architecture.layers))]
    with (
        open_engine(model, kv_type=kv_type) as engine,
        open_engine(model, kv_type=kv_type, max_rows=40, max_logit_rows=40) as small,
    ):
        all_logits(engine, TOKENS[:position])
        all_logits(small, TOKENS[::-1][:80], 40)
        all_logits(small, TOKENS[:position], 40)
        states, pages = exported(engine)
        assert (states, pages) == exported(small)
        for layers, data in zip(parts, states, strict=True):
            small.import_state(1, layers, position, data)
        for page, data in zip(pages_of(1), pages, strict=False):
            small.import_page(page, small.trunk, data)
        expected = all_logits(engine, TOKENS[: position + 40], start=position)
        assert same_bits(all_logits(small, TOKENS[: position + 40], sequence=1, start=position), expected)


def test_the_layers_may_be_cut_anywhere_up_to_the_last_cut(model):
    a, span = model.architecture, span_of(TOKENS, 0, 100)._replace(logit_rows=3)
    with open_engine(model) as engine:
        expected = all_logits(engine, TOKENS[:100])[-3:]
        for cut in range(1, len(a.layers)):
            rest = span._replace(vectors=engine.step_to_vectors([span._replace(logit_rows=100)], range(cut)))
            if cut <= a.last_cut:
                assert same_bits(engine.step([rest], cut), expected)
            else:
                with pytest.raises(NativeError, match=f"reads the KV of one before layer {cut}"):
                    engine.step([rest], cut)


def test_a_sliding_layer_keeps_its_window_and_a_step_whatever_the_context():
    capacity = Capacity("q8", 1, 64, 1)
    page_bytes = measure(geometry_of(llama(1)), capacity).page_bytes
    assert measure(geometry_of(sliding(128)), capacity)[:2] == (0, 4 * page_bytes)


@pytest.mark.parametrize("distance_moved", [-131, 77])
def test_a_moved_window_goes_on_as_if_it_had_been_computed_there(tmp_path, distance_moved):
    """One layer's keys and values depend on their tokens alone, so this move is exact but for rounding."""
    with open_engine(random_model(tmp_path, sliding(100)), kv_type="f16") as engine:
        expected = all_logits(engine, TOKENS[:420], sequence=1)[400:]
        all_logits(engine, TOKENS[:400])
        engine.move_cells(Cells(pages_of(2), 0), Cells(pages_of(0), 5), 100)
        engine.move_state(0, 400 + distance_moved)
        assert distance(engine.step([Span(TOKENS[400:420], 400 + distance_moved, pages_of(0), 0, 20)]), expected) < 2e-3


def test_images_enter_at_their_rows_and_places_in_any_chunks(models):
    model, rng, rows = models["shared expert"], np.random.default_rng(0), np.arange(5, 17, dtype=np.int32)
    places = np.repeat(np.r_[:5, [5] * 12, 9:22][:, None], 3, 1).astype(np.int32)
    places[rows, 1:] += np.stack(np.divmod(np.arange(12), 4), 1)
    vectors = rng.standard_normal((3, 12, WIDTH), np.float32)
    image = {"places": places, "image_rows": rows, "image_vectors": vectors}
    reference = ReferenceModel(model)
    with open_engine(model, kv_type="f16") as engine:
        whole = engine.step([span_of(TOKENS, 0, 30)._replace(**image)]).copy()
        follow_choices(reference, engine)
        assert distance(whole, reference.logits(TOKENS[:30], **image)) < 2e-3
        first = span_of(TOKENS, 0, 9)._replace(places=places[:9], image_rows=rows[:4], image_vectors=vectors[:, :4])
        second = span_of(TOKENS, 9, 20)._replace(
            places=places[9:20], image_rows=rows[4:] - 9, image_vectors=vectors[:, 4:]
        )
        for span in (first, second, span_of(TOKENS, 20, 30)._replace(rope_offset=-8)):
            logits = engine.step([span_of(TOKENS, 0, 2, 1), span])[2:]
            assert same_bits(logits, whole[span.position :][: len(logits)])
        with pytest.raises(NativeError, match="image row 9 is outside"):
            engine.step([first._replace(image_rows=rows[1:5])])


def test_a_draft_head_may_have_experts(models):
    reference = ReferenceModel(models["shared expert"])
    with open_engine(models["shared expert"], kv_type="f16", max_draft_rows=1) as engine:
        all_logits(engine, TOKENS[:9])
        ours = engine.draft([span_of(TOKENS, 9, 10)], chained=False)
        assert distance(ours, reference.draft_logits(TOKENS[:10])[-1:]) < 2e-3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ffn": Experts(4, 5, 32)}, "experts in use is 5"),
        ({"ffn": Experts(4, 2, 48)}, "experts' width is 48"),
        ({"ffn": Experts(4, 2, 32, shared_gate=True)}, "needs that expert"),
        ({"ffn": Experts(4, 2, 32, shared_width=32, own_norms=True)}, "norms around the FFN"),
        ({"mixer": replace(llama().attentions[0], window=-1)}, "window is -1"),
        ({"mixer": replace(llama().attentions[0], window=8, shares_kv=True)}, "no earlier one has KV"),
        ({"mixer": replace(llama().attentions[0], both_ways=True)}, "in every layer or in none"),
    ],
)
def test_a_layer_that_cannot_run_is_refused_by_name(change, cause):
    a = llama()
    with pytest.raises(NativeError, match=cause):
        measure(geometry_of(replace(a, layers=(a.layers[0], replace(a.layers[1], **change)))), Capacity("q8", 1, 1, 1))
