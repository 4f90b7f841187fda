"""A job pays for its own masks and draws: its neighbour neither waits for them nor gets another reply."""

import gc
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.handle import live_handles
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.worker.drafts.drafter import Drafter
from bonsaiq.worker.generate import lane
from bonsaiq.worker.generate.allowance import FREE_S, RESERVE_S, SHARE_OF_A_STEP, Allowance
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.reply.constraints.gbnf_matching import GbnfConstraint
from bonsaiq.worker.reply.reply import Reply
from tests.support.paths import SAPLING
from tests.support.runner import Driver, generation
from tests.support.sapling_requests import COUNT, STORY

WARM = {"seed": 5, "temperature": 1.0, "top_logprobs": 2, "ignore_eos": True}
AMBIGUOUS = generation(COUNT, 14, **WARM, constraint=GbnfSource(text="root ::= . root root | ."))
NEIGHBOUR = generation(STORY, 40, **WARM)
both_depths = pytest.mark.parametrize("depth", [0, 3])


@pytest.fixture(scope="module")
def loaded():
    sizes = {"slots": 3, "parking_places": 0, "ctx_size": 256, "max_draft_rows": 3}
    with closing(load(load_model(str(SAPLING)), threads=1, kv_type="q8", **sizes)) as model:
        yield model


@contextmanager
def driving(loaded, depth):
    gc.collect()
    handles = live_handles()
    with closing(Runner(replace(loaded, plan=replace(loaded.plan, max_draft_rows=depth)), fixed_drafts=True)) as runner:
        yield Driver(runner)
    assert live_handles() == handles


@pytest.fixture(scope="module")
def alone(loaded):
    with driving(loaded, 0) as driver:
        return {request: driver.run(request) for request in (AMBIGUOUS, NEIGHBOUR)}


class Block:
    """Makes one call of a method last until `release`."""

    def __init__(self, monkeypatch, owner, name, call):
        self.reached, self._released = threading.Event(), threading.Event()
        self.release = self._released.set
        method, calls = getattr(owner, name), iter(range(10**6))

        def blocking(*arguments):
            if next(calls) == call:
                self.reached.set()
                assert threading.current_thread() is not threading.main_thread(), "the step's thread would wait"
                assert self._released.wait(60)
            return method(*arguments)

        monkeypatch.setattr(owner, name, blocking)


def start_beside_a_long_job(driver, block, history=()):
    slow, other = driver.start("slow", AMBIGUOUS, history), None
    while not block.reached.is_set():
        assert not slow.ended
        if other is None or other.ended:
            other = driver.start("long", generation(STORY[:5], 250, ignore_eos=True))
        driver.step()
    return slow


@both_depths
@pytest.mark.parametrize("call", [0, 1, 2, 5])
@pytest.mark.parametrize("method", ["mask", "accept"])
def test_a_neighbour_finishes_while_one_call_of_a_grammar_lasts(loaded, alone, monkeypatch, depth, method, call):
    block = Block(monkeypatch, GbnfConstraint, method, call)
    with driving(loaded, depth) as driver:
        slow = start_beside_a_long_job(driver, block)
        assert driver.run(NEIGHBOUR).reply == alone[NEIGHBOUR].reply
        assert not slow.ended
        block.release()
        driver.finish(slow)
    assert slow.reply == alone[AMBIGUOUS].reply


def test_and_while_a_resumed_job_follows_its_grammar_through_its_log(loaded, alone, monkeypatch):
    block = Block(monkeypatch, GbnfConstraint, "accept", 4)
    with driving(loaded, 0) as driver:
        slow = start_beside_a_long_job(driver, block, alone[AMBIGUOUS].drawn[:8])
        assert driver.run(NEIGHBOUR).reply == alone[NEIGHBOUR].reply
        block.release()
        driver.finish(slow)
    assert slow.reply == alone[AMBIGUOUS].reply


@both_depths
@pytest.mark.parametrize("call", [0, 4, 7])
def test_a_job_may_be_parked_or_cancelled_in_the_middle_of_a_mask(loaded, alone, monkeypatch, depth, call):
    block = Block(monkeypatch, GbnfConstraint, "mask", call)
    with driving(loaded, depth) as driver:
        slow = start_beside_a_long_job(driver, block)
        driver.runner.park("slow")
        block.release()
        reported = len(slow)
        driver.run(NEIGHBOUR)
        assert len(slow) == reported
        driver.runner.unpark("slow")
        driver.finish(slow)
    assert slow.reply == alone[AMBIGUOUS].reply

    block = Block(monkeypatch, GbnfConstraint, "mask", call)
    with driving(loaded, depth) as driver:
        start_beside_a_long_job(driver, block)
        driver.runner.release("slow")
        next_turn = generation([*COUNT, *alone[AMBIGUOUS].tokens], 5, **WARM)
        warm = driver.run(next_turn)
        block.release()
        assert warm[-1].cached_tokens >= len(COUNT)
        assert warm.reply == driver.run(next_turn, tenant="another").reply


