"""Sapling through the Runner: what a reply holds, how it ends, and that nothing around it can change it."""

import gc
import json
import random
import re
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.handle import Handle, live_handles
from bonsaiq.protocol.constraint import GbnfSource, Trigger
from bonsaiq.protocol.events import Progress, Tokens
from bonsaiq.protocol.markup import Reasoning
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.reply.constraints.factory import ConstraintFactory
from tests.support.paths import SAPLING
from tests.support.redis_server import wait_until
from tests.support.runner import Driver, generation
from tests.support.sapling_requests import (
    CHATS,
    COUNT,
    END,
    END_THINK,
    JAPANESE,
    NO_END,
    PERU,
    REQUESTS,
    STORY,
    THINK,
    THOUGHT_OPEN,
)

SLOTS, PARKING_PLACES, CTX_SIZE = 4, 2, 512


@pytest.fixture(scope="module")
def loaded():
    model = load_model(str(SAPLING))
    with closing(
        load(
            model,
            slots=SLOTS,
            parking_places=PARKING_PLACES,
            ctx_size=CTX_SIZE,
            threads=1,
            kv_type="f16",
            checkpoints=4,
        )
    ) as it:
        yield it


@pytest.fixture
def driver(loaded):
    gc.collect()
    handles = live_handles()
    with closing(Runner(loaded)) as runner:
        yield Driver(runner)
    assert (runner.cache.tier.running, live_handles()) == ({}, handles)


@pytest.fixture(scope="module")
def alone(loaded):
    with closing(Runner(loaded)) as runner:
        logs = {name: Driver(runner).run(request) for name, request in REQUESTS.items()}
    assert all(log[-1].kind == "done" and len(log.tokens) > 8 for log in logs.values())
    return logs


@pytest.mark.parametrize("chat", [CHATS[1], CHATS[2]], ids=["count", "story"])
def test_a_greedy_reply_is_llama_cpps(driver, chat):
    log = driver.run(generation(chat["prompt_ids"], 200, temperature=0, top_logprobs=5))
    assert (log.tokens, log.text) == (chat["tokens"], chat["text"])
    recorded = [top[0][1] for top in chat["top5"]]
    assert [event.logprobs[0].chosen for event in log.drawn[: len(recorded)]] == pytest.approx(recorded, abs=0.1)
    done = log[-1]
    assert (done.reason, done.prompt_tokens, done.completion_tokens) == (
        "eos",
        len(chat["prompt_ids"]),
        len(log.tokens),
    )
    assert done.prompt_ms > 0 and done.predicted_ms > 0


def test_replies_are_the_same_in_any_batch_and_across_parking(driver, alone):
    rng = random.Random(0)
    waiting = rng.sample(list(REQUESTS) * 3, 3 * len(REQUESTS))
    running, parked, parkings = {}, {}, 0
    while waiting or running or parked:
        if running and len(parked) < PARKING_PLACES and rng.random() < 0.2:
            job_id = rng.choice(list(running))
            driver.runner.park(job_id)
            parked[job_id] = running.pop(job_id)
            parkings += 1
        if len(running) < SLOTS and parked and rng.random() < 0.3:
            job_id = rng.choice(list(parked))
            driver.runner.unpark(job_id)
            running[job_id] = parked.pop(job_id)
        if len(running) < SLOTS and waiting and rng.random() < 0.3:
            job_id, name = str(len(waiting)), waiting.pop()
            driver.start(job_id, REQUESTS[name])
            running[job_id] = name
        for update in driver.step():
            assert update.job_id in running
            if driver.logs[update.job_id].ended:
                assert driver.logs[update.job_id].reply == alone[running.pop(update.job_id)].reply
    assert parkings > 30


@pytest.mark.parametrize("name", REQUESTS)
def test_parking_at_every_position_changes_nothing(driver, alone, name):
    log = driver.start("job", REQUESTS[name])
    while not log.ended:
        driver.runner.park("job")
        driver.run(generation(PERU[:3], 1))
        driver.runner.unpark("job")
        driver.step()
    assert log.reply == alone[name].reply


