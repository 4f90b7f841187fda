"""Models with experts and windows keep the promise through all that a worker does to save or to rescue work.

Chunks, threads and instruction sets alone are in tests/native/test_layer_kinds.py.
"""

import contextlib

import pytest

from bonsaiq.worker.cache.store import fetch
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from tests.worker.split.crowd import alone, kill, lone_driver, mixed, outcome, request

SLOW_KINDS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("only windows", "shared KV", "convolutions")]
pytestmark = pytest.mark.parametrize("crowd", ["experts", "windows", *SLOW_KINDS], indirect=True)


def test_neighbours_and_cache_hits_move_no_bit(crowd):
    first = request(420)
    with lone_driver(crowd.model) as driver:
        logs = driver.start("first", first), driver.start("other", request(150, seed=1, max_tokens=30))
        driver.finish(*logs)
        assert logs[0].reply == alone(crowd.model, first).reply
        # The next turn, and then the first one again, whose window the ring has left behind by then.
        turn = request(900, seed=2, start=[*first.prompt, *logs[0].tokens])
        for body in (turn, first):
            log = driver.run(body)
            assert log[-1].cached_tokens >= 384 and log.reply == alone(crowd.model, body).reply


def test_a_new_worker_goes_on_from_the_store(crowd, tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "PATIENCE_S", 60)
    monkeypatch.setattr(fetch, "_NEGLIGIBLE_S", 60)

    def run(body):
        store = Store(Folder(tmp_path), "secret", Health(), size=10**9, ttl_s=3600)
        with contextlib.closing(store), lone_driver(crowd.model, store) as driver:
            driver.runner.cache.store.link.earn(1000)
            log = driver.run(body)
            assert driver.runner.write_out(60)
            return log

    first = request(700)
    turn = request(760, seed=1, start=[*first.prompt, *run(first).tokens])
    log = run(turn)
    assert log[-1].cached_tokens >= 640 and log.reply == alone(crowd.model, turn).reply


def test_drafts_move_no_bit(crowd):
    """The bias makes the reply repeat itself often enough for drafts, and seldom enough for some to fail."""
    body = request(200, max_tokens=120, logit_bias=[(token, 100.0) for token in (5, 6, 7)], temperature=2.0)
    with lone_driver(crowd.model) as drafting, lone_driver(crowd.model, max_draft_rows=0) as plain:
        log = drafting.run(body)
        assert 0 < log[-1].accepted_draft_tokens < log[-1].draft_tokens
        assert log.reply == plain.run(body).reply


def test_a_reply_outlives_its_worker(crowd):
    body = request(330, max_tokens=90)
    first = crowd.add(**mixed(0))
    job_id = crowd.submit(body)
    crowd.until(lambda: len(crowd.log(job_id).tokens) >= 30)
    crowd.add(**mixed(1))
    kill(crowd, first)
    assert crowd.finish(job_id).reply == alone(crowd.model, body).reply


def test_unlike_workers_read_a_prompt_together(crowd):
    body = request(700, cache_prompt=False, prompt_logprobs=True)
    crowd.add(**mixed(0)), crowd.add(**mixed(1))
    log = crowd.run(body)
    assert (log[-1].prefill_workers, outcome(log)) == (2, outcome(alone(crowd.model, body)))
    crowd.assert_nothing_is_left()


def test_a_prompt_outlives_a_partner(crowd):
    body = request(1300)
    _, partner = crowd.add(), crowd.add()
    job_id = crowd.submit(body)
    crowd.read_to(job_id, 700)
    assert partner.is_helping
    kill(crowd, partner)
    assert crowd.finish(job_id).reply == alone(crowd.model, body).reply