@both_depths
def test_replies_are_the_same_if_no_step_waits_at_all(loaded, alone, monkeypatch, depth):
    monkeypatch.setattr(lane, "wait", lambda *_: None)
    with driving(loaded, depth) as driver:
        logs = [driver.start(str(number), request) for number, request in enumerate([AMBIGUOUS, NEIGHBOUR, AMBIGUOUS])]
        driver.finish(*logs)
    assert [log.reply for log in logs] == [alone[request].reply for request in (AMBIGUOUS, NEIGHBOUR, AMBIGUOUS)]
    assert driver.runner.draft_counts.accepted.total() == sum(log[-1].accepted_draft_tokens for log in logs)


@pytest.mark.parametrize("constraint", [None, AMBIGUOUS.constraint], ids=["sampler", "grammar"])
def test_a_job_that_overspends_sits_out_until_nobody_else_needs_the_step(loaded, monkeypatch, constraint):
    costly, spent_s, advance = generation(COUNT, 6, **WARM, constraint=constraint), threading.local(), Reply.advance

    def advance_at_a_cost(reply, *arguments):
        if reply.room + reply.length == costly.max_tokens:
            spent_s.total = time.thread_time() + 1000
        return advance(reply, *arguments)

    with driving(loaded, 0) as driver:
        expected = driver.run(costly).reply
        monkeypatch.setattr(time, "thread_time", lambda: getattr(spent_s, "total", 0))
        monkeypatch.setattr(Reply, "advance", advance_at_a_cost)
        neighbour = driver.start("neighbour", NEIGHBOUR)
        while not neighbour.tokens:
            driver.step()
        log = driver.start("costly", costly)
        driver.finish(neighbour)
        assert len(log.tokens) <= 1
        driver.finish(log)
    assert log.reply == expected


def test_a_slow_job_gets_its_share_of_the_time_and_an_ordinary_one_every_step():
    def steps_taken(cost_s, engine_s=0.02, steps=10_000):
        allowance, taken = Allowance(), 0
        for _ in range(steps):
            takes_part = not allowance.overdrawn
            allowance.earn(engine_s, took_part=takes_part)
            allowance.spend(cost_s * takes_part)
            taken += takes_part
        return taken

    assert steps_taken(0.9 * FREE_S, engine_s=0.0001) == 10_000
    assert steps_taken(0.1) * 0.1 == pytest.approx(SHARE_OF_A_STEP * 0.02 * 10_000, rel=0.02)


def test_a_long_quiet_start_buys_no_more_than_the_reserve():
    allowance = Allowance()
    allowance.earn(1000, took_part=True)
    allowance.spend(1.1 * RESERVE_S)
    assert allowance.overdrawn and allowance.patience_s == 0


def test_an_error_in_a_drafter_fails_its_job_alone(loaded, alone, monkeypatch):
    add_head_guess = Drafter.add_head_guess

    def break_under_a_grammar(drafter, logits):
        assert drafter._gate is None
        add_head_guess(drafter, logits)

    monkeypatch.setattr(Drafter, "add_head_guess", break_under_a_grammar)
    monkeypatch.setattr(Drafter, "free_guess", lambda _: None)
    with driving(loaded, 3) as driver:
        broken, neighbour = driver.start("broken", AMBIGUOUS), driver.start("neighbour", NEIGHBOUR)
        driver.finish(broken, neighbour)
    assert (broken[-1].kind, neighbour.reply) == ("failed", alone[NEIGHBOUR].reply)


@pytest.mark.parametrize("method", ["replay", "advance"])
def test_slow_work_is_reported_once_as_a_surcharge(loaded, monkeypatch, method):
    clock, original, calls = threading.local(), getattr(Reply, method), iter(range(100))

    def slow_at_first(*arguments):
        clock.now = time.thread_time() + (0 if next(calls) else 1000)
        return original(*arguments)

    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "now", 0))
    monkeypatch.setattr(Reply, method, slow_at_first)
    with driving(loaded, 0) as driver:
        log, surcharges = driver.start("slow", generation(COUNT, 4, **WARM)), []
        while not log.ended:
            surcharges += [update.surcharge for update in driver.step()]
    assert max(surcharges) == sum(surcharges) >= 100
