import itertools

from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.worker.split.plan import MOST_ROWS_AHEAD, Plan, Shape, Task, best_plan, pays, stage_s

BONSAI = Shape(63, 1, 32, 256, 1.0, 20480, 34816, 157_000_000)
LAYER_S = 0.0013


def task(rows, position=0, shape=BONSAI, bytes_per_s=110e6):
    return Task(shape, position, rows, LAYER_S, LAYER_S / 4, bytes_per_s)


@given(st.integers(2, 7), st.lists(st.floats(1e-4, 1e-2), min_size=1, max_size=3), st.integers(65, 30_000))
def test_no_other_cuts_have_a_quicker_slowest_worker(last_cut, speeds, rows):
    reading, speeds = task(rows, shape=BONSAI._replace(last_cut=last_cut)), sorted(speeds)
    _, plan = best_plan(reading, speeds)
    assert [layer for layers in plan.layers for layer in layers] == list(range(last_cut)) and all(plan.layers)
    assert plan.chunk_rows % 32 == 0 and (len(plan.layers) + 1) * plan.chunk_rows <= MOST_ROWS_AHEAD
    for cuts in itertools.combinations(range(1, last_cut), len(plan.layers) - 1):
        other = Plan(tuple(itertools.starmap(range, itertools.pairwise([0, *cuts, last_cut]))), plan.chunk_rows)
        assert max(stage_s(reading, plan, speeds)) <= max(stage_s(reading, other, speeds)) * (1 + 1e-9)


def test_sending_a_long_prefix_must_pay():
    for position, worth_it in ((0, True), (30_000, False)):
        reading = task(200, position)
        assert pays(best_plan(reading, [LAYER_S])[0], reading.alone_s) == worth_it


def test_a_slow_link_takes_fewer_workers_and_many_workers_smaller_chunks():
    def planned(helpers, **options):
        return best_plan(task(8192, **options), [LAYER_S] * helpers)[1]

    assert len(planned(40).layers) == 16 > len(planned(40, bytes_per_s=10e6).layers)
    assert planned(15).chunk_rows < planned(1).chunk_rows


def test_a_model_with_too_few_layers_has_no_plan():
    assert best_plan(task(8192, shape=BONSAI._replace(last_cut=1)), [LAYER_S]) is None


def test_two_workers_of_a_shallow_model_cut_within_a_layer():
    for last_cut, ffn_share, expected in ((7, 0.7, (4, True)), (7, 0, (3, False)), (8, 0.7, (4, False))):
        _, plan = best_plan(task(2048, shape=BONSAI._replace(last_cut=last_cut, ffn_share=ffn_share)), [LAYER_S])
        assert (len(plan.layers[0]), plan.lends_ffn) == expected