@pytest.mark.parametrize("name", REQUESTS)
def test_a_resume_at_every_position_changes_nothing(driver, alone, name):
    whole = alone[name]
    for length in range(1, len(whole.drawn) + 1):
        history = [Tokens.unpack(event.pack()) for event in whole.drawn[:length]]
        resumed = driver.run(REQUESTS[name], history)
        assert resumed.reply == whole.reply
        assert not any(isinstance(event, Progress) for event in resumed)


def test_a_long_prompt_is_read_in_chunks_while_a_neighbour_goes_on_decoding(driver):
    neighbour = driver.start("neighbour", generation(STORY, 450, ignore_eos=True))
    while not neighbour.tokens:
        driver.step()
    reader, prefilled = driver.start("reader", generation((COUNT * 10)[:200], 1)), 0
    while not reader.ended:
        length = len(neighbour.tokens)
        prefilled += sum(update.prefilled for update in driver.step())
        assert len(neighbour.tokens) == length + 1
    progress = [event.processed for event in reader if isinstance(event, Progress)]
    assert len(progress) > 2 and progress == sorted(set(progress))
    assert progress[-1] == prefilled == reader[0].total == 200


def test_a_limit_of_zero_only_reads_the_prompt(driver):
    *_, progress, done = driver.run(generation(PERU, 0))
    assert (progress.processed, done.reason, done.completion_tokens) == (len(PERU), "limit", 0)


def test_a_reply_may_fill_the_context_and_ignore_eos_gets_there(driver):
    log = driver.run(generation(PERU, CTX_SIZE - len(PERU), ignore_eos=True))
    assert (log[-1].reason, len(PERU) + len(log.tokens)) == ("limit", CTX_SIZE)
    assert END not in log.tokens


def test_a_suppressed_token_is_never_written(loaded):
    def reply(*suppressed):
        card = loaded.card.model_copy(update={"suppressed_tokens": suppressed})
        with closing(Runner(replace(loaded, card=card))) as runner:
            return Driver(runner).run(generation(PERU, 8, temperature=0)).tokens

    likeliest = reply()[0]
    assert likeliest not in reply(likeliest)


def test_the_limit_releases_held_text_and_half_a_character(driver, loaded):
    whole = driver.run(generation(JAPANESE, 60, temperature=0))
    assert whole.text.endswith("こんにちは! 盆栽 🌳🌸 café.")
    for limit in range(1, len(whole.tokens)):
        log = driver.run(generation(JAPANESE, limit, temperature=0, stop=("こんにちは! 盆栽 x",)))
        assert (log[-1].reason, log.text) == ("limit", loaded.tokenizer.decode(whole.tokens[:limit]))


def test_a_stop_string_is_cut_off(alone):
    log = alone["held stop text"]
    assert (log.text, log[-1].reason, log[-1].stop_word) == ("3, 4, 5, 6, 7, ", "word", "8, 9")


def test_control_tokens_have_no_text_unless_they_mark_the_thought(driver):
    forced = {"logit_bias": ((749, 100),), "temperature": 0}
    assert driver.run(generation(PERU, 2, **forced)).text == ""
    assert driver.run(generation(PERU, 1, **forced, reasoning=Reasoning(end=[749]))).text == "<|im_start|>"


def test_constrained_replies_obey(alone):
    assert re.fullmatch("([a-z]+ ){3,8}é盆.", alone["grammar"].text)
    assert list(json.loads(alone["schema"].text)) == ["country"]
    _, answer = alone["grammar after a thought"].text.split("</think>\n\n")
    assert list(json.loads(answer)) == ["capital"]


