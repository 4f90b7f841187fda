"""However a prompt is shared out, the reply and all that is kept of it are one worker's."""

import contextlib
import hashlib

import pytest

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.queue.scripts import run_script
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from tests.worker.split.crowd import LAYER_S, alone, lone_driver, mixed, outcome, progress_of, request

every_model = pytest.mark.parametrize("crowd", ["dense", "hybrid"], indirect=True)


@pytest.mark.parametrize("crowd", ["dense", "hybrid", "sapling"], indirect=True)
def test_one_to_four_unlike_workers_give_the_same_bits(crowd):
    body = request(290, cache_prompt=False, prompt_logprobs=True)
    expected = outcome(alone(crowd.model, body))
    assert len(expected[1]) == 289
    for count in range(1, min(4, crowd.model.architecture.last_cut) + 1):
        # A quicker owner, so that Sapling's few layers suffice.
        crowd.add(**mixed(count - 1), layer_s=LAYER_S * (1 if count > 1 else 0.75))
        log = crowd.run(body)
        assert (log[-1].prefill_workers, outcome(log)) == (count, expected)
        assert max(event.workers for event in progress_of(log)) == count
        crowd.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("crowd", ["smollm"], indirect=True)
def test_smollm_gives_the_same_bits_on_one_to_four_unlike_workers(crowd):
    body = request(160, max_tokens=3, cache_prompt=False, prompt_logprobs=True)
    expected = outcome(alone(crowd.model, body))
    for count in range(1, 5):
        crowd.add(**mixed(count - 1), ctx_size=256)
        log = crowd.run(body)
        assert (log[-1].prefill_workers, outcome(log)) == (count, expected)


def kept(runner, engine):
    """A digest of every byte of the one entry in the cache, the MTP head's included."""
    (entry,) = runner.cache.tier.cached
    lengths = [min(PAGE_TOKENS, entry.prompt_length - start) for start in range(0, entry.prompt_length, PAGE_TOKENS)]
    pages = [engine.export_page(page, engine.all_layers, n) for page, n in zip(entry.pages, lengths, strict=False)]
    states = {at: engine.export_state(held.state, engine.all_layers, at) for at, held in entry.checkpoints.items()}
    return [hashlib.sha256(page).digest() for page in pages], {
        at: hashlib.sha256(s).digest() for at, s in states.items()
    }


@every_model
def test_cache_and_store_get_the_same_entries(crowd, tmp_path):
    def store(name):
        opened = Store(Folder(tmp_path / name), "secret", Health(), size=10**9, ttl_s=3600)
        return crowd.enter_context(contextlib.closing(opened))

    def stored(name):
        """Where a dense model's entries end within a page is up to the timing of steps, even for one worker."""
        paths = [*(tmp_path / name).rglob("*.kv" if is_hybrid else "64/*.kv"), *(tmp_path / name).rglob("*.state-*")]
        return {(path.relative_to(tmp_path / name), path.stat().st_size) for path in paths}

    body, is_hybrid = request(1700), crowd.model.architecture.family == "qwen35"
    with lone_driver(crowd.model, store("alone")) as driver:
        driver.runner.cache.store.link.earn(1000)
        expected = driver.run(body)
        assert driver.runner.write_out(60)
        expected_entry = kept(driver.runner, driver.runner.cache.tier.memory)
    owner, *partners = crowd.add(store=store("owner")), crowd.add(store=store("partner")), crowd.add()
    owner.runner.cache.store.link.earn(1000)
    log = crowd.run(body)
    assert owner.runner.write_out(60) and partners[0].runner.write_out(60)
    assert (log[-1].prefill_workers, log.reply) == (3, expected.reply)
    assert log[-1].accepted_draft_tokens == expected[-1].accepted_draft_tokens
    assert kept(owner.runner, owner.loaded.engine) == expected_entry
    assert stored("owner") == stored("alone") and len(stored("alone")) >= 26 and not stored("partner")
    assert sum("state" in path.name for path, _ in stored("owner")) == 3 * is_hybrid


