"""Reasoning budgets, DRY inside tool calls, and a prompt's log-probabilities, through the Runner."""

from contextlib import closing

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.protocol.events import Progress
from bonsaiq.protocol.markup import Answer, Reasoning
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.api.served import END_THINK, REFERENCE, THINK
from tests.support.paths import SAPLING
from tests.support.runner import Driver, generation

NEWLINE, CALL_START = 198, 751
STORY, TWO_CALLS = REFERENCE[2], REFERENCE[7]


@pytest.fixture(scope="module", params=[0, 4], ids=["plain", "drafts"])
def driver(request):
    options = {"slots": 3, "parking_places": 0, "ctx_size": 256, "threads": 1, "kv_type": "f16"}
    with (
        closing(load(load_model(str(SAPLING)), **options, max_draft_rows=request.param)) as loaded,
        closing(Runner(loaded, fixed_drafts=True)) as runner,
    ):
        yield Driver(runner)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_thought_also_after_a_resume_and_despite_a_ban(driver, budget):
    reasoning = Reasoning(end=[END_THINK], budget=budget, closing=(NEWLINE,))
    settings = {"temperature": 0, "top_logprobs": 1, "post_sampling_probs": True, "logit_bias": [(END_THINK, None)]}
    request = generation(STORY["prompt_ids"], 10, reasoning=reasoning, **settings)
    log = driver.run(request)
    assert log.tokens[: budget + 2] == [*STORY["tokens"][:budget], NEWLINE, END_THINK]
    assert log.tokens.count(END_THINK) == 1
    assert log.drawn[budget + 1].logprobs[0].top == ((END_THINK, 0.0),)
    for length in range(1, 7):
        assert driver.run(request, log.drawn[:length]).reply == log.reply


def test_a_budget_counts_only_a_thought_that_was_opened(driver):
    reasoning = Reasoning(end=[END_THINK], starts=[[THINK]], budget=1)
    opened = driver.run(generation(STORY["prompt_ids"][:-2], 3, reasoning=reasoning, logit_bias=[(THINK, 100)]))
    assert opened.tokens == [THINK, THINK, END_THINK]
    answer = driver.run(generation(REFERENCE[1]["prompt_ids"], 6, reasoning=reasoning, temperature=0))
    assert answer.tokens == REFERENCE[1]["tokens"][:6]


def test_dry_does_not_act_inside_a_call(driver):
    def calls(**fields):
        prompt = TWO_CALLS["prompt_ids"] + TWO_CALLS["tokens"][:31]  # up to the newline before the second call
        return driver.run(generation(prompt, 24, temperature=0, dry_sequence_breakers=(), **fields))

    plain = calls()
    assert plain.tokens[0] == CALL_START
    assert calls(dry_multiplier=100).tokens != plain.tokens
    assert calls(dry_multiplier=100, answer=Answer(call_starts=[[CALL_START]])).tokens == plain.tokens
    assert calls(dry_multiplier=100, answer=Answer(call_starts=[[THINK]])).tokens != plain.tokens


def test_a_prompts_logprobs_are_those_of_the_same_tokens_as_a_reply(driver):
    written = driver.run(generation(STORY["prompt_ids"], 40, temperature=0, top_logprobs=2))
    prompt = STORY["prompt_ids"] + written.tokens[:-1]
    settings = {"temperature": 0, "top_logprobs": 2, "prompt_logprobs": True, "cache_prompt": False}
    logs = [driver.start(f"scorer-{limit}", generation(prompt, limit, **settings)) for limit in (0, 3)]
    driver.finish(driver.start("neighbour", generation(prompt, 30)), *logs)
    for log in logs:
        scores = [score for event in log if isinstance(event, Progress) for score in event.logprobs]
        assert len(scores) == len(prompt) - 1
        assert scores[-39:] == [event.logprobs[0] for event in written.drawn[:-1]]
    assert (logs[0].drawn, logs[1].drawn[0]) == ([], written.drawn[-1])
