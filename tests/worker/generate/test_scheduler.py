import random

import pytest

from bonsaiq.worker.generate.scheduler import PREFILL_STEP_S, Scheduler

LONG = 10**6
# Seconds for a step of so many rows: reading the weights hides the first few rows' arithmetic.
MACHINES = {
    "small model": lambda rows: max(0.020, 0.004 + 0.0015 * rows),
    "large model": lambda rows: max(0.3, 0.1 + 0.07 * rows),
    "slow arithmetic": lambda rows: 0.1 + 0.2 * rows,
}


def run(scheduler, pending, cost, steps):
    plans = []
    for _ in range(steps):
        plans.append(scheduler.plan(pending))
        scheduler.record(cost(sum(plans[-1])))
    return plans


@pytest.mark.parametrize("cost", MACHINES.values(), ids=MACHINES)
def test_prefill_beside_decoding_about_doubles_the_step(cost):
    plans = run(Scheduler(128), [1, LONG, 1], cost, 100)
    assert all(plan[0] == plan[2] == 1 for plan in plans)
    ratios = [cost(sum(plan)) / cost(2) for plan in plans[10:] if plan[1]]
    assert len(ratios) > 80
    assert min(ratios) > 1.75 and max(ratios) < 2.25


def test_a_decode_step_that_grows_slower_is_noticed_during_a_long_prefill():
    scheduler = Scheduler(128)
    assert run(scheduler, [1, LONG], lambda rows: 0.02 + 0.002 * rows, 30)[-1] == [1, 11]
    assert run(scheduler, [1, LONG], lambda rows: 0.08 + 0.002 * rows, 60)[-1] == [1, 41]


def test_a_hiccup_in_a_decode_step_does_not_let_a_whole_prompt_in():
    scheduler, cost = Scheduler(128), MACHINES["small model"]
    run(scheduler, [1], lambda rows: 1.0, 3)
    assert run(scheduler, [1, LONG], cost, 2) == [[1, 4], [1, 8]]


def test_prefill_never_starves_however_dear_a_row_is():
    plans = run(Scheduler(128), [1, LONG], lambda rows: 0.01 * rows**3, 100)
    assert sum(plan[1] for plan in plans[20:]) > 70


@pytest.mark.parametrize("cost", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("unit", [12, 32])
def test_prefill_alone_takes_the_largest_chunks_that_end_in_time(cost, unit):
    for (rows,) in run(Scheduler(128, unit), [LONG], cost, 10)[3:]:
        assert rows % unit == 0
        assert cost(rows) <= PREFILL_STEP_S or rows == unit
        assert rows + unit > 128 or cost(rows + unit) > PREFILL_STEP_S


def test_short_prompts_do_not_shrink_the_chunk():
    scheduler, cost = Scheduler(128), MACHINES["small model"]
    run(scheduler, [LONG], cost, 3)
    run(scheduler, [2], lambda rows: 0.5, 5)
    assert scheduler.plan([LONG]) == [120]


def test_prompts_share_the_step_and_a_short_one_leaves_its_rest_to_the_others():
    plans = run(Scheduler(128), [LONG, 6, LONG], MACHINES["small model"], 3)
    assert plans[-1] == [57, 6, 57]


def test_prompts_take_turns_when_there_are_fewer_rows_than_prompts():
    plans = run(Scheduler(128), [1, *[LONG] * 5], MACHINES["slow arithmetic"], 100)
    totals = [sum(column) for column in zip(*plans, strict=True)][1:]
    assert min(totals) > 10 and max(totals) - min(totals) <= 1


def test_any_mix_is_read_to_its_end_within_the_limits():
    rng = random.Random(0)
    for _ in range(100):
        max_rows = rng.choice([9, 16, 128])
        scheduler, pending = Scheduler(max_rows), [rng.choice([1, 2, 7, 200]) for _ in range(rng.randint(1, 8))]
        for _ in range(2000):
            rows = scheduler.plan(pending)
            assert 0 < sum(rows) <= max_rows
            assert all(count == 1 if need == 1 else count <= need for count, need in zip(rows, pending, strict=True))
            scheduler.record(rng.lognormvariate(-3, 2))
            pending = [max(need - count, 1) for need, count in zip(pending, rows, strict=True)]
            if max(pending) == 1:
                break
        assert max(pending) == 1
