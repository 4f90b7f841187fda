"""Makes the sandbox a Kubernetes node, with controllers, a scheduler, Services, DNS and a default storage class."""

import json
from pathlib import Path

from tests.deploy.containers.engine import CONTAINERD_SOCKET, IMAGE, PAUSE, docker, pinned
from tests.deploy.containers.sandbox import ADDRESS, IS_INSIDE
from tests.deploy.control_plane import SERVICE_RANGE, ControlPlane
from tests.deploy.tools import NODE, run

NAME = "sandbox"
# A kubelet wants these of the whole machine. They say what the kernel does in a crash, and when memory is overdrawn.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def start_node(stack, folder):
    assert IS_INSIDE
    plane = ControlPlane(stack, folder, {"kubelet-preferred-address-types": "InternalIP"})
    alone = {"kubeconfig": plane.config, "leader-elect": "false", "secure-port": 0}
    plane.start("kube-controller-manager", alone | {"flex-volume-plugin-dir": folder / "plugins"})
    plane.start("kube-scheduler", alone)
    _load_images(folder)
    _start_kubelet(stack, plane)
    # The size of the table of connections is the machine's too.
    named = {"kubeconfig": plane.config, "hostname-override": NAME}
    plane.start("kube-proxy", named | {"conntrack-max-per-core": 0, "oom-score-adj": _own_oom_score()}, NODE)
    run("ip", "route", "add", SERVICE_RANGE, "dev", "home")
    run("iptables", "-A", "FORWARD", "-i", "pods", "-o", "pods", "-j", "ACCEPT")  # Docker drops what it does not know
    zone = f"kubernetes cluster.local {{\nkubeconfig {plane.config} test\n}}"
    (folder / "Corefile").write_text(f". {{\nbind {ADDRESS}\n{zone}\n}}\n")
    plane.start("coredns", {"conf": folder / "Corefile"}, NODE)
    storage = plane.kubectl("apply", "-f", "-", objects=_storage(folder / "volumes"))
    assert storage.returncode == 0, storage.stderr
    return plane


def _own_oom_score():
    return int(Path("/proc/self/oom_score_adj").read_text())


def _load_images(folder):
    docker("save", "--output", folder / "images.tar", IMAGE, PAUSE, pinned("redis"))
    run("ctr", "--namespace=k8s.io", "images", "import", folder / "images.tar")
    (folder / "images.tar").unlink()


def _start_kubelet(stack, plane):
    # It reads plain files in their place, in our mount namespace alone. The machine's values stay as they are.
    for name, value in _KERNEL_SETTINGS.items():
        stand_in = plane.folder / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")
        stack.callback(run, "umount", f"/proc/sys/{name}")
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "protectKernelDefaults": True,
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "oomScoreAdj": _own_oom_score(),
        "failSwapOn": False,
        "failCgroupV1": False,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": str(plane.folder / "plugins"),
    }
    (plane.folder / "kubelet.json").write_text(json.dumps(config))
    flags = {"config": plane.folder / "kubelet.json", "root-dir": plane.folder / "kubelet", "node-ip": ADDRESS}
    plane.start("kubelet", flags | {"kubeconfig": plane.config, "hostname-override": NAME}, NODE)


def _storage(folder):
    """Volumes are `local`, so they start as root's and only a pod's fsGroup opens them."""
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"}
    yield {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "local", "annotations": annotations},
        "provisioner": "kubernetes.io/no-provisioner",
    }
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}]}
    for index in range(5):
        (folder / str(index)).mkdir(parents=True)
        spec = {
            "storageClassName": "local",
            "capacity": {"storage": "24Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(folder / str(index))},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        yield {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"local-{index}"}, "spec": spec}
