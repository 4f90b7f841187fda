"""The drafters and their bookkeeping, without a model."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsaiq.models.active import WeightReads
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS, odds
from bonsaiq.worker.drafts.costs import RowCosts
from bonsaiq.worker.drafts.forced import forced_guess
from bonsaiq.worker.drafts.lookup import LONGEST_SEARCH, Lookup
from bonsaiq.worker.reply.constraints.base import allows
from tests.support.sampling import pack_mask


def common_suffix(tokens, end):
    return max(length for length in range(end + 1) if tokens[end - length : end] == tokens[len(tokens) - length :])


@given(st.lists(st.sampled_from([0, 1, 0xD800, 248_319]), min_size=1, max_size=60), st.integers(1, 60))
def test_a_lookup_follows_a_longest_match(tokens, known):
    lookup = Lookup.of(tokens[:known])
    for token in tokens[known:]:
        lookup = lookup.after(token)
    longest = max(common_suffix(tokens, end) for end in range(len(tokens)))
    assert min(lookup.length, LONGEST_SEARCH) == min(longest, LONGEST_SEARCH)
    if longest:
        assert common_suffix(tokens, lookup.follower) >= lookup.length
    assert lookup.guess == (tokens[lookup.follower] if longest else None)


def test_a_lookup_prefers_the_latest_of_equal_matches():
    assert Lookup.of([1, 2, 3, 1, 2, 4, 9, 2, 5, 1, 2]).guess == 4


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([b"n", b"na", b"name"], (b"name", True)),
        ([b'"', b'":', b'":"'], (b'":', True)),
        ([b"}"], (b"}", True)),
        ([b"n", b"}", b"na"], (b"na", False)),
    ],
)
def test_a_narrow_mask_suggests_a_token(allowed, expected):
    pieces = [b"n", b'"', b"}", *[b"x"] * 40, b"na", b'":', b"name", b'":"']
    mask = pack_mask([piece in allowed for piece in pieces])
    token, forced = forced_guess(mask, pieces)
    assert (pieces[token], forced) == expected
    assert allows(mask, token) and not allows(mask, 3)


def test_a_wide_mask_suggests_nothing():
    assert forced_guess(pack_mask(np.ones(5000, bool)), [b"x"] * 5000) is None


def test_odds_follow_what_happens():
    record, kind = odds.Odds(), odds.match_kind(20)
    for right, low, high in [(False, 0, 0.05), (True, 0.9, 1)]:
        for _ in range(70):
            record.observe(kind, right)
        assert low < record.chance(kind) < high
    assert record.chance(odds.match_kind(1)) == odds.match_kind(1).first_estimate


# The time of a step with so many draft rows.
MACHINES = {
    "rows are free": lambda rows: 1 + 0.002 * rows,
    "rows are cheap": lambda rows: 1 + 0.08 * rows,
    "free, then dear": lambda rows: max(1, 0.3 * rows),
    "bound by arithmetic": lambda rows: 1 + 0.9 * rows,
}


@pytest.mark.parametrize("chance", [0.05, 0.4, 0.9])
@pytest.mark.parametrize("cost", MACHINES.values(), ids=MACHINES)
def test_the_depth_chosen_is_near_the_best_on_a_noisy_machine(cost, chance):
    rng, costs = random.Random(0), RowCosts(1)
    chances = [chance**depth for depth in range(1, MAX_DRAFT_ROWS + 1)]
    chosen = []
    for step in range(600):
        chosen.append(rows := costs.rows_to_verify(chances))
        noise = rng.lognormvariate(0, 0.07) * (5 if rng.random() < 0.02 else 1)
        luck = rng.random()
        tokens = 1 + sum(luck < chance for chance in chances[:rows])
        costs.record(rows, tokens, 0.02 * (1 + step / 600) * cost(rows) * noise, [])
    rate = sum(1 + sum(chances[:rows]) for rows in chosen) / sum(map(cost, chosen))
    assert rate > 0.93 * max((1 + sum(chances[:rows])) / cost(rows) for rows in range(MAX_DRAFT_ROWS + 1))


def test_a_head_is_run_only_for_chances_that_cover_its_time():
    costs = RowCosts(1)
    for _ in range(20):
        costs.record(0, 1, 0.1, [0.03])
    assert costs.head_pays([0.7], 0)
    assert not costs.head_pays([0.2], 0)


def test_with_experts_an_untried_row_is_charged_for_what_it_would_read():
    sparse, dense = RowCosts(1, WeightReads(((1.0, 1), (1 / 16, 24))).for_rows), RowCosts(1)
    for costs in (sparse, dense):
        costs.record(0, 1, 0.1, ())
    assert (sparse.rows_to_verify([0.9, 0.4, 0.2]), dense.rows_to_verify([0.9, 0.4, 0.2])) == (1, 3)