@pytest.mark.parametrize("pressure", [{}, {"stop": ("\n", "fox")}, {"ignore_eos": True}])
def test_a_constraint_binds_the_answer_and_nothing_ends_the_reply_before_it(driver, pressure):
    yes = GbnfSource(text='root ::= "Yes"')
    log = driver.run(generation(STORY, 60, temperature=0, constraint=yes, reasoning=THOUGHT_OPEN, **pressure))
    assert (log.text, log[-1].reason) == ("The story needs a fox and a tree.\n</think>\n\nYes", "eos")


@pytest.mark.parametrize(
    ("kind", "value"),
    [("token", END_THINK), ("word", "</think>"), ("pattern", r"<\/think>"), ("pattern_full", r"[\s\S]*(</think>)")],
)
def test_a_trigger_that_names_the_end_of_the_thought_fires(driver, kind, value):
    lazy = GbnfSource(text='root ::= "</think>\\nYes"', triggers=(Trigger(kind=kind, value=value),))
    log = driver.run(generation(STORY, 60, temperature=0, constraint=lazy, reasoning=THOUGHT_OPEN))
    assert (log.text, log[-1].reason) == ("The story needs a fox and a tree.\n</think>\nYes", "eos")


def test_other_triggers_sleep_through_the_thought(driver):
    lazy = GbnfSource(text='root ::= "tree!"', triggers=(Trigger(kind="word", value="tree"),))
    log = driver.run(generation(STORY, 60, temperature=0, constraint=lazy, reasoning=THOUGHT_OPEN))
    assert log.text.startswith("The story needs a fox and a tree.\n</think>") and log.text.endswith("tree!")


def test_the_gap_before_the_answer_is_bounded(driver):
    bias = ((END_THINK, 200), (198, 100))
    request = generation(PERU, constraint=GbnfSource(text='root ::= "a"'), reasoning=THOUGHT_OPEN, logit_bias=bias)
    assert driver.run(request).text == "</think>\n\na"


@pytest.mark.parametrize(("bias", "text"), [(50, r"<think>.*</think>\n{0,2}Yes"), (None, "Yes")])
def test_a_reply_may_open_its_own_thought_or_answer_at_once(driver, bias, text):
    reasoning = Reasoning(starts=[[THINK]], end=[END_THINK])
    settings = {"temperature": 0, "logit_bias": ((THINK, bias),)}
    log = driver.run(
        generation(PERU[:-2], 1, constraint=GbnfSource(text='root ::= "Yes"'), reasoning=reasoning, **settings)
    )
    assert (log.tokens == [THINK]) == (bias is not None)
    request = generation(
        PERU[:-2], 60, constraint=GbnfSource(text='root ::= "Yes"'), reasoning=reasoning, temperature=0
    )
    assert re.fullmatch(text, driver.run(request, log.drawn).text, re.DOTALL)


BAD_JOBS = {
    "token 768 is not among": generation([768]),
    "token 9999 is not among": generation(PERU, logit_bias=((9999, 1),)),
    "token 800 is not among": generation(PERU, reasoning=Reasoning(end=[800])),
    "the context holds 512": generation(PERU, CTX_SIZE),
    "line 1": generation(PERU, constraint=GbnfSource(text='root ::= "a')),
    "bans every token": generation(PERU, logit_bias=[(token, None) for token in range(768)]),
    "that the constraint allows": generation(PERU, constraint=GbnfSource(text='root ::= "a"'), logit_bias=NO_END),
}


@pytest.mark.parametrize("cause", BAD_JOBS)
def test_a_bad_job_fails_alone_and_says_why(driver, alone, cause):
    bad, good = driver.start("bad", BAD_JOBS[cause]), driver.start("good", REQUESTS["default"])
    driver.finish(bad, good)
    assert bad[-1].code == "invalid" and cause in bad[-1].message
    assert good.reply == alone["default"].reply


