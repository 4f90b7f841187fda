"""The cache on integers alone."""

import random

import numpy as np
import pytest

from bonsaiq.worker.cache.checkpoints import checkpoint_positions, message_boundaries
from bonsaiq.worker.cache.memory_tier import MAX_ENTRIES
from bonsaiq.worker.cache.suffix import FRESH_TAIL, LONGEST_HEAD, Move, plan_moves
from tests.worker.cache.simulator import Simulator

both_kinds = pytest.mark.parametrize("recurrent", [False, True], ids=["dense", "hybrid"])
HEADER = [7, 8, 9]


def text(length, seed):
    rng = random.Random(seed)
    return [rng.randrange(10, 50_000) for _ in range(length)]


@both_kinds
@pytest.mark.parametrize("seed", range(12))
def test_random_operations_keep_every_owner_count_and_every_cell_right(recurrent, seed):
    rng = random.Random(seed)
    jobs = rng.randint(1, 4)
    simulator = Simulator(recurrent=recurrent, jobs=jobs, context=704, checkpoints=rng.choice([0, 2, 9]))
    messages = [text(length, seed) for seed, length in enumerate([128, 70, 5, 31, 100, 140, 64])]
    running, parked = [], set()
    for _ in range(400):
        action = rng.random()
        if action < 0.3 and len(running) < jobs:
            chosen = [
                messages[rng.random() < 0.1],
                *(messages[i] for i in sorted(rng.sample(range(1, 7), rng.randint(0, 5)))),
            ]
            options = {"cache_prompt": rng.random() < 0.9, "suffix_reuse": rng.random() < 0.4}
            running.append(simulator.start(*chosen, tenant=rng.choice(["ann", "ann", "bob"]), **options))
        elif action < 0.36 and running:
            parked ^= {rng.choice(running)}
        elif action < 0.5 and running:
            running.pop(rng.randrange(len(running))).handle.close()
        else:
            for job in running:
                if not job.pending and len(job.tokens) < 704:
                    job.tokens.append(rng.choice(messages[2]))
            simulator.step([job for job in running if job not in parked], rng.choice([1, 50, 300]))
        simulator.check()
    assert simulator.tier.stats.hit_tokens or (recurrent and jobs == 1)


@both_kinds
def test_tenants_share_nothing_and_cache_prompt_false_neither_reads_nor_writes(recurrent):
    simulator, prompt = Simulator(recurrent=recurrent), text(300, 1)
    assert simulator.run(prompt, cache_prompt=False).cached == 0
    assert simulator.run(prompt).cached == 0
    assert simulator.run(prompt, tenant="bob", suffix_reuse=True).cached == 0
    assert simulator.run(prompt, cache_prompt=False).cached == 0
    assert simulator.run(prompt).cached == 299


@both_kinds
def test_a_reply_is_cached_too(recurrent):
    simulator, prompt, reply = Simulator(recurrent=recurrent), text(100, 1), text(90, 2)
    simulator.run(prompt, reply=reply)
    assert simulator.run(prompt, reply, text(20, 3)).cached == 190
    assert len(simulator.tier.cached) == 1


@both_kinds
def test_requests_that_arrive_together_compute_their_prefix_once(recurrent):
    simulator, shared = Simulator(recurrent=recurrent), text(1500, 1)
    together = [simulator.start(shared + text(40, seed)) for seed in (2, 3, 3)]
    while any(job.pending for job in together):
        simulator.step(together)
    assert simulator.memory.computed == 1500 + 40 + 40 + 1


@both_kinds
def test_a_job_stops_waiting_for_a_leader_that_is_parked_or_cancelled(recurrent):
    simulator, prompt = Simulator(recurrent=recurrent), text(900, 1)
    leader, follower, third = (simulator.start(prompt) for _ in range(3))
    simulator.step([leader, follower, third])
    assert (leader.computed, follower.computed) == (300, 0)
    simulator.step([follower, third])
    assert follower.computed >= 300 and third.computed == 0
    reached = follower.computed
    follower.handle.close()
    simulator.step([third])
    assert third.handle.cached == reached


