import hashlib
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bonsaiq.native.handle import NativeError
from bonsaiq.native.sampler import Candidates, NoTokenAllowed
from bonsaiq.protocol.sampling import MAX_INT, MAX_MAGNITUDE, Sampling
from tests.support.paths import DATA, ROOT
from tests.support.sampling import floats, make_sampler, pack_mask, survivors

LLAMA = json.loads((DATA / "llama_samplers.json").read_text())
ROWS = [floats(row) for row in LLAMA["rows"]]
PLAIN = {"samplers": ()}


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits)


def assert_same_as_llama(sampler, row, expected):
    logits = sampler.apply(row).logits()
    assert np.flatnonzero(logits > -np.inf).tolist() == expected["tokens"]
    np.testing.assert_allclose(logits[expected["tokens"]], expected["logits"], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("case", LLAMA["chains"], ids=lambda case: json.dumps(case["changes"])[:60])
def test_stages_match_llama_cpp(case):
    sampler = make_sampler(len(ROWS[0]), LLAMA["history"], **LLAMA["neutral"] | case["changes"])
    for row, expected in zip(ROWS, case["results"], strict=True):
        assert_same_as_llama(sampler, row, expected)


@pytest.mark.parametrize("case", LLAMA["mirostat"], ids=lambda case: json.dumps(case["changes"]))
def test_mirostat_follows_llama_cpp_from_step_to_step(case):
    changes = case["changes"]
    sampler = make_sampler(len(ROWS[0]), **changes)
    for step, expected in enumerate(case["results"]):
        row = ROWS[step % len(ROWS)]
        assert_same_as_llama(sampler, row, expected)
        surprise = dict(zip(expected["tokens"], -log_softmax(expected["logits"]) / math.log(2), strict=True))
        mu_after = {
            t: sampler.mu - changes["mirostat_eta"] * (s - changes["mirostat_tau"]) for t, s in surprise.items()
        }
        drawn = sampler.draw(row)
        assert sampler.mu == pytest.approx(mu_after[drawn], abs=1e-3)
        # The two draw with different noise, so go on from llama.cpp's token.
        sampler.mu = mu_after[expected["drawn"]]


@pytest.mark.parametrize("stage", [{"top_p": 0.6}, {"min_p": 0.3}, {"typical_p": 0.5}], ids=str)
@pytest.mark.parametrize("row", [*ROWS, floats([0] * 150 + [9] * 2)], ids=["even", "wide", "zipf", "ties"])
def test_min_keep_adds_the_next_tokens_in_a_stages_own_order(stage, row):
    allowed = np.arange(len(row)) % 7 != 0
    tokens, logprobs = np.flatnonzero(allowed), log_softmax(row[allowed])
    distance = abs(logprobs - np.exp(logprobs) @ logprobs) if "typical_p" in stage else -logprobs
    order = tokens[np.argsort(distance, kind="stable")]

    def kept(min_keep):
        sampler = make_sampler(len(row), **LLAMA["neutral"] | stage, min_keep=min_keep)
        return survivors(sampler, row, pack_mask(allowed))

    usual = len(kept(0))
    for min_keep in (1, 2, usual, usual + 1, usual + 20, MAX_INT):
        assert kept(min_keep) == sorted(order[: max(usual, min_keep)])


@pytest.mark.parametrize(("min_keep", "kept"), [(3, [2, 3, 4]), (4, [0, 1, 2, 3, 4])])
def test_xtc_drops_nothing_if_that_would_leave_fewer_than_min_keep(min_keep, kept):
    sampler = make_sampler(6, samplers=("xtc",), xtc_probability=1, min_keep=min_keep, logit_bias=((5, None),))
    assert survivors(sampler, floats([5, 4.9, 4.8, 0, 0, 0])) == kept


def chi_square_z(counts, probabilities):
    """The statistic in standard deviations, by the Wilson-Hilferty approximation."""
    expected = probabilities.ravel() * counts.sum()
    assert expected.min() > 5
    freedom = expected.size - 1
    statistic = ((counts.ravel() - expected) ** 2 / expected).sum()
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def draws_along_a_reply(sampler, logits, count):
    tokens = []
    for _ in range(count):
        tokens.append(sampler.draw(logits))
        sampler.accept(tokens[-1:])
    return np.array(tokens)


def test_draws_follow_the_softmax_and_are_independent():
    logits, count = floats(np.linspace(2, 0, 12)), 20_000
    probabilities = np.exp(log_softmax(logits / 0.8))
    first, next_choice, next_seed = (
        draws_along_a_reply(make_sampler(12, room=count, samplers=("temperature",), **key), logits, count)
        for key in ({"seed": 1}, {"seed": 1, "choice": 1}, {"seed": 2})
    )
    assert abs(chi_square_z(np.bincount(first), probabilities)) < 3
    assert chi_square_z(np.bincount(first), np.exp(log_softmax(logits / 0.85))) > 3
    for other in (np.roll(first, 1), next_choice, next_seed):
        assert abs(chi_square_z(np.bincount(first * 12 + other), np.outer(probabilities, probabilities))) < 3


def test_the_draw_is_the_argmax_of_logits_plus_the_documented_noise():
    def splitmix(key, index):
        bits = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    seed, choice, logits = 2**64 - 1, 3, ROWS[0]
    drawn = draws_along_a_reply(make_sampler(len(logits), room=200, seed=seed, choice=choice, **PLAIN), logits, 200)
    for position, token in enumerate(drawn):
        key = splitmix(splitmix(splitmix(splitmix(seed, 0), choice), 0), position)
        uniform = np.array([((splitmix(key, t) >> 12) + 0.5) / 2**52 for t in range(len(logits))])
        assert token == np.argmax(logits - np.log(-np.log(uniform)))


def test_xtc_acts_as_often_as_asked():
    sampler = make_sampler(3, room=4000, samplers=("xtc",), xtc_probability=0.3, xtc_threshold=0.01)
    drawn = draws_along_a_reply(sampler, floats([3, 0, -20]), 4000)
    spared = 0.3 + 0.7 / (1 + math.exp(3))
    assert abs(chi_square_z(np.bincount(drawn), np.array([1 - spared, spared]))) < 3


@pytest.mark.parametrize("size", [1, 31, 129, 5000, 49_152])
def test_cuts_equal_a_stable_sort_even_among_ties(size):
    random = np.random.default_rng(size)
    for logits in (random.normal(0, 3, size), random.integers(-3, 3, size), np.arange(size) / 500, np.zeros(size)):
        logits = floats(logits)
        allowed = random.random(size) < random.choice([0.01, 0.9])
        allowed[-1] = True
        order = np.array([t for t in np.argsort(-logits, kind="stable") if allowed[t]])
        for k in (1, 40, 300):
            sampler = make_sampler(size, samplers=("top_k",), top_k=k)
            assert survivors(sampler, logits, pack_mask(allowed)) == sorted(order[:k])
        mass = np.exp(log_softmax(logits[order])).cumsum()
        for p in (0.31, 0.97):
            kept = survivors(make_sampler(size, samplers=("top_p",), top_p=p), logits, pack_mask(allowed))
            assert kept == sorted(order[: len(kept)])
            assert np.searchsorted(mass, p - 1e-6) < len(kept) <= np.searchsorted(mass, p + 1e-6) + 1


def test_log_probabilities_hold_their_precision_over_a_large_vocabulary():
    logits = floats(np.random.default_rng(0).normal(0, 1, 248_320))
    logits[[7, 3, 200_000]] = 18, 9, 9
    candidates = Candidates(len(logits))
    candidates.load(logits)
    chosen, top = candidates.logprobs(5, 20)
    expected = log_softmax(logits)
    likeliest = np.argsort(-logits, kind="stable")[:20]
    assert [token for token, _ in top] == likeliest.tolist()
    np.testing.assert_allclose([chosen, *(p for _, p in top)], expected[[5, *likeliest]], atol=3e-6)


def test_log_probabilities_after_the_chain_list_only_what_was_left():
    candidates = make_sampler(4, top_k=2, temperature=0.5).apply(floats([0, 2, 1.5, -1]))
    chosen, top = candidates.logprobs(2, 4)
    assert dict(top) == pytest.approx(dict(zip((1, 2), log_softmax([4, 3]), strict=True)))
    assert chosen == top[1][1]


def test_the_mask_comes_before_every_cut():
    sampler = make_sampler(40, top_k=1)
    assert sampler.draw(floats(range(40)), pack_mask(np.arange(40) % 11 == 0)) == 33


@pytest.mark.parametrize("temperature", [0, -1, 1e-300, 1e-37, 1e-9])
def test_a_vanishing_temperature_takes_the_maximum_after_penalties(temperature):
    sampler = make_sampler(4, [3], temperature=temperature, presence_penalty=5)
    assert sampler.draw(floats([200, 200.5, 200.25, 203])) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_refused(bad):
    with pytest.raises(NativeError, match="not finite"):
        make_sampler(3).draw(floats([0, bad, 1]))


def test_banning_all_that_is_allowed_is_refused():
    sampler = make_sampler(3, logit_bias=((0, None), (1, None), (1, 1e300)))
    assert sampler.draw(floats([9, 9, 0])) == 2
    with pytest.raises(NoTokenAllowed, match="logit_bias bans every token that the constraint allows"):
        sampler.draw(floats([9, 9, 0]), pack_mask([True, True, False]))


def test_ignore_eos_yields_only_to_a_constraint_that_allows_nothing_else():
    sampler = make_sampler(3, end_tokens=(2, 2), ignore_eos=True)
    assert survivors(sampler, floats([0, 0, 50])) == [0, 1]
    assert sampler.draw(floats([0, 0, 50]), pack_mask([False, False, True])) == 2


def test_misuse_is_refused():
    with pytest.raises(NativeError, match="token 3 is not among"):
        make_sampler(3, logit_bias=((3, 1.0),))
    with pytest.raises(NativeError, match="token -1 is not among"):
        make_sampler(3, [-1])
    with pytest.raises(NativeError, match="history is full"):
        make_sampler(3).accept([0])
    with pytest.raises(ValueError, match="of 3 items, not 2"):
        make_sampler(3).draw(floats([0, 1]))


def extreme_settings():
    tiny = [5e-324, 1e-300, 1e-40, 1e-37, 1e-7]
    sizes = [0, *tiny, 0.5, 1 - 1e-16, 1, 1 + 1e-7, 2, MAX_MAGNITUDE]
    real = st.sampled_from([*sizes, *(-size for size in sizes)])
    count = st.sampled_from([0, 1, 2, 50, MAX_INT])
    fields = Sampling.model_fields
    bias = st.sampled_from([None, 1e308, -1e308, 3e38, -3e38, 1.0])
    return st.fixed_dictionaries(
        {name: real for name, field in fields.items() if field.annotation is float}
        | {name: count for name, field in fields.items() if field.annotation is int}
        | {
            "repeat_penalty": st.sampled_from(sizes[1:]),
            "mirostat": st.sampled_from([0, 0, 0, 1, 2]),
            "samplers": st.lists(st.sampled_from(Sampling().samplers), max_size=12),
            "logit_bias": st.lists(st.tuples(st.integers(1, 5), bias), max_size=6),
        }
    )


@settings(max_examples=300)
@given(extreme_settings(), st.sampled_from([0, 1e-30, 3, 1e37]), st.integers(1, 2**8 - 1))
def test_any_admitted_settings_give_an_allowed_token_and_finite_numbers(changes, scale, mask_bits):
    allowed = [bool((mask_bits | 1) >> token & 1) for token in range(8)]
    sampler = make_sampler(8, [0, 1] * 200, room=3, **changes)
    logits = floats([1, -1, 0.5, 1, 2, -3, 0, 0]) * np.float32(scale)
    for _ in range(3):
        candidates = sampler.apply(logits, pack_mask(allowed))
        assert (candidates.logits() < np.inf).all()
        token = sampler.draw(logits, pack_mask(allowed))
        chosen, top = candidates.logprobs(token, 8)
        assert allowed[token] and (token, None) not in changes["logit_bias"]
        assert (token, chosen) in top
        assert sum(math.exp(logprob) for _, logprob in top) == pytest.approx(1, abs=1e-5)
        assert all(map(math.isfinite, [sampler.mu, *(logprob for _, logprob in top)]))
        sampler.accept([token])


def digest_of_many_draws():
    # Integers, since NumPy's own distributions may differ between CPUs.
    logits = floats((np.arange(5003) ** 3 % 9973) ** 2 // 9973 - 5000) / 512
    digest = hashlib.sha256()
    for case in LLAMA["chains"] + LLAMA["mirostat"]:
        changes = LLAMA["neutral"] | {"samplers": Sampling().samplers, "dry_multiplier": 0.8} | case["changes"]
        sampler = make_sampler(len(logits), LLAMA["history"] * 2, room=3, **changes)
        for _ in range(3):
            candidates = sampler.apply(logits)
            token = sampler.draw(logits)
            digest.update(
                candidates.logits().tobytes() + repr((token, sampler.mu, candidates.logprobs(token, 5))).encode()
            )
            sampler.accept([token])
    return digest.hexdigest()[:16]


def test_every_cpu_gives_these_very_bits():
    """If this changes on purpose, so do seeded replies: raise NUMERICS_VERSION."""
    script = "from tests.native.test_sampler import digest_of_many_draws as digest; print(digest())"
    scalar = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"BONSAIQ_ISA": "scalar"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (digest_of_many_draws(), scalar.stdout.strip()) == ("c5ab0fc2cb79ad63",) * 2