def test_logits_that_are_not_numbers_fail_their_job_alone(driver, alone, loaded, monkeypatch):
    engine_step = loaded.engine.step

    def spoil_the_first_job(spans):
        logits = engine_step(spans)
        for row, span in zip(logits, [span for span in spans if span.logit_rows], strict=True):
            if span.state == 0:
                row[5] = np.nan
        return logits

    monkeypatch.setattr(loaded.engine, "step", spoil_the_first_job)
    bad, good = driver.start("bad", REQUESTS["default"]), driver.start("good", REQUESTS["default"])
    driver.finish(bad, good)
    assert bad[-1].code == "internal" and "not finite" in bad[-1].message
    assert good.reply == alone["default"].reply


def test_a_job_beyond_the_memory_plan_fails_and_a_released_one_is_silent(driver):
    logs = [driver.start(str(number), generation(PERU)) for number in range(SLOTS + PARKING_PLACES + 2)]
    for number in range(len(logs) - 1):
        driver.runner.release(str(number))
    driver.runner.release("unknown")
    assert [update.job_id for update in driver.step()] == [str(len(logs) - 1)]
    assert "are in use" in logs[-1][-1].message


def test_a_slow_compile_holds_up_no_neighbour_and_may_be_cancelled(driver, alone, monkeypatch):
    create, compiling, may_finish = ConstraintFactory.create, threading.Event(), threading.Event()

    def slow_create(*arguments):
        compiling.set()
        assert may_finish.wait(60)
        return create(*arguments)

    monkeypatch.setattr(ConstraintFactory, "create", slow_create)
    driver.start("cancelled", REQUESTS["grammar"])
    patient = driver.start("patient", REQUESTS["grammar"])
    assert compiling.wait(60)
    assert driver.run(REQUESTS["default"]).reply == alone["default"].reply
    driver.runner.release("cancelled")
    may_finish.set()
    driver.finish(patient)
    assert patient.reply == alone["grammar"].reply


def churn(driver, numbers):
    """Jobs with a grammar each that end by success, error and cancel in turn."""
    for number in numbers:
        constraint = GbnfSource(text=f'root ::= "{number % 97}" | "{number}x"')
        ending = ("success", "error", "cancel")[number % 3]
        bans = NO_END if ending == "error" else ()
        breakers = {"dry_multiplier": 0.8, "dry_sequence_breakers": (f"e{number}",)}
        log = driver.start("job", generation(PERU[:1], 12, constraint=constraint, logit_bias=bans, **breakers))
        if ending == "cancel":
            for _ in range(number % 2):
                driver.step()
            driver.runner.release("job")
            continue
        driver.finish(log)
        assert log.text in (str(number % 97), f"{number}x")
        assert log[-1].kind == {"success": "done", "error": "failed"}[ending]


def test_handles_are_freed_by_their_owner_and_not_left_to_garbage_collection(loaded, monkeypatch):
    gc.collect()
    initialise, pinned, handles = Handle.__init__, [], live_handles()

    def pin(handle, *arguments):
        pinned.append(handle)
        initialise(handle, *arguments)

    monkeypatch.setattr(Handle, "__init__", pin)
    with closing(Runner(loaded)) as runner:
        driver = Driver(runner)
        churn(driver, range(12))
        for request in BAD_JOBS.values():
            driver.run(request)
        driver.start("parked", REQUESTS["grammar"])
        driver.step()
        runner.park("parked")
    assert len(pinned) > 24
    assert live_handles() == handles


def test_two_thousand_jobs_leave_nothing_behind(driver, alone):
    # Without the cycle collector, so that it cannot hide a handle that was never closed.
    gc.disable()
    try:
        churn(driver, range(500))
        resident, handles = psutil.Process().memory_info().rss, live_handles()
        churn(driver, range(500, 2000))
        assert driver.run(REQUESTS["default"]).reply == alone["default"].reply
        assert not driver.runner.cache.tier.running
        # The cache of compiled grammars is full by now. A cancelled job may still be in preparation.
        wait_until(lambda: live_handles() <= handles)
        assert psutil.Process().memory_info().rss - resident < 2 * 2**20
    finally:
        gc.enable()
