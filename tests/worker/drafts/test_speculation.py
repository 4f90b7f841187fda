"""Sapling with drafts gives the replies that it gives without."""

import gc
import random
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.native.handle import live_handles
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from bonsaiq.worker.reply.constraints.base import ConstraintError
from bonsaiq.worker.reply.constraints.gbnf_matching import GbnfConstraint
from tests.support.paths import DATA, SAPLING
from tests.support.runner import Driver, generation
from tests.support.sapling_requests import CHATS, COUNT, ICELAND, NO_END, PERU, REQUESTS, STORY

SLOTS, CTX_SIZE = 3, 512
AUTO = None
FILES = {"head": SAPLING, "no head": DATA / "sapling/sapling-PTQ1_0.gguf"}
# A story that has begun to loop, so that n-grams have something to find.
LOOPING = STORY + CHATS[2]["tokens"][:60]
WARM = {"seed": 5, "temperature": 1.0, "top_logprobs": 2}
CASES = {
    "greedy": generation(STORY, 120, temperature=0, top_logprobs=2),
    "sampled": generation(LOOPING, 60, **WARM),
    "dry": generation(LOOPING, 60, **WARM, dry_multiplier=0.8),
    "mirostat": generation(LOOPING, 60, **WARM, mirostat=2, mirostat_eta=0.5, post_sampling_probs=True),
    "grammar": generation(LOOPING, 60, **WARM, constraint=GbnfSource(text='root ::= (" The " [a-z ]{9,40} "."){5}')),
}


@pytest.fixture(scope="module")
def models():
    sizes = {"slots": SLOTS, "parking_places": 1, "ctx_size": CTX_SIZE, "max_draft_rows": MAX_DRAFT_ROWS}
    loaded = {name: load(load_model(str(path)), **sizes, threads=1, kv_type="q8") for name, path in FILES.items()}
    yield loaded
    for model in loaded.values():
        model.close()


@contextmanager
def drafting(loaded, depth):
    if depth is not AUTO:
        loaded = replace(loaded, plan=replace(loaded.plan, max_draft_rows=depth))
    with closing(Runner(loaded, fixed_drafts=depth is not AUTO)) as runner:
        yield Driver(runner)


@pytest.fixture(scope="module")
def undrafted():
    """From an engine that has no head and no room for drafts."""
    loaded = load(load_model(str(SAPLING)), slots=1, parking_places=0, ctx_size=CTX_SIZE, threads=1, kv_type="q8")
    with closing(loaded), closing(Runner(loaded)) as runner:
        yield Driver(runner).run


def assert_some_stood_and_some_fell(*logs):
    assert 0 < sum(log[-1].accepted_draft_tokens for log in logs) < sum(log[-1].draft_tokens for log in logs)


def sources(counter):
    return {source for source, _ in counter}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("case", CASES)
def test_no_depth_changes_a_reply(models, undrafted, case, file):
    expected = undrafted(CASES[case])
    for depth in (0, 1, 2, 3, 4):
        with drafting(models[file], depth) as driver:
            log = driver.run(CASES[case])
        counts = driver.runner.draft_counts
        assert log.reply == expected.reply
        assert max((deepest for _, deepest in counts.verified), default=0) == depth
        assert (counts.verified.total(), counts.accepted.total()) == (
            log[-1].draft_tokens,
            log[-1].accepted_draft_tokens,
        )
        if depth:
            assert_some_stood_and_some_fell(log)
            assert ("mtp" in sources(counts.accepted)) == (file == "head")


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("depth", [3, MAX_DRAFT_ROWS, AUTO])
def test_nor_does_a_mixed_batch_with_parking_and_cache_hits(models, undrafted, file, depth):
    rng, requests = random.Random(0), [*REQUESTS.values(), *CASES.values()]
    gc.collect()
    handles = live_handles()
    with drafting(models[file], depth) as driver:
        waiting, running, parked = list(enumerate(requests)), [], None
        while waiting or running or parked:
            if rng.random() < 0.2 and running and not parked:
                driver.runner.park(parked := running.pop(0))
            elif len(running) < SLOTS and parked:
                driver.runner.unpark(parked)
                running, parked = [*running, parked], None
            elif len(running) < SLOTS and waiting:
                number, request = waiting.pop()
                driver.start(str(number), request)
                running.append(str(number))
            driver.step()
            running = [job_id for job_id in running if not driver.logs[job_id].ended]
    assert live_handles() == handles
    logs = [driver.logs[str(number)] for number in range(len(requests))]
    assert [log.reply for log in logs] == [undrafted(request).reply for request in requests]
    assert any(log[-1].cached_tokens for log in logs)
    assert_some_stood_and_some_fell(*logs)


