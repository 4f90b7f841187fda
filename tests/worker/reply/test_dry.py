"""DRY and its breaker table, against a plain and slow statement of the algorithm."""

import math
import random

import numpy as np
import pytest

from bonsaiq.protocol.sampling import Sampling
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply import breakers as breakers_module
from bonsaiq.worker.reply.breakers import BreakerTables
from bonsaiq.worker.reply.samplers import SamplerFactory
from tests.support.paths import DATA
from tests.support.sampling import make_sampler, pack_mask

TOKENIZER = Tokenizer((DATA / "sapling/tokenizer.json").read_text(), 768)
ZEROS = np.zeros(768, np.float32)


def encode(text):
    return TOKENIZER.encode(text, parse_special=False)


def plain_table(breakers):
    table = set()
    for breaker in (breaker.encode()[:40] for breaker in breakers if breaker):
        for token, text in enumerate(TOKENIZER.pieces):
            if breaker in text:
                table.add((token, ()))
                continue
            for suffix in (text[start:] for start in range(len(text))):
                if breaker.startswith(suffix):
                    table.add((token, tuple(encode(breaker[len(suffix) :].decode())[:20])))
    return table


def plain_penalties(history, table, s):
    if s.dry_multiplier == 0 or s.dry_base < 1 or s.dry_penalty_last_n == 0:
        return {}
    n = len(history) if s.dry_penalty_last_n == -1 else min(len(history), s.dry_penalty_last_n)
    w, allowed = history[len(history) - n :], s.dry_allowed_length
    if n <= allowed:
        return {}
    cap = n
    for i in reversed(range(n)):
        tails = [tail for token, tail in table if token == w[i] and tuple(w[i + 1 : i + 1 + len(tail)]) == tail]
        if tails:
            cap = n - (i + 1) - max(map(len, tails))
            break
    if cap < allowed:
        return {}
    longest = {}
    for j in range(1, n):
        common = 0
        while common < j and w[j - 1 - common] == w[n - 1 - common]:
            common += 1
        longest[w[j]] = max(longest.get(w[j], 0), min(cap, common))
    penalties = {}
    for token, length in longest.items():
        if length >= allowed and (token, ()) not in table:
            exponent = length - allowed
            if s.dry_base > 1.000001:
                exponent = min(exponent, math.trunc(88.7228391 / math.log(s.dry_base)))
            penalties[token] = s.dry_multiplier * s.dry_base**exponent
    return penalties


def penalties(sampler, logits=ZEROS):
    lost = logits - sampler.apply(logits).logits()
    return {int(token): float(lost[token]) for token in np.flatnonzero(lost)}


@pytest.mark.parametrize(
    "breakers",
    [(), ("\n", ":", '"', "*"), ("", "e fox", "e fox and the", "he", "zq zq"), ("z" * 50, "zzq", "<|im_", "q\nz")],
)
def test_dry_matches_its_plain_statement_on_random_histories(breakers):
    rng = random.Random(len(breakers))
    factory, table = SamplerFactory(TOKENIZER, ()), plain_table(breakers)
    phrases = [[749], *map(encode, ["z", "q", " the", " fox", " and", "\n", ":", "zq zq", "z" * 22, "q\nz"])]
    acted = shortened = 0
    for _ in range(120):
        settings = Sampling(
            samplers=("dry",),
            dry_multiplier=rng.choice([0.8, 0.8, -0.5, 5, 0]),
            dry_base=rng.choice([1.75, 1.75, 1.1, 1, 0.5]),
            dry_allowed_length=rng.choice([0, 1, 2, 2, 5]),
            dry_penalty_last_n=rng.choice([-1, -1, -1, 0, 3, 12, 30]),
            dry_sequence_breakers=breakers,
        )
        pool = rng.sample(phrases, rng.randint(2, 4))
        loop = [token for phrase in rng.choices(pool, k=rng.randint(1, 8)) for token in phrase]
        history = [token for part in rng.choices([loop, loop, *pool], k=8) for token in part][:70]
        length = rng.randint(0, len(history))
        with factory.create(settings, len(history)) as sampler:
            sampler.accept(history[:length])
            for token in history[length : length + 12]:
                sampler.accept([token])
                length += 1
                expected = plain_penalties(history[:length], table, settings)
                assert penalties(sampler) == pytest.approx(expected, rel=1e-6)
                acted += bool(expected)
                shortened += expected != plain_penalties(history[:length], set(), settings)
    assert acted > 100
    assert shortened > 30 or not breakers


def test_a_worked_example():
    a, b, c, y = range(4)
    sampler = make_sampler(768, [a, b, c, c, b, c, y, a, b, c], samplers=("dry",), dry_multiplier=0.8)
    assert penalties(sampler) == pytest.approx({c: 1.4, y: 0.8})


def test_the_worst_loop_stays_finite_and_can_still_be_drawn():
    sampler = make_sampler(768, [5] * 32_768, dry_multiplier=5)
    assert sampler.draw(ZEROS) != 5
    assert sampler.draw(ZEROS, pack_mask(np.arange(768) == 5)) == 5


def test_the_exponent_is_clamped():
    sampler = make_sampler(768, [5] * 400, samplers=("dry",), dry_multiplier=1e-6)
    assert penalties(sampler) == pytest.approx({5: 1e-6 * 1.75**158}, rel=1e-6)


def test_a_breaker_whose_character_is_split_over_tokens_still_breaks():
    text = encode("zq龘zq龘")
    assert len(encode("龘")) > 1
    for breakers, acts in [((), True), (("龘",), False)]:
        settings = Sampling(samplers=("dry",), dry_multiplier=1, dry_sequence_breakers=breakers)
        sampler = SamplerFactory(TOKENIZER, ()).create(settings, len(text))
        sampler.accept(text)
        assert bool(penalties(sampler)) == acts


def test_tables_are_cached_within_their_bounds(monkeypatch):
    tables = BreakerTables(TOKENIZER)
    first, kept = tables.get(["a"]), tables.get(["\n", ":"])
    for number in range(breakers_module.MAX_CACHED_TABLES):
        tables.get([f"x{number}"])
        assert tables.get([":", "", "\n"]) is kept
    assert tables.get(["a"]) is not first
    monkeypatch.setattr(breakers_module, "MAX_CACHED_BYTES", 2 * kept.nbytes)
    tables.get(["b"])
    assert tables.get(["\n", ":"]) is not kept
