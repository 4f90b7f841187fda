"""A real etcd and Kubernetes API server."""

import json
import secrets
import ssl
import subprocess

from tests.deploy.tools import KUBERNETES, run, status_of
from tests.support.redis_server import free_port
from tests.support.service import Process

SERVICE_RANGE = "10.96.0.0/24"


class ControlPlane:
    def __init__(self, stack, folder, flags):
        """`flags` are added to the API server's. `stack` stops what is started."""
        self._stack, self.folder, self.config = stack, folder, folder / "kubeconfig"
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, token, self.key = free_port(), secrets.token_hex(16), folder / "accounts.key"
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        run("openssl", "genrsa", "-out", self.key, 2048)
        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        server_flags = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-cluster-ip-range": SERVICE_RANGE,
            "service-account-key-file": self.key,
            "service-account-signing-key-file": self.key,
            "service-account-issuer": "https://127.0.0.1",
        }
        url, certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        self.config.write_text(json.dumps(config))

        def is_ready():
            trust = ssl.create_default_context(cafile=certificate)
            return status_of(f"{url}/readyz", verify=trust, headers={"Authorization": f"Bearer {token}"}) == 200

        self.start("etcd", etcd_flags)
        server = self.start("kube-apiserver", server_flags | flags)
        server.wait_for_log("Serving securely")
        server.wait_until(is_ready, "the API server")

    def start(self, program, flags, folder=KUBERNETES):
        words = (f"--{name}={value}" for name, value in flags.items())
        process = self._stack.enter_context(Process(*words, command=[folder / program]))
        self._stack.callback(lambda: (self.folder / f"{program}.log").write_text(process.log))
        return process

    def kubectl(self, *words, objects=()):
        command = [KUBERNETES / "kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache", *words]
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
        return subprocess.run(command, input=given, capture_output=True, text=True)
