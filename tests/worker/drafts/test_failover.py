"""Drafts through the real commands."""

import signal

import pytest

from tests.fleet.harness import Fleet, reply_of, request, take_tokens


@pytest.mark.slow
def test_a_reply_outlives_a_killed_worker_whatever_each_one_drafts():
    body = request(3, max_tokens=200, logprobs=2)
    with Fleet("valkey") as fleet:
        undrafted = fleet.start_worker().ready()
        expected = fleet.run(body)
        undrafted.signal(signal.SIGTERM)
        undrafted.wait()
        workers = [fleet.start_worker("--draft", draft, step_s=0.03) for draft in ("auto", 4)]
        by_name = {worker.ready().name: worker for worker in workers}
        job_id = fleet.submit(body)
        events = fleet.events(job_id)
        seen = take_tokens(events, 10)
        first = fleet.job(job_id)["worker"]
        by_name[first].signal(signal.SIGKILL)
        *_, (_, done) = seen = [*seen, *events]
        assert fleet.job(job_id)["worker"] != first
        fleet.assert_clean_logs()
    assert reply_of(seen)[:2] == expected[:2]
    assert 0 < done["timings"]["draft_n_accepted"] < done["timings"]["draft_n"]