@every_model
def test_only_what_a_cache_hit_leaves_is_shared(crowd):
    owner, partner = crowd.add(), crowd.add()
    first = request(301)
    crowd.run(first)
    helped = partner.kit.counts.helped_tokens
    body = request(600, seed=1, start=first.prompt)
    log = crowd.run(body)
    assert (log[-1].prefill_workers, log.reply) == (2, alone(crowd.model, body).reply)
    assert log[-1].cached_tokens in (300, 301)
    assert partner.kit.counts.helped_tokens - helped == 599 - log[-1].cached_tokens
    assert crowd.run(request(620, seed=2, start=body.prompt))[-1].prefill_workers == 1
    assert owner.kit.counts.breaks == 0


def test_the_owner_decodes_for_another_in_every_step(crowd):
    owner, talk, body = crowd.add(), request(8, max_tokens=1500), request(500, seed=1)
    talking = crowd.submit(talk, tenant="other")
    crowd.until(lambda: len(crowd.log(talking).tokens) > 2)
    job_id = crowd.submit(body)
    crowd.add()
    crowd.until(lambda: (event := crowd.last_event(job_id)) and event.workers == 2)
    steps, drawn = owner.runner.times.steps, len(crowd.log(talking).tokens)
    log = crowd.finish(job_id)
    assert len(crowd.log(talking).tokens) - drawn >= owner.runner.times.steps - steps
    assert log.reply == alone(crowd.model, body).reply
    said = crowd.log(talking).drawn
    assert said == alone(crowd.model, request(8, max_tokens=len(said) + 1)).drawn[:-1]


@every_model
def test_workers_that_fall_idle_later_are_taken_in_and_nothing_is_read_twice(crowd):
    body = request(1900)
    crowd.add()
    job_id = crowd.submit(body)
    crowd.read_to(job_id, 30)
    first = crowd.add()
    crowd.read_to(job_id, 400)
    crowd.add()
    log = crowd.finish(job_id)
    workers = [event.workers for event in progress_of(log)]
    assert list(dict.fromkeys(workers)) == [1, 2, 3] and log.reply == alone(crowd.model, body).reply
    assert first.kit.counts.helped_tokens == crowd.workers[0].kit.counts.owned_tokens
    crowd.assert_nothing_is_left()


def test_a_faster_worker_gets_more_layers_and_a_very_slow_one_none(crowd, caplog):
    caplog.set_level("INFO")
    _, fast, slow = crowd.add(), crowd.add(layer_s=LAYER_S / 3), crowd.add(layer_s=LAYER_S * 50)
    assert crowd.run(request(400))[-1].prefill_workers == 2
    assert f"layers: {fast.name} 6" in caplog.text and slow.name not in caplog.text


def test_a_prompt_that_is_soon_read_is_not_shared(crowd):
    crowd.add(layer_s=1e-5), crowd.add(layer_s=1e-5)
    assert crowd.run(request(1000))[-1].prefill_workers == 1


def test_helping_costs_the_tenant_nothing(crowd):
    crowd.add(), crowd.add()
    assert crowd.run(request(500))[-1].prefill_workers == 2
    crowd.assert_nothing_is_left()
    (tenant,) = run_script(crowd.server.client, "loads", cursors={"tenants": "0"})["tenants"]
    assert (tenant["prompt_tokens"], tenant["completion_tokens"]) == (500, 6)


def test_on_a_busy_fleet_nothing_is_posted_or_sent_and_a_prompt_sits_out_one_step(crowd):
    owner, other = crowd.add(), crowd.add()
    crowd.submit(request(8, max_tokens=2000), to=other, tenant="other")
    splitter, held_back = owner.runner.splitter, []
    step = splitter.step
    splitter.step = lambda beside_s: held_back.append(beside_s) or step(beside_s)
    job_id = crowd.submit(request(1000))
    crowd.until(lambda: crowd.parts() or crowd.log(job_id).ended)
    assert not crowd.parts() and other.slots.busy
    assert (owner.wire.sent_bytes, len(held_back)) == (0, 1)
