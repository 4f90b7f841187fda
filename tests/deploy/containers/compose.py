"""deploy/compose.yaml as it is shipped, but for Grafana, under a project name that no user's fleet has."""

import os
import secrets

from tests.deploy.containers.engine import docker, inspect
from tests.deploy.containers.fleet import ENCODER, Fleet, eventually, host_of
from tests.deploy.tools import status_of

API = "http://127.0.0.1:8080"
# The tests expect their defaults, whatever the shell has set for a fleet of its own.
SIZES = ["WORKERS", "WORKER_CPUS", "WORKER_MEMORY", "EMBEDDERS", "EMBEDDER_CPUS", "EMBEDDER_MEMORY"]


class Compose(Fleet):
    def __init__(self, stack, checkout, hub, folder):
        super().__init__(API, checkout.key)
        self._hub, self._files = hub, [checkout.folder / "deploy/compose.yaml"]
        self._project = f"bonsaiq-test-{secrets.token_hex(4)}"
        stack.callback(self.compose, "down", "--volumes", "--rmi=local", "--timeout=0")
        stack.callback(lambda: (folder / "log").write_text(self.logs()))
        self.compose("up", "--build", "--detach", "bonsaiq-redis", "api", "worker", "prometheus")
        self.wait_for_workers(2)

    def compose(self, *words):
        variables = os.environ | {"MODEL": self.version, "HF_ENDPOINT": self._hub.url, "HF_TOKEN": ""}
        variables |= {"EMBEDDING_MODEL": ENCODER, "COMPOSE_FILE": os.pathsep.join(map(str, self._files))}
        variables |= dict.fromkeys(SIZES, "")
        return docker("compose", "--project-name", self._project, *words, env=variables)

    def logs(self):
        return self.compose("logs")

    def execute(self, host, *words):
        return docker("exec", host, *words)

    def execute_in_redis(self, *words):
        return self.compose("exec", "-T", "bonsaiq-redis", *words)

    def scale(self, count):
        self.compose("up", "--detach", "--no-recreate", "--no-deps", f"--scale=worker={count}", "worker")

    def delete(self, worker):
        count = len(self.compose("ps", "--quiet", "worker").split())
        docker("rm", "--force", host_of(worker))
        self.scale(count)

    def restart_redis(self):
        self.compose("restart", "bonsaiq-redis")

    def roll(self, version):
        """As docs/operations.md has it."""
        old = self.compose("ps", "--quiet", "worker").split()
        self.version = version
        self.compose("run", "--rm", "pull")
        self.compose("up", "--detach", "--wait", "--no-recreate", "--no-deps", "--scale=worker=4", "worker")
        self._stop(*old)

    def add_embedder(self):
        self._files.append(self._files[0].with_name("compose.embeddings.yaml"))
        self.compose("up", "--build", "--detach", "--no-recreate", "embedder")

    def replace_apis(self, pool):
        """Returns once the old one drains. The future ends with the replacement."""

        def replace():
            self._stop(self.compose("ps", "--quiet", "api"))
            self.compose("up", "--detach", "--no-deps", "api")

        replaced = pool.submit(replace)
        eventually(lambda: status_of(f"{API}/livez") is None, "the API to stop listening")
        return replaced

    def _stop(self, *containers):
        docker("stop", *containers)
        assert {inspect(container)["State"]["ExitCode"] for container in containers} == {0}
        docker("rm", "--volumes", *containers)
