"""The manifests, before a real Kubernetes API server. No pod runs."""

import contextlib
import json
import math
import re

import pytest

from bonsaiq.models.load import load_model
from bonsaiq.worker.cache.store.location import Bucket, parse_location
from bonsaiq.worker.config import Sizing
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.deploy.control_plane import ControlPlane
from tests.support.paths import ROOT
from tests.support.projector_shape import write_seeing_bonsai

FOLDERS = ["base", *sorted(f"overlays/{path.name}" for path in (ROOT / "k8s/overlays").iterdir())]
CUSTOM_KINDS = {"ScaledObject", "PodMonitor", "PrometheusRule"}
WORKLOADS = ("Deployment", "StatefulSet")
DRY_RUN = ["apply", "--dry-run=server", "--warnings-as-errors"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        flags = {"disable-admission-plugins": "ServiceAccount"}  # no controller runs to make the default account
        kubectl = ControlPlane(stack, tmp_path_factory.mktemp("cluster"), flags).kubectl
        # A dry run would not create the namespace, whose labels ask for the restricted profile.
        assert_accepted(kubectl("apply", "-f", ROOT / "k8s/base/namespace.yaml"))
        yield kubectl


def assert_accepted(result):
    assert (result.returncode, result.stderr) == (0, "")


def of_kind(objects, *kinds):
    return [item for item in objects if item["kind"] in kinds]


def one(objects, kind, prefix=""):
    (found,) = (item for item in of_kind(objects, kind) if item["metadata"]["name"].startswith(prefix))
    return found


def selected(objects, selector):
    """The workloads whose pods match."""

    def matches(labels):
        assert all(rule["operator"] == "In" for rule in selector.get("matchExpressions", ()))
        return selector.get("matchLabels", {}).items() <= labels.items() and all(
            labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", ())
        )

    return [item for item in of_kind(objects, *WORKLOADS) if matches(item["spec"]["template"]["metadata"]["labels"])]


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def port_names(workload):
    return [port["name"] for container in pod_of(workload)["containers"] for port in container["ports"]]


def values_under(node, key):
    if isinstance(node, dict):
        if key in node:
            yield node[key]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from values_under(child, key)


@pytest.mark.parametrize("name", FOLDERS)
def test_the_server_accepts_all_that_needs_no_crd(kubectl, checkout, name):
    objects = checkout.render(name)
    if of_kind(objects, *CUSTOM_KINDS):
        result = kubectl(*DRY_RUN, "-f", "-", objects=(item for item in objects if item["kind"] not in CUSTOM_KINDS))
    else:
        result = kubectl(*DRY_RUN, "-k", checkout.folder / "k8s" / name)
    assert_accepted(result)
    assert result.stdout.count("(server dry run)") == len(objects) - len(of_kind(objects, *CUSTOM_KINDS))


@pytest.mark.parametrize(("fault", "complaint"), [({"hostPID": True}, "PodSecurity"), ({"typo": 1}, "unknown field")])
def test_the_server_refuses_a_bad_pod(kubectl, checkout, fault, complaint):
    api = json.loads(json.dumps(one(checkout.render("base"), "Deployment")))
    pod_of(api).update(fault)
    result = kubectl(*DRY_RUN, "-f", "-", objects=[api])
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.parametrize("name", FOLDERS)
def test_every_name_and_selector_finds_its_object(checkout, name):
    objects = checkout.render(name)
    assert {item["metadata"].get("namespace") for item in objects if item["kind"] != "Namespace"} == {"bonsaiq"}
    data = {(item["kind"], item["metadata"]["name"]): item["data"] for item in of_kind(objects, "Secret", "ConfigMap")}
    for reference in (*values_under(objects, "secretKeyRef"), *values_under(objects, "credentials")):
        assert reference.get("optional") or reference["key"] in data["Secret", reference["name"]]
    for volume in values_under(objects, "secret"):
        assert volume.get("optional") or ("Secret", volume["secretName"]) in data
    for reference in (*values_under(objects, "configMapRef"), *values_under(objects, "configMap")):
        assert ("ConfigMap", reference["name"]) in data

    for selector in (*values_under(objects, "podSelector"), *values_under(objects, "labelSelector")):
        assert selected(objects, selector)
    for service in of_kind(objects, "Service"):
        (workload,) = selected(objects, {"matchLabels": service["spec"]["selector"]})
        assert [port["targetPort"] for port in service["spec"]["ports"]] == port_names(workload)
    for item in of_kind(objects, "PodDisruptionBudget", "PodMonitor"):
        (workload,) = selected(objects, item["spec"]["selector"])
        assert workload["metadata"]["name"] == item["metadata"]["name"]
        for endpoint in item["spec"].get("podMetricsEndpoints", ()):
            assert endpoint["port"] in port_names(workload)
            assert {"targetLabel": "job", "replacement": item["metadata"]["name"]} in endpoint["relabelings"]
    for scaler in of_kind(objects, "ScaledObject"):
        target = scaler["spec"]["scaleTargetRef"]
        assert "replicas" not in one(objects, target["kind"], target["name"])["spec"]
        slots = one(objects, "ConfigMap", "bonsaiq-worker")["data"]["BONSAIQ_SLOTS"]
        assert scaler["spec"]["triggers"][0]["metadata"]["threshold"] == slots
    default = one(objects, "NetworkPolicy", "bonsaiq-default")
    assert selected(objects, default["spec"]["podSelector"]) == of_kind(objects, *WORKLOADS)


@pytest.mark.parametrize("name", FOLDERS)
def test_grace_covers_a_drain_and_workers_get_whole_cpus(checkout, name):
    objects = checkout.render(name)
    api, worker = (
        pod_of(one(objects, *key)) for key in (["Deployment", "bonsaiq-api"], ["StatefulSet", "bonsaiq-worker"])
    )
    for pod in (api, worker):
        (container,) = pod["containers"]
        flags = dict(word.split("=") for word in container["args"][1:])
        pause_s = sum(values_under(container, "seconds"))
        assert pod["terminationGracePeriodSeconds"] > pause_s + float(flags["--drain-timeout"])
    for container in worker["initContainers"] + worker["containers"]:
        assert container["resources"]["requests"].items() <= container["resources"]["limits"].items()
        assert container["resources"]["requests"]["cpu"].isdigit()


@pytest.mark.parametrize("name", FOLDERS)
def test_the_weights_are_pinned(checkout, name):
    model = one(checkout.render(name), "ConfigMap", "bonsaiq-worker")["data"]["BONSAIQ_MODEL"]
    assert re.fullmatch(r"[\w-]+/[\w.-]+@[0-9a-f]{40}(:\w+)?", model)


def test_an_external_redis_leaves_none_of_ours(checkout):
    objects = checkout.render("overlays/external-redis")
    assert [item["kind"] for item in objects if item["metadata"]["name"].startswith("bonsaiq-redis")] == ["Secret"]


def test_an_external_redis_may_have_any_port_and_its_own_ca(checkout):
    objects = checkout.render("overlays/external-redis")
    (rule,) = one(objects, "NetworkPolicy", "bonsaiq-to-redis")["spec"]["egress"]
    assert rule["ports"] == [{"protocol": "TCP"}]
    assert {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["169.254.0.0/16"]}} in rule["to"]
    pods = [pod_of(workload) for workload in of_kind(objects, *WORKLOADS)]
    assert len(pods) == 2
    for pod in pods:
        assert {"name": "redis-tls", "secret": {"secretName": "bonsaiq-redis-tls", "optional": True}} in pod["volumes"]
        mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounts["redis-tls"] == "/etc/redis-tls"