@pytest.mark.parametrize("case", ["mirostat", "grammar", "dry"])
def test_nor_does_a_resume(models, undrafted, case):
    expected = undrafted(CASES[case])
    with drafting(models["head"], 3) as driver:
        logs = [driver.run(CASES[case], expected.drawn[:length]) for length in range(1, len(expected.drawn), 7)]
    assert all(log.reply == expected.reply for log in logs)
    assert_some_stood_and_some_fell(*logs)


def test_a_reply_may_end_anywhere_inside_a_draft_and_the_next_turn_goes_on_from_there(models, undrafted):
    words = undrafted(generation(LOOPING, 12, temperature=0)).text.split()
    endings = [{"max_tokens": limit} for limit in range(1, 8)] + [{"stop": (word,)} for word in words]
    for ending in endings:
        request = generation(LOOPING, **{"max_tokens": 30, **ending}, temperature=0, top_logprobs=1)
        with drafting(models["head"], 5) as driver:
            log = driver.run(request)
            next_turn = generation(LOOPING + log.tokens + [13], 3, temperature=0, top_logprobs=1)
            follower = driver.run(next_turn)
        assert (log.reply, follower.reply) == (undrafted(request).reply, undrafted(next_turn).reply)
        assert follower[-1].cached_tokens == len(LOOPING) + len(log.tokens) - 1


def test_drafts_reach_the_very_end_of_the_context(models, undrafted):
    request = generation((LOOPING * 9)[: CTX_SIZE - 20], 20, temperature=0, ignore_eos=True)
    with drafting(models["head"], MAX_DRAFT_ROWS) as driver:
        assert driver.run(request).reply == undrafted(request).reply


def test_forced_text_comes_in_a_few_steps(models):
    text = "Quartz jackdaws vex my big sphinx"
    with drafting(models["no head"], MAX_DRAFT_ROWS) as driver:
        log = driver.run(generation(ICELAND, 60, temperature=0, constraint=GbnfSource(text=f'root ::= "{text}"')))
    assert log.text == text
    assert log[-1].accepted_draft_tokens > len(log.tokens) / 2
    assert "constraint" in sources(driver.runner.draft_counts.accepted)


def test_a_job_that_fails_inside_a_draft_keeps_the_tokens_before(models, undrafted):
    request = generation(PERU, constraint=GbnfSource(text='root ::= "zqzqz"'), logit_bias=NO_END)
    with drafting(models["no head"], 8) as driver:
        log = driver.run(request)
    assert (log.text, log[-1].kind) == ("zqzqz", "failed")
    assert log.reply == undrafted(request).reply and driver.runner.draft_counts.accepted


def test_a_constraint_that_breaks_on_a_guess_does_not_fail_the_job(models, undrafted, monkeypatch):
    def refuse(*_):
        raise ConstraintError("over budget")

    expected = undrafted(CASES["grammar"])
    monkeypatch.setattr(GbnfConstraint, "roll_back", refuse)
    with drafting(models["head"], 3) as driver:
        log = driver.run(CASES["grammar"])
    assert log.reply == expected.reply
    assert_some_stood_and_some_fell(log)


def test_the_heads_first_guess_is_mostly_right_on_the_recorded_chats(models, monkeypatch):
    monkeypatch.setattr("bonsaiq.worker.drafts.drafter.Drafter.free_guess", lambda _: None)
    with drafting(models["head"], 1) as driver:
        for chat in CHATS:
            driver.run(generation(chat["prompt_ids"], min(200, CTX_SIZE - len(chat["prompt_ids"])), temperature=0))
    counts = driver.runner.draft_counts
    assert counts.verified["mtp", 1] > 200
    assert counts.accepted["mtp", 1] / counts.verified["mtp", 1] >= 0.85


def test_the_head_guesses_as_well_after_a_cache_hit(models):
    request = generation(COUNT, 60, seed=1)
    with drafting(models["head"], 2) as driver:
        cold, warm = driver.run(request)[-1], driver.run(request)[-1]
    assert warm.cached_tokens > 0
    assert (warm.draft_tokens, warm.accepted_draft_tokens) == (cold.draft_tokens, cold.accepted_draft_tokens)