def test_a_hybrid_leaves_a_checkpoint_where_a_prompt_parts_from_a_cached_one():
    simulator, shared = Simulator(recurrent=True), text(1300, 1)
    assert [simulator.run(shared + text(200, seed)).cached for seed in (2, 3, 4)] == [0, 1024, 1300]


@both_kinds
def test_a_chat_outlives_the_short_requests_between_its_turns(recurrent):
    simulator = Simulator(recurrent=recurrent, jobs=2, context=2048, checkpoints=4)
    chat = [text(1200, 0)]
    for turn in range(6):
        reply = text(60, f"reply {turn}")
        shared = sum(map(len, chat))
        chat.append(text(30, f"question {turn}"))
        assert simulator.run(*chat, HEADER, reply=reply).cached >= (0.9 * shared if turn else 0)
        chat.append(HEADER + reply)
        for title in range(12):
            simulator.run(text(250, f"title {turn} {title}"), HEADER, reply=text(8, title))
    assert simulator.tier.stats.evicted_pages > 100


def test_even_a_long_entry_ages_out_and_entries_are_bounded():
    simulator = Simulator(recurrent=False, jobs=1, context=1024)
    simulator.run(text(800, 0))
    for seed in range(1, 200):
        simulator.run(text(64, seed))
    assert simulator.run(text(800, 0)).cached == 0

    simulator = Simulator(recurrent=False, jobs=1, context=64 * (MAX_ENTRIES + 50))
    simulator.check = lambda: None
    for token in range(MAX_ENTRIES + 20):
        simulator.run([token, 1])
    assert len(simulator.tier.cached) == MAX_ENTRIES


@both_kinds
def test_moved_cells_and_all_after_them_never_serve_an_exact_hit(recurrent):
    simulator = Simulator(recurrent=recurrent)
    before, after = text(1200, 1), text(800, 2)
    simulator.run(before, text(200, 3), after, HEADER)
    edited = (before, text(90, 4), after, HEADER)
    reused = simulator.run(*edited, suffix_reuse=True)
    assert reused.moved >= 800 - LONGEST_HEAD - FRESH_TAIL and reused.cached - reused.moved == 1200
    assert 1200 <= simulator.run(*edited).cached <= 1290 + LONGEST_HEAD


@both_kinds
def test_a_stretch_that_ends_between_checkpoints_takes_no_state_from_the_text_after_it(recurrent):
    simulator, system, kept, cut = Simulator(recurrent=recurrent), text(200, 1), text(600, 2), text(400, 3)
    simulator.run(system, text(50, 4), kept, cut, HEADER)
    reused = simulator.run(system, text(30, 5), kept, cut[:200], HEADER, suffix_reuse=True)
    # On a hybrid the last checkpoint inside the stretch is where `kept` ends.
    assert reused.moved == (600 if recurrent else 800 - FRESH_TAIL) - LONGEST_HEAD


@both_kinds
def test_what_was_computed_after_a_move_is_not_computed_again(recurrent):
    simulator, system, kept = Simulator(recurrent=recurrent), text(500, 1), text(800, 2)
    simulator.run(system, text(200, 3), kept, HEADER)
    edited = (system, text(90, 4), kept, text(400, 5), HEADER)
    simulator.memory.computed = 0
    choices = [simulator.start(*edited, suffix_reuse=True) for _ in range(3)]
    while any(choice.pending for choice in choices):
        simulator.step(choices)
    # A hybrid reads the head a second time, to leave a checkpoint where the exact cells end.
    ends = LONGEST_HEAD + (LONGEST_HEAD if recurrent else FRESH_TAIL)
    assert simulator.memory.computed <= 90 + ends + 400 + 3 * len(HEADER)
    for choice in choices:
        choice.handle.close()
    again = simulator.run(*edited, suffix_reuse=True)
    assert again.entry.prompt_length - again.cached <= len(HEADER)


@both_kinds
def test_another_conversation_is_no_donor(recurrent):
    simulator, document = Simulator(recurrent=recurrent), text(900, 1)
    simulator.run(text(30, 2), text(50, 3), document)
    assert simulator.run(text(30, 2), text(50, 4), document, suffix_reuse=True).moved == 0
    simulator.run(text(100, 5), text(1200, 6), document[:200])
    assert simulator.run(text(100, 5), text(1200, 7), document[:200], suffix_reuse=True).moved == 0