def test_workers_on_s3_share_a_secret_and_get_the_buckets_variables(checkout):
    objects = checkout.render("overlays/s3")
    (worker,) = pod_of(one(objects, "StatefulSet", "bonsaiq-worker"))["containers"]
    (secret,) = (ref for ref in values_under(worker, "secretKeyRef") if ref["key"] == "BONSAIQ_CACHE_STORE_SECRET")
    assert secret["optional"] is False and {"secretRef": {"name": "bonsaiq-s3"}} in worker["envFrom"]
    assert isinstance(
        parse_location(one(objects, "ConfigMap", "bonsaiq-worker")["data"]["BONSAIQ_CACHE_STORE"]), Bucket
    )


def test_the_27b_overlay_asks_for_the_memory_that_the_worker_plans(checkout, tmp_path):
    objects = checkout.render("overlays/bonsai-27b")
    settings = one(objects, "ConfigMap", "bonsaiq-worker")["data"]
    limits = pod_of(one(objects, "StatefulSet", "bonsaiq-worker"))["containers"][0]["resources"]["limits"]
    path, _ = write_seeing_bonsai(tmp_path, hollow_projector=True)
    plan = plan_memory(
        load_model(str(path)),
        **{name: int(settings[f"BONSAIQ_{name.upper()}"]) for name in ("slots", "ctx_size", "checkpoints")},
        parking_places=Sizing.parking_places,
        threads=int(limits["cpu"]),
        kv_type="q8",
        max_draft_rows=MAX_DRAFT_ROWS,
        stores=True,
    )
    assert plan.tower_bytes
    # A little over, so that a small change in the plan does not keep the workers from starting.
    assert math.ceil(plan.total_bytes / 2**30 + 0.25) == int(limits["memory"].removesuffix("Gi"))
