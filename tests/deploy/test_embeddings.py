"""The examples with a chat and an embedding model. `test_cluster.py` also gives their overlay to the API server."""

import json
import re

import pytest
import yaml

from tests.deploy.test_cluster import WORKLOADS, of_kind, one, pod_of, selected
from tests.deploy.test_files import options_of
from tests.deploy.tools import KUBERNETES, run

PINNED = r"[\w-]+/[\w.-]+@[0-9a-f]{40}"


@pytest.fixture(scope="module")
def combined(checkout):
    folder = checkout.folder / "k8s/overlays/combined"
    names = ("external-redis", "prometheus-operator", "keda", "embeddings")
    overlay = yaml.safe_load((folder.with_name("embeddings") / "kustomization.yaml").read_text())
    folder.mkdir()
    overlay["components"] = [f"../../components/{name}" for name in names]
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return checkout.render("overlays/combined")


def test_an_embedder_runs_the_apis_image_with_flags_that_exist(combined, monkeypatch):
    settings = one(combined, "ConfigMap", "bonsaiq-embedder")["data"]
    assert re.fullmatch(PINNED, settings["BONSAIQ_MODEL"])
    api, embedder = (pod_of(one(combined, "Deployment", f"bonsaiq-{name}")) for name in ("api", "embedder"))
    for container in embedder["initContainers"] + embedder["containers"]:
        assert container["image"] == api["containers"][0]["image"]
        options = options_of(container["args"], settings | {"BONSAIQ_REDIS_URL": "redis://redis"}, monkeypatch)
        assert options["model"] == settings["BONSAIQ_MODEL"]


def test_an_embedder_is_let_through_and_scraped_as_a_worker_is(combined):
    embedder, worker = one(combined, "Deployment", "bonsaiq-embedder"), one(combined, "StatefulSet")
    assert len(of_kind(combined, *WORKLOADS)) == 3
    for item in of_kind(combined, "NetworkPolicy", "PodMonitor"):
        chosen = selected(combined, item["spec"].get("podSelector") or item["spec"]["selector"])
        assert (embedder in chosen) == (worker in chosen), item["metadata"]["name"]


def test_texts_that_wait_start_no_chat_worker(combined, checkout):
    name = one(combined, "ConfigMap", "bonsaiq-embedder")["data"]["BONSAIQ_NAME"]
    plain, filtered = (
        [trigger["metadata"]["query"] for trigger in one(objects, "ScaledObject")["spec"]["triggers"]]
        for objects in (checkout.render("overlays/keda"), combined)
    )
    assert filtered == [query.replace("}", f', model!="{name}"}}') for query in plain]


def test_compose_gives_the_embedder_a_workers_settings_and_its_own_model(checkout):
    files = [f"--file={checkout.folder}/deploy/compose{part}.yaml" for part in ("", ".embeddings")]
    services = json.loads(run(KUBERNETES / "docker-compose", *files, "config", "--format=json"))["services"]
    worker, embedder, pull = (services[name] for name in ("worker", "embedder", "pull-embedder"))
    model = embedder["environment"]["BONSAIQ_MODEL"]
    assert re.fullmatch(PINNED, model) and model != worker["environment"]["BONSAIQ_MODEL"]
    assert embedder["environment"] == worker["environment"] | {"BONSAIQ_MODEL": model}
    assert (pull["environment"]["BONSAIQ_MODEL"], pull["volumes"]) == (model, services["pull"]["volumes"])
    assert {key for key in worker if worker[key] != embedder[key]} == {
        "depends_on",
        "deploy",
        "environment",
        "networks",
    }
    assert "pull-embedder" in embedder["depends_on"] and embedder["networks"] == {"queue": {"aliases": ["worker"]}}
