"""Compose and Kubernetes run the real image under load, through each change and fault that an operator meets."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.deploy.containers.cluster import Cluster
from tests.deploy.containers.compose import Compose
from tests.deploy.containers.engine import inspect
from tests.deploy.containers.fleet import LONG, SHORT, VERSIONS, eventually, host_of

pytestmark = pytest.mark.timeout(1800)

# A prompt is stored as token ids. This is stored as it is, and is too short for Redis to compress away.
STOP = "q7Zk-xW2"


def test_keys_guard_the_api_and_its_metrics(fleet, checkout):
    def get(path, key):
        return fleet.http.get(path, headers={"Authorization": f"Bearer {key}"})

    assert [get("/v1/models", key).status_code for key in (checkout.key, "wrong")] == [200, 401]
    assert get("/metrics", checkout.key).status_code == 403
    assert "bonsaiq_redis_memory_limit_bytes 5.36870912e+08" in get("/metrics", checkout.metrics_key).text


def test_a_worker_is_confined_and_sees_its_limits(fleet):
    host = host_of(min(fleet.workers()))
    status = dict(line.split(":", 1) for line in fleet.execute(host, "cat", "/proc/1/status").splitlines())
    assert (status["Uid"].split()[1], int(status["CapEff"], 16), int(status["NoNewPrivs"])) == ("10001", 0, 1)
    script = "for folder in /models /data /tmp /var/tmp; do test ! -w $folder || echo $folder; done"
    assert fleet.execute(host, "sh", "-c", script).split() == ["/data", "/tmp"]
    script = "from bonsaiq.worker.model.machine import usable_memory_bytes as limit; print(limit())"
    assert int(fleet.execute(host, "python", "-c", script)) == 3 * 2**30


def test_a_deleted_worker_costs_no_token(fleet):
    expected = fleet.undisturbed(LONG)
    with fleet.under_load():
        job = fleet.begun(fleet.submit(LONG))
        fleet.signal(job["worker"], "STOP")  # so that it cannot drain
        fleet.delete(job["worker"])
        ended = fleet.ended(job["id"])
        fleet.wait_for_workers(2, but=[job["worker"]])
    assert (ended["text"], ended["worker"] == job["worker"]) == (expected, False)


def test_a_restart_of_redis_loses_nothing(fleet):
    expected = fleet.undisturbed(LONG)
    with fleet.under_load(may_refuse=True):
        stream = fleet.pieces(LONG)
        first = next(stream)
        with fleet.frozen(*fleet.workers()):
            waiting = fleet.submit(SHORT[0] | {"stop": STOP})
            fleet.restart_redis()
            assert fleet.execute_in_redis("grep", "-rlF", STOP, "/data")
        assert first + "".join(stream) == expected
        fleet.wait_for_workers(2)
    assert fleet.ended(waiting)["text"] == fleet.undisturbed(SHORT[0])


def test_a_drained_api_cuts_off_no_client(fleet):
    expected = fleet.undisturbed(LONG)
    # Compose has one API, so new connections wait for its successor.
    with fleet.under_load() if isinstance(fleet, Cluster) else contextlib.nullcontext(), ThreadPoolExecutor(1) as pool:
        stream = fleet.pieces(LONG)
        first = next(stream)
        with fleet.frozen(*fleet.workers()):
            assert "running" in [job["status"] for job in fleet.get("/v1/jobs")["data"]]
            replaced = fleet.replace_apis(pool)
        assert first + "".join(stream) == expected
        replaced.result()
        fleet.wait_for_workers(2)


def test_the_fleet_shrinks_and_grows_and_a_new_worker_hits_the_store(fleet):
    body = SHORT[0] | {"prompt": "A juniper is wired in autumn. " * 40}
    with fleet.under_load():
        fleet.scale(1)
        (old,) = fleet.wait_for_workers(1)
        cold = fleet.complete(body)
        fleet.signal(old, "TERM")  # it drains, and its container is started again
        fleet.wait_for_workers(1, but=[old])
        warm = fleet.complete(body)
        fleet.scale(2)
        fleet.wait_for_workers(2)
    assert warm["choices"] == cold["choices"]
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > warm["usage"]["prompt_tokens"] - 64 > 256


def test_workers_roll_to_another_version(fleet):
    expected, old_reply, old = fleet.undisturbed(LONG), fleet.undisturbed(SHORT[0]), fleet.workers()
    with fleet.under_load():
        jobs = [fleet.begun(fleet.submit(LONG))["id"] for _ in range(2)]
        fleet.roll(VERSIONS[1])
        fleet.wait_for_workers(2, but=old)
    assert [fleet.ended(job_id)["text"] for job_id in jobs] == [expected] * 2
    assert fleet.undisturbed(SHORT[0]) != old_reply


def test_everything_is_healthy_and_no_log_holds_a_secret(fleet, checkout):
    job_id = fleet.ended(fleet.submit(SHORT[0]))["id"]
    logs = fleet.logs()
    secrets = [line.partition("=")[2] for line in (checkout.secrets / "redis.env").read_text().split()]
    assert job_id in logs
    assert [text for text in ("maple", checkout.key, checkout.metrics_key, *secrets) if text in logs] == []
    if isinstance(fleet, Compose):
        ours = fleet.compose("ps", "--quiet", "bonsaiq-redis", "api", "worker").split()
        eventually(lambda: [inspect(name)["State"]["Health"]["Status"] for name in ours] == ["healthy"] * 4, "health")
        eventually(lambda: _scraped() == {"bonsaiq-api": "1", "bonsaiq-worker": "2"}, "Prometheus")
    else:
        fleet.kubectl("wait", "--for=condition=Ready", "pods", "--all")
        entries = [json.loads(line) for line in logs.splitlines() if job_id in line]
        assert {entry["tenant"] for entry in entries} == {"default"}


def test_an_embedding_model_joins_the_chat_model(fleet):
    chat, expected = fleet.get("/v1/models")["data"][0]["id"], fleet.undisturbed(SHORT[0])
    fleet.add_embedder()
    fleet.wait_for_workers(3)
    (name,) = {worker["model"] for worker in fleet.get("/v1/status")["workers"]} - {chat}
    answer = fleet.http.post("/v1/embeddings", json={"model": name, "input": ["a tree", "a pot"]}).raise_for_status()
    tree, pot = (each["embedding"] for each in answer.json()["data"])
    assert (sum(value**2 for value in tree), tree == pot) == (pytest.approx(1, abs=1e-4), False)
    assert fleet.text(SHORT[0] | {"model": chat}) == expected


def _scraped():
    answer = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": "sum by (job) (up)"}, trust_env=False)
    return {sample["metric"]["job"]: sample["value"][1] for sample in answer.json()["data"]["result"]}
