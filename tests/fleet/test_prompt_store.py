"""The prompt store through the real commands."""

import random
import re
import signal
import subprocess

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.fleet.harness import Client, Fleet, reply_of
from tests.support.redis_server import free_port, wait_until
from tests.support.s3_server import aws_variables
from tests.support.service import BONSAIQ, Serve

LONG = random.Random(0).choices(range(10, 700), k=4000)


def body_of(prompt):
    return {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 3}


def complete(client, prompt, tenant="default"):
    """The reply with its log-probabilities, and how many prompt tokens were computed."""
    answer = client.call("POST", "/v1/completions", tenant, json=body_of(prompt)).json()
    return answer["choices"], len(prompt) - answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def start_worker(fleet, *options, step_s=0):
    port = free_port()
    worker = fleet.start_worker("--ctx-size", 4200, "--metrics-port", port, *options, step_s=step_s).ready()
    worker.metrics_url = f"http://127.0.0.1:{port}/metrics"
    return worker


def metrics_of(worker):
    families = text_string_to_metric_families(httpx.get(worker.metrics_url, trust_env=False).text)
    return {
        " ".join([sample.name.removeprefix("bonsaiq_worker_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.slow
def test_by_default_a_prompt_outlives_serve(tmp_path):
    results = []
    for _ in range(2):
        with Serve("--data-dir", tmp_path, "--threads", 1) as serve, Client([httpx.URL(serve.url).port]) as client:
            results.append(complete(client, LONG))
            if len(results) == 2:
                wait_until(
                    lambda: client.call("GET", "/v1/status").json()["workers"][0]["store"]["hit_tokens"], every_s=0.1
                )
                shown = subprocess.run([*BONSAIQ, "status", "--url", serve.url], capture_output=True, text=True).stdout
                assert re.search(r"folder +0\.\d\d of 20 GB +3,999 +working", shown), shown
            serve.signal(signal.SIGTERM)
            assert serve.wait() == 0
    assert results == [(results[0][0], 4000), (results[0][0], 1)]
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "most_lost"), [(signal.SIGKILL, 1100), (signal.SIGTERM, 0)], ids=["killed", "drained"]
)
def test_a_worker_that_leaves_at_80_percent_of_a_prefill_costs_little(signum, most_lost):
    with Fleet("valkey") as fleet:
        # It reads alone. A prompt that is shared goes back to where its line last settled.
        first = start_worker(fleet, "--drain-timeout", 0, "--lease", 5, "--split-prefill", "off", step_s=0.4)
        job_id = fleet.submit(body_of(LONG))
        second = start_worker(fleet)
        events, seen = fleet.events(job_id), []
        first.wait_until(lambda: metrics_of(first)["prompt_tokens_total"] >= 0.8 * len(LONG), "80%")
        first.signal(signum)
        seen += events
        read = [data["processed"] for name, data in seen if name == "progress" and not data["cached"]]
        cached = seen[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert 0.8 * len(LONG) - 256 <= max(read) < len(LONG) and max(read) - cached <= most_lost
        assert metrics_of(second)["prompt_tokens_total"] == len(LONG) - cached
        assert reply_of(seen) == fleet.run(body_of(LONG) | {"cache_prompt": False})
        fleet.assert_clean_logs()


@pytest.mark.slow
def test_a_worker_serves_without_its_default_folder_and_while_s3_is_down(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name, value in aws_variables(f"http://127.0.0.1:{free_port()}").items():
        monkeypatch.setenv(name, value)
    with Fleet("valkey") as fleet:
        for options in (("--data-dir", tmp_path / "file"), ("--cache-store", "s3://bucket")):
            worker = start_worker(fleet, *options)
            assert complete(fleet, LONG[:300])[1] == 300
            worker.wait_for_log("WARNING.*prompt store is unavailable")
            assert worker.log.count("WARNING") == metrics_of(worker)["store_failing"] == 1
            worker.signal(signal.SIGTERM)
            assert worker.wait() == 0
