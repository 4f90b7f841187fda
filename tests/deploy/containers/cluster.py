"""k8s/base on a real node. An overlay names the image and the model, and asks for fewer CPUs than it may use."""

import json
import os

from tests.deploy.containers.engine import IMAGE
from tests.deploy.containers.fleet import ENCODER, PATIENCE_S, Fleet, eventually, host_of
from tests.deploy.containers.node import start_node
from tests.deploy.tools import status_of

WORKERS, APIS, REDIS = "statefulset/bonsaiq-worker", "deployment/bonsaiq-api", "statefulset/bonsaiq-redis"


class Cluster(Fleet):
    def __init__(self, stack, checkout, hub, folder):
        self._plane = start_node(stack, folder)
        self._hub, self._folder, self._base = hub, folder / "overlay", checkout.folder / "k8s/base"
        self._folder.mkdir()
        self._has_embedder = False
        stack.callback(self._remove)
        super().__init__("", checkout.key)
        self._apply()
        self.http.base_url = f"http://{self._get('service/bonsaiq-api')['spec']['clusterIP']}:8080"
        self._wait_for(REDIS, APIS, WORKERS)
        self.wait_for_workers(2)
        # Pods start in no order, and none may crash for want of another.
        assert {status["restartCount"] for pod in self.pods() for status in pod["status"]["containerStatuses"]} == {0}

    def kubectl(self, *words):
        done = self._plane.kubectl("--namespace=bonsaiq", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def pods(self, selector="app.kubernetes.io/name=bonsaiq"):
        return self._get("pods", f"--selector={selector}")["items"]

    def _apply(self):
        def smaller_request(workload, *lists):
            paths = (f"/spec/template/spec/{name}/0/resources/requests/cpu" for name in lists)
            steps = [{"op": "replace", "path": path, "value": "250m"} for path in paths]
            return {"target": {"kind": workload[0], "name": workload[1]}, "patch": json.dumps(steps)}

        settings = [f"BONSAIQ_MODEL={self.version}", f"HF_ENDPOINT={self._hub.url}"]
        overlay = {
            "resources": [os.path.relpath(self._base, self._folder)],
            "images": [{"name": "bonsaiq", "newTag": IMAGE.partition(":")[2]}],
            "configMapGenerator": [{"name": "bonsaiq-worker", "behavior": "merge", "literals": settings}],
            # So that it fits a node of two cores, in a rollout too.
            "patches": [
                smaller_request(("StatefulSet", "bonsaiq-worker"), "initContainers", "containers"),
                smaller_request(("Deployment", "bonsaiq-api"), "containers"),
            ],
        }
        if self._has_embedder:
            overlay["resources"] = [os.path.relpath(self._base.with_name("overlays") / "embeddings", self._folder)]
            settings = [f"BONSAIQ_MODEL={ENCODER}", f"HF_ENDPOINT={self._hub.url}"]
            overlay["configMapGenerator"] += [{"name": "bonsaiq-embedder", "behavior": "merge", "literals": settings}]
            overlay["patches"] += [smaller_request(("Deployment", "bonsaiq-embedder"), "initContainers", "containers")]
        (self._folder / "kustomization.yaml").write_text(json.dumps(overlay))
        self.kubectl("apply", "--warnings-as-errors", "--kustomize", self._folder)

    def _wait_for(self, *workloads):
        for workload in workloads:
            self.kubectl("rollout", "status", f"--timeout={PATIENCE_S}s", workload)

    def _remove(self):
        (self._folder.parent / "log").write_text(self.kubectl("describe", "pods") + self.kubectl("events"))
        for kinds in ("statefulsets,deployments", "replicasets"):
            self.kubectl("delete", kinds, "--all", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")

    def logs(self):
        return self.kubectl("logs", "--selector=app.kubernetes.io/name=bonsaiq", "--all-containers", "--tail=-1")

    def execute(self, host, *words):
        return self.kubectl("exec", host, "--", *words)

    def execute_in_redis(self, *words):
        return self.execute("bonsaiq-redis-0", *words)

    def scale(self, count):
        self.kubectl("scale", f"--replicas={count}", WORKERS)

    def delete(self, worker):
        self.kubectl("delete", "pod", "--grace-period=1", host_of(worker))

    def restart_redis(self):
        self.kubectl("delete", "pod", "bonsaiq-redis-0")
        self._wait_for(REDIS)

    def roll(self, version):
        self.version = version
        self._apply()
        self._wait_for(WORKERS)

    def add_embedder(self):
        self._has_embedder = True
        self._apply()

    def replace_apis(self, pool):
        """Returns once all the old ones drain. The future ends with the replacement."""
        old = [pod["status"]["podIP"] for pod in self.pods("app.kubernetes.io/component=api")]
        self.kubectl("rollout", "restart", APIS)
        eventually(lambda: all(status_of(f"http://{ip}:8080/livez", timeout=1) is None for ip in old), "the drains")
        return pool.submit(self._wait_for, APIS)