@both_kinds
def test_the_donor_is_the_conversation_that_gives_most_not_the_latest(recurrent):
    simulator, system = Simulator(recurrent=recurrent), text(1200, 1)
    for seed in (2, 3):
        simulator.run(system, text(100, seed), text(500, -seed - 10), HEADER)
    reused = simulator.run(system, text(70, 4), text(500, -12), HEADER, suffix_reuse=True)
    assert reused.moved >= 500 - LONGEST_HEAD - FRESH_TAIL


def test_moves_are_the_longest_stretches_in_order():
    a, b, c, short = text(100, 1), text(300, 2), text(200, 3), text(70, 4)
    old = np.array(a + [1] * 50 + b + [2] * 10 + short + [3] + c, np.int32)
    assert plan_moves(old, np.array([*a, *b, 4, *short, 5, *c], np.int32), 100) == [
        Move(137, 187, 247),
        Move(497, 556, 159),
    ]
    assert plan_moves(old, np.array([*a, *c, *b], np.int32), 100) == [Move(337, 187, 247)]
    assert plan_moves(np.array([1, *a], np.int32), np.array(a, np.int32), 0) == [Move(16, 17, 68)]
    same = np.zeros(32_000, np.int32)
    assert plan_moves(same, np.concatenate([np.ones(9, np.int32), same]), 0) == [Move(73, 64, 31_920)]


@pytest.mark.parametrize("seed", range(8))
def test_text_that_repeats_does_not_hide_the_true_stretch(seed):
    rng, lines = random.Random(seed), [text(length, length) for length in (9, 14, 21, 37, 55)]

    def log(length):
        return [token for _ in range(length) for token in rng.choice(lines)][:length]

    kept = log(400)
    old, new = np.array(log(700) + kept, np.int32), np.array(log(90) + kept, np.int32)
    moves = plan_moves(old, new, 0)
    assert moves[-1].end == len(new) - FRESH_TAIL and moves[-1].length >= 400 - LONGEST_HEAD - FRESH_TAIL
    assert all((old[source : source + n] == new[to : to + n]).all() for to, source, n in moves)


def test_checkpoints_lie_at_messages_and_at_intervals_inside_long_ones():
    start, end, newline = 1, 2, 3
    prompt = [start, 9, 9, end, newline, start, 9, end, newline, start, 9]
    assert message_boundaries(prompt, {end}, {start, end}) == [5, 9]
    assert checkpoint_positions(11, [5, 9]) == [5, 9]
    assert checkpoint_positions(2500, []) == [1024, 2048, 2499]
    assert checkpoint_positions(405, list(range(20, 401, 20))) == [20, 160, 300, 360, 380, 400]
    assert checkpoint_positions(1, []) == []


def test_a_new_chat_keeps_its_last_checkpoint_in_a_pool_full_of_long_ones():
    simulator = Simulator(recurrent=True, jobs=2, context=8192, checkpoints=2)
    for seed in range(4):
        simulator.run(text(1000, seed), HEADER)
    chat = [text(100, "system"), text(20, "question")]
    for turn in range(3):
        reply = text(30, f"reply {turn}")
        cached = simulator.run(*chat, HEADER, reply=reply).cached
        assert cached == (sum(map(len, chat[:-1])) if turn else 0)
        chat += [HEADER + reply, text(20, f"question {turn}")]
        simulator.run(text(1000, f"another's {turn}"), HEADER)


def test_a_job_never_evicts_the_checkpoint_that_it_is_about_to_begin_with():
    simulator = Simulator(recurrent=True, jobs=2, context=8192, checkpoints=2)
    for prompt in (text(900, 0), text(900, 1), text(40, 2), text(900, 3)):
        simulator.run(prompt)
    held = {checkpoint.position: checkpoint for checkpoint in simulator.tier.states.checkpoints.values()}
    assert simulator.tier.states.free == 0 and min(held) < 900
    (entry,) = held[min(held)].holders
    assert simulator.run([*entry.tokens[: min(held)], 5, 5]).cached == min(held)
