"""The cache under a real engine: a hit changes no bit of a reply."""

from contextlib import closing
from dataclasses import replace

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.worker.cache.suffix import FRESH_TAIL
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.api.served import coder
from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf
from tests.support.runner import Driver, generation
from tests.worker.cache.conversations import header, message, prose


@pytest.fixture(scope="module", params=["hybrid q8", "hybrid f16", "dense q8", "dense f16"])
def loaded(request, tmp_path_factory):
    kind, kv_type = request.param.split()
    path = SAPLING if kind == "hybrid" else write_random_gguf(tmp_path_factory.mktemp("m") / "m.gguf", llama(), "Q8_0")
    sizes = {"slots": 2, "parking_places": 1, "ctx_size": 2400, "checkpoints": 10, "max_draft_rows": 3}
    with closing(load(load_model(str(path)), threads=1, kv_type=kv_type, **sizes)) as model:
        yield model


@pytest.fixture
def driver(loaded):
    with closing(Runner(loaded, fixed_drafts=True)) as runner:
        yield Driver(runner)


def request(prompt, **fields):
    return generation(prompt, **{"max_tokens": 30, "top_logprobs": 3, "seed": 5, **fields})


def cold(driver, prompt, **fields):
    log = driver.run(request(prompt, cache_prompt=False, **fields))
    assert log[-1].cached_tokens == 0 and log.drawn
    return log.reply


def computed(driver, prompt, **fields):
    """How many prompt tokens a request computed. Its reply must be a cold run's."""
    log = driver.run(request(prompt, **fields))
    assert log.reply == cold(driver, prompt, **fields)
    return len(prompt) - log[-1].cached_tokens


def test_an_editors_keys_compute_only_what_follows_the_cursor(loaded):
    tokenizer, markers = coder().tokenizer, coder().text.infill
    files, before, after = (prose(tokenizer, length, length) for length in (150, 120, 20))

    def hole(prefix, suffix):
        return [*files, markers.prefix, *prefix, markers.suffix, *suffix, markers.middle]

    with closing(Runner(replace(loaded, tokenizer=tokenizer))) as runner:
        driver = Driver(runner)
        driver.run(request(hole([], []), max_tokens=0))
        assert computed(driver, hole(before, after), max_tokens=2) <= len(before + after) + 3
        for typed in ([*before[:-1], 7], [*before[:-1], 7, 8], before[:-4]):
            assert computed(driver, hole(typed, after), max_tokens=2) <= len(after) + 2 + 24


def test_each_kind_of_follow_up_computes_only_what_follows_the_last_shared_message(driver, loaded):
    tokenizer = loaded.tokenizer
    system, start = message(tokenizer, "system", prose(tokenizer, 1500, 0)), header(tokenizer)
    peru, otter = (message(tokenizer, "user", text) for text in ("What is the capital of Peru?", "Tell a story."))
    first = driver.run(request(system + peru + start))
    assert first[-1].cached_tokens == 0

    assert computed(driver, system + otter + start) <= len(otter + start)
    assert computed(driver, system + peru + start, seed=6) <= len(start)
    with_reply = system + peru + start + first.tokens + tokenizer.encode("\n", parse_special=False)
    assert computed(driver, with_reply + otter + start) <= 2 + len(otter + start)
    stripped = message(tokenizer, "assistant", "The capital of Peru is Lima.")
    assert computed(driver, system + peru + stripped + otter + start) <= len(stripped + otter + start)


def test_another_tenants_identical_prompt_gets_no_hit(driver, loaded):
    prompt = prose(loaded.tokenizer, 200, 1)
    hits = [driver.run(request(prompt), tenant=tenant)[-1].cached_tokens for tenant in ("ann", "bob", "ann")]
    assert hits == [0, 0, 199]


def test_after_eviction(driver, loaded):
    prompts = [prose(loaded.tokenizer, 1100, seed) for seed in range(8)]
    for prompt in prompts:
        driver.run(request(prompt))
    assert driver.runner.cache.tier.stats.evicted_pages
    counts = [computed(driver, prompt) for prompt in (prompts[-1], prompts[1], prompts[0])]
    assert counts[0] == 1 and counts[-1] > 1


def test_a_cancelled_prefill_goes_on_where_it_stopped(driver, loaded):
    prompt = prose(loaded.tokenizer, 900, 2)
    log = driver.start("cancelled", request(prompt))
    while len(log) < 2:
        driver.step()
    driver.runner.release("cancelled")
    assert computed(driver, prompt) == 900 - log[-1].processed < 900


def test_a_parked_job_and_one_that_took_its_prefix_both_stay_exact(driver, loaded):
    prompt = prose(loaded.tokenizer, 300, 3)
    parked = driver.start("parked", request(prompt, ignore_eos=True))
    while len(parked.tokens) < 5:
        driver.step()
    driver.runner.park("parked")
    assert computed(driver, prompt + parked.tokens[:2] + [40, 41]) <= 5
    driver.runner.unpark("parked")
    driver.finish(parked)
    assert parked.reply == cold(driver, prompt, ignore_eos=True)


def test_choices_compute_their_prompt_once(driver, loaded):
    prompt = prose(loaded.tokenizer, 700, 4)
    logs = [driver.start(f"choice {choice}", request(prompt, choice=choice, temperature=1.5)) for choice in (0, 1)]
    driver.finish(*logs)
    assert sorted(log[-1].cached_tokens for log in logs) == [0, 699]
    assert [log.reply for log in logs] == [cold(driver, prompt, choice=choice, temperature=1.5) for choice in (0, 1)]


def test_suffix_reuse_keeps_the_text_after_an_edit_and_taints_no_exact_request(driver, loaded):
    tokenizer = loaded.tokenizer

    def chat(middle):
        parts = [("system", 1200, 0), middle, ("assistant", 400, 2), ("user", 400 - len(header(tokenizer)), 3)]
        frames = [(role, length - len(message(tokenizer, role, [])), seed) for role, length, seed in parts]
        return [t for role, *text in frames for t in message(tokenizer, role, prose(tokenizer, *text))] + header(
            tokenizer
        )

    old, new = chat(("user", 200, 1)), chat(("user", 90, 9))
    assert (len(old), len(new)) == (2200, 2090)
    driver.run(request(old))
    done = driver.run(request(new, suffix_reuse=True))[-1]
    assert done.moved_tokens > 700 and len(new) - done.cached_tokens < 400
    assert computed(driver, new) >= done.moved_tokens + FRESH_TAIL
