"""Runs the pods of rendered manifests as local processes: their commands, variables, volumes, users and probes.

Only addresses change. Each port becomes a free one on loopback, and each mount a folder of the pod's own.
"""

import base64
import contextlib
import re
import signal
import socket
import subprocess

import psutil

from tests.deploy.tools import run, status_of
from tests.support.redis_server import free_port
from tests.support.service import Process


class Node:
    def __init__(self, objects, image, folder, environment):
        """`environment` is added to every container's."""
        self.image, self.folder, self.environment = image, folder, environment
        self.pods = []
        self._objects = {(item["kind"], item["metadata"]["name"]): item for item in objects}

    def create(self, kind, name):
        spec = self._objects[kind, name]["spec"]
        pods = [Pod(self, spec, f"{name}-{index}") for index in range(spec["replicas"])]
        self.pods += pods
        return pods

    def data(self, kind, name):
        data = self._objects[kind, name]["data"]
        return {key: base64.b64decode(text).decode() for key, text in data.items()} if kind == "Secret" else data

    def has(self, kind, name):
        return (kind, name) in self._objects

    def services(self):
        """From each Service's `name:port` to a pod's address."""
        return {
            f"{name}:{port['port']}": f"127.0.0.1:{pod.port(port['targetPort'])}"
            for (kind, name), service in self._objects.items()
            if kind == "Service"
            for port in service["spec"]["ports"]
            for pod in self.pods
            if service["spec"]["selector"].items() <= pod.labels.items()
        }

    def close(self):
        for pod in self.pods:
            pod.kill()


class Pod:
    def __init__(self, node, workload, name):
        self._node = node
        self._folder = node.folder / name
        self._spec = workload["template"]["spec"]
        self._claims = [claim["metadata"]["name"] for claim in workload.get("volumeClaimTemplates", ())]
        self.labels = workload["template"]["metadata"]["labels"]
        (self.container,) = self._spec["containers"]
        self._ports = {port["containerPort"]: free_port() for port in self.container["ports"]}
        security = self._spec["securityContext"]
        self.user, self._group = security["runAsUser"], security["runAsGroup"]
        self.process = None

    def port(self, name):
        (number,) = (port["containerPort"] for port in self.container["ports"] if port["name"] == name)
        return self._ports[number]

    def url(self, name):
        return f"http://127.0.0.1:{self.port(name)}"

    def start(self):
        for container in self._spec.get("initContainers", ()):
            self._mount(container)
            run(*self._command(container))
        self._mount(self.container)
        self.process = Process(command=self._command(self.container))

    def passes(self, probe_name):
        probe = self.container[f"{probe_name}Probe"]
        timeout_s = probe.get("timeoutSeconds", 1)
        match probe:
            case {"httpGet": {"path": path, "port": port}}:
                return status_of(self.url(port) + path, timeout=timeout_s) == 200
            case {"exec": {"command": words}}:
                command = self._command(self.container | {"command": words, "args": []})
                return subprocess.run(command, capture_output=True, timeout=timeout_s).returncode == 0
            case {"tcpSocket": {"port": port}}:
                with socket.socket() as client:
                    return client.connect_ex(("127.0.0.1", self.port(port))) == 0
        raise AssertionError(f"{probe} is not imitated")

    def wait_until_passes(self, probe_name):
        self.process.wait_until(lambda: self.passes(probe_name), f"the {probe_name} probe of {self._folder.name}")

    def volume_holds(self, name, text):
        """A file that goes away during the search counts as holding it."""
        return subprocess.run(["grep", "-rqF", text, self._folder / name]).returncode != 1

    def terminate(self):
        self.process.signal(signal.SIGTERM)
        return self.process.wait()

    def processes(self):
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def kill(self):
        if self.process and self.process.process.poll() is None:
            for process in reversed(self.processes()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def _mount(self, container):
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", ())}
        for mount in container["volumeMounts"]:
            folder = self._folder / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            match volumes.get(mount["name"]):
                case {"secret": {"secretName": name}}:
                    files = self._node.data("Secret", name)
                case {"configMap": {"name": name}}:
                    files = self._node.data("ConfigMap", name)
                case other:
                    assert "emptyDir" in other if other else mount["name"] in self._claims
                    files = {}
            for name, text in files.items():
                (folder / name).write_text(self._local(text, container))
            run("chown", "-R", f"{self.user}:{self._group}", folder)
            run("chmod", "-R", "a-w" if mount.get("readOnly") else "u+w", folder)

    def _variables(self, container):
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self._node.data("ConfigMap", source["configMapRef"]["name"])
        for variable in container.get("env", ()):
            if "value" in variable:
                variables[variable["name"]] = variable["value"]
            else:
                secret = variable["valueFrom"]["secretKeyRef"]
                if self._node.has("Secret", secret["name"]) or not secret.get("optional"):
                    variables[variable["name"]] = self._node.data("Secret", secret["name"])[secret["key"]]
        return variables

    def _command(self, container):
        image, variables = self._node.image, self._variables(container)
        is_ours = container["image"].startswith("bonsaiq:")
        words = [*(container.get("command") or image.entrypoint), *container.get("args", ())]
        words = [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in words]
        variables = (image.environment if is_ours else {"PATH": "/usr/bin:/bin"}) | variables
        words = [self._local(word, container) for word in (*map("=".join, variables.items()), *words)]
        added = map("=".join, self._node.environment.items())
        become = ["setpriv", f"--reuid={self.user}", f"--regid={self._group}", "--clear-groups", "--no-new-privs"]
        return [*become, "env", "--ignore-environment", "--chdir=/", *added, *words]

    def _local(self, text, container):
        places = {mount["mountPath"]: str(self._folder / mount["name"]) for mount in container["volumeMounts"]}
        places |= {"/opt/bonsaiq": self._node.image.moved("/opt/bonsaiq"), "0.0.0.0": "127.0.0.1"}
        places |= self._node.services() | {str(number): str(port) for number, port in self._ports.items()}
        return re.sub(rf"(?<![\w/-])({'|'.join(map(re.escape, places))})(?!\w)", lambda match: places[match[1]], text)
