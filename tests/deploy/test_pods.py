"""The image's build steps, and then the base's pods as local processes. This needs root, to become their users."""

import contextlib
import json
import os
import signal

import httpx
import pytest

from tests.deploy.image import build_image
from tests.deploy.pods import Node
from tests.support.mock_hub import MockHub
from tests.support.paths import SAPLING
from tests.support.redis_server import wait_until

pytestmark = pytest.mark.timeout(900)

PROMPT = "A secret about junipers"
# A prompt is stored as token ids. This is stored as it is, and is too short for Redis to compress away.
STOP = "q7Zk-xW2"


@pytest.fixture
def node(checkout, public_folder):
    image = build_image(checkout.folder, public_folder / "image")
    objects = checkout.render("base")
    (model,) = (item["data"]["BONSAIQ_MODEL"] for item in objects if "BONSAIQ_MODEL" in item.get("data", ()))
    with MockHub() as hub:
        hub.repos[model] = {SAPLING.name: SAPLING.read_bytes()}
        added = {"HF_ENDPOINT": hub.url, "BONSAIQ_THREADS": "1"}  # no cgroup divides the cores here
        added["REWRITE_EVERY_S"] = "2"
        with contextlib.closing(Node(objects, image, public_folder, added)) as node:
            yield node


def test_the_base_starts_serves_survives_a_restart_of_redis_and_drains(node, checkout):
    (redis,) = node.create("StatefulSet", "bonsaiq-redis")
    apis = node.create("Deployment", "bonsaiq-api")
    workers = node.create("StatefulSet", "bonsaiq-worker")
    assert {f"{pod.user}:{pod.user}" for pod in apis + workers} == {node.image.user}

    # Kubernetes starts pods in no order, so Redis comes last.
    for pod in apis + workers:
        pod.start()
    for pod in apis + workers:
        pod.wait_until_passes("startup")
        assert (pod.passes("liveness"), pod.passes("readiness")) == (True, False)
    redis.start()
    for pod in node.pods:
        pod.wait_until_passes("readiness")
        assert pod.passes("liveness")
        assert {process.uids().effective for process in pod.processes()} == {pod.user} != {os.getuid()}

    def call(method, path, key=checkout.key, api=apis[0], **body):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.request(method, api.url("http") + path, json=body, headers=headers, timeout=120, trust_env=False)

    def finished(job_id):
        job = call("GET", f"/v1/jobs/{job_id}", api=apis[1]).json()
        return job.get("status") == "finished" and job

    reply = call("POST", "/v1/completions", prompt=PROMPT, max_tokens=8, ignore_eos=True, seed=1).json()
    assert reply["usage"]["completion_tokens"] == 8
    assert call("POST", "/v1/completions", key="wrong", prompt=PROMPT).status_code == 401
    assert [call("GET", "/metrics", key).status_code for key in (checkout.key, checkout.metrics_key)] == [403, 200]
    assert call("GET", "/metrics", checkout.metrics_key).text.count("bonsaiq_redis_memory_limit_bytes 5.36870912e+08")

    # With no worker left, a job waits in Redis's volume.
    assert [pod.terminate() for pod in workers] == [0, 0]
    logs = [pod.process.log for pod in workers]
    assert all("Prompts are stored in" in log for log in logs)
    job_id = call("POST", "/v1/jobs", prompt=PROMPT, max_tokens=8, ignore_eos=True, seed=1, stop=STOP).json()["id"]
    assert redis.terminate() == 0
    assert redis.volume_holds("data", STOP)
    redis.start()
    workers[0].start()
    assert wait_until(lambda: finished(job_id), "the job", 180, 0.2)["text"] == reply["choices"][0]["text"]
    wait_until(lambda: not redis.volume_holds("data", STOP), "the request to leave the volume")

    workers[0].process.signal(signal.SIGTERM)
    assert [pod.terminate() for pod in apis] + [workers[0].process.wait()] == [0, 0, 0]
    for pod in (apis[0], workers[0]):
        entries = [json.loads(line) for line in pod.process.log.splitlines()]
        assert {entry["tenant"] for entry in entries if entry.get("job") == job_id} == {"default"}
    password = (checkout.secrets / "redis.env").read_text().split()[0].partition("=")[2]
    said = "".join([*logs, *(pod.process.log for pod in node.pods)])
    assert [secret for secret in (PROMPT, checkout.key, checkout.metrics_key, password) if secret in said] == []
