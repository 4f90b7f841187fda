"""Which models are in memory: single decisions, and whole runs on a simulated clock."""

import random
from collections import deque

import pytest

from bonsaiq.cli.hosting.turns import BACKGROUND_DELAY_S, Phase, Standing, decide

NOW = 1000.0


def loaded(size=1, *, idle_s=0, age_s=500, load_s=1):
    ready_at = NOW - age_s
    return Standing(size, Phase.READY, False, started_at=ready_at - load_s, ready_at=ready_at, busy_at=NOW - idle_s)


def wanted(size=1, *, for_s=0, urgent=True):
    return Standing(size, preload=False, wanted_since=NOW - for_s, urgent=urgent)


def test_at_the_start_those_that_fit_are_loaded_in_order():
    models = [Standing(size) for size in (3, 2, 1)]
    assert decide(models, 4, NOW) == ([models[0], models[2]], [])


def test_the_model_that_has_been_idle_longest_makes_room():
    busy, recent, old = loaded(), loaded(idle_s=10), loaded(idle_s=99)
    assert decide([busy, recent, old, wanted()], 3, NOW) == ([], [old])
    old.phase = Phase.DRAINING
    assert decide([busy, recent, old, wanted()], 3, NOW) == ([], []), "that room is on its way"


def test_no_model_leaves_in_vain():
    small, large, busy = loaded(1, idle_s=99), loaded(4, idle_s=10), loaded(4)
    assert decide([small, large, busy, wanted(4)], 9, NOW).drain == [large]
    assert decide([small, busy, wanted(4)], 5, NOW).drain == []


def test_a_busy_model_keeps_its_room_for_four_times_its_load():
    busy = loaded(load_s=30)
    assert decide([busy, wanted(for_s=119)], 1, NOW).drain == []
    assert decide([busy, wanted(for_s=121)], 1, NOW).drain == [busy]
    assert decide([loaded(load_s=30, age_s=100), wanted(for_s=500)], 1, NOW).drain == []
    assert decide([busy, wanted(for_s=121, urgent=False)], 1, NOW).drain == []
    assert decide([busy, wanted(for_s=121 + BACKGROUND_DELAY_S, urgent=False)], 1, NOW).drain == [busy]


def test_a_small_model_need_not_wait_behind_a_large_one():
    small = wanted(1)
    assert decide([loaded(4), wanted(4, for_s=1), small], 5, NOW) == ([small], [])
    assert decide([loaded(4), wanted(5, for_s=1), small], 5, NOW) == ([], [])


def test_an_idle_model_is_unloaded_and_stays_so():
    idle = loaded(idle_s=61)
    assert decide([idle, loaded(idle_s=59)], 9, NOW, 60) == ([], [idle])
    idle.phase = Phase.UNLOADED
    assert decide([idle], 9, NOW, 60) == ([], [])


@pytest.mark.parametrize("seed", range(20))
def test_under_any_load_nothing_starves_thrashes_or_overfills(seed):
    rng, step_s, load_s, end_s = random.Random(seed), 0.25, 2, 600
    capacity = 10
    models = [Standing(rng.randint(1, capacity)) for _ in range(rng.randint(3, 6))]
    rates = {model: rng.choice([0.01, 0.1, 1]) for model in models}
    queues = {model: deque() for model in models}
    longest_wait_s, loads = 0, dict.fromkeys(models, 0)
    for now in (tick * step_s for tick in range(1, int(end_s / step_s))):
        for model, queue in queues.items():
            queue.extend([now] * (rng.random() < rates[model]))
            longest_wait_s = max(longest_wait_s, now - queue[0] if queue else 0)
            if model.phase is Phase.LOADING and now >= model.started_at + load_s:
                model.phase, model.ready_at, model.busy_at, model.preload = Phase.READY, now, now, False
            elif model.phase is Phase.DRAINING and rng.random() < 0.5:
                model.phase = Phase.UNLOADED
            if model.phase is Phase.READY and queue:
                model.busy_at = now
                queue.clear()
            is_wanted = queue and model.phase in (Phase.UNLOADED, Phase.DRAINING)
            model.wanted_since, model.urgent = (model.wanted_since or now) if is_wanted else None, True
        moves = decide(models, capacity, now)
        for model in moves.drain:
            assert rates[model] < 1 or now - model.ready_at >= 4 * load_s
            model.phase = Phase.DRAINING
        for model in moves.load:
            model.phase, model.started_at, model.wanted_since = Phase.LOADING, now, None
            loads[model] += 1
        assert sum(model.memory_bytes for model in models if model.phase is not Phase.UNLOADED) <= capacity
    assert longest_wait_s < len(models) * (5 * load_s + 2), "each of the others has one turn at most"
    assert all(loads[model] <= end_s / (5 * load_s) for model in models if rates[model] == 1)
