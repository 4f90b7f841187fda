"""A Docker engine and the images: the user's engine and the real images, or in the sandbox Debian's and stand-ins."""

import contextlib
import json
import os
import re
import secrets
import subprocess
from pathlib import Path

from tests.deploy.containers import sandbox
from tests.deploy.tools import KUBERNETES, TOOLS, run
from tests.support.paths import ROOT
from tests.support.service import Process

PROGRAMS = TOOLS / "engine/usr"
# Layers stay here between runs.
LAYERS = ROOT / "build/containers"
# On a user's engine, a tag that is none of theirs.
IMAGE = "bonsaiq:test" if sandbox.IS_INSIDE else f"bonsaiq:test-{secrets.token_hex(4)}"
BASE, PAUSE = "debian:12-slim", "pause:test"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"


def docker(*words, **keywords):
    return run("docker", *words, **keywords).strip()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def logs(container):
    return subprocess.run(
        ["docker", "logs", container], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def succeeds(*words):
    return subprocess.run(list(map(str, words)), capture_output=True).returncode == 0


def pinned(name):
    """The image that the deployments name."""
    return re.search(rf"image: (\S*{name}:\S+)", (ROOT / "deploy/compose.yaml").read_text())[1]


def address_of_this_machine():
    """Where containers reach a server of the test's."""
    if sandbox.IS_INSIDE:
        return sandbox.ADDRESS
    return docker("network", "inspect", "--format={{(index .IPAM.Config 0).Gateway}}", "bridge")


@contextlib.contextmanager
def users_engine():
    try:
        yield
    finally:
        succeeds("docker", "rmi", IMAGE)  # it is absent if the build failed


@contextlib.contextmanager
def own_engine(folder):
    """containerd, which a kubelet can use too, and dockerd on it."""
    assert sandbox.IS_INSIDE
    os.environ |= {
        "PATH": f"{PROGRAMS}/bin:{PROGRAMS}/sbin:{os.environ['PATH']}",
        "DOCKER_CONFIG": str(folder),
        "DOCKER_HOST": "unix:///run/docker.sock",
        "DOCKER_BUILDKIT": "1",
    }
    (folder / "config.json").write_text(json.dumps({"cliPluginsExtraDirs": [str(KUBERNETES)]}))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        cni = {{bin_dir = "{PROGRAMS}/lib/cni", conf_dir = "{Path(__file__).parent}"}}
    """)
    (folder / "daemon.json").write_text("{}")
    flags = [f"--containerd={CONTAINERD_SOCKET}", f"--data-root={LAYERS}", "--storage-driver=overlay2"]
    with Process("--config", folder / "containerd.toml", command=["containerd"]) as containerd:
        containerd.wait_for_log("successfully booted")
        with Process(*flags, f"--config-file={folder}/daemon.json", command=["dockerd"]) as dockerd:
            dockerd.wait_until(lambda: succeeds("docker", "info"), "dockerd")
            _remove_all_but_tagged_images()
            yield
            _remove_all_but_tagged_images()
            dockerd.process.terminate()
            dockerd.wait()


def _remove_all_but_tagged_images():
    assert LAYERS.samefile(docker("info", "--format={{.DockerRootDir}}")), "this engine is not the sandbox's"
    for container in docker("ps", "--all", "--quiet").split():
        docker("rm", "--force", container)
    for kind in ("volume", "network", "image"):
        docker(kind, "prune", "--force")
    docker("builder", "prune", "--force", "--keep-storage=2GB")


def build_images(context, folder):
    with sandbox.online() if sandbox.IS_INSIDE else contextlib.nullcontext():
        if sandbox.IS_INSIDE:
            _make_stand_ins(folder)
        docker("build", "--file", context / "deploy/Dockerfile", "--tag", IMAGE, context)


def _make_stand_ins(folder):
    if not succeeds("docker", "image", "inspect", BASE):
        slim = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]
        # Its apt keeps no packages, as the real one's, and it trusts what this machine trusts.
        trust = "/usr/local/share/ca-certificates"
        hooks = ['--aptopt=Dir::Cache::pkgcache ""', '--aptopt=Dir::Cache::srcpkgcache ""']
        hooks += ['--aptopt=DPkg::Post-Invoke {"rm -f /var/cache/apt/archives/*.deb"}']
        hooks += [f'--customize-hook=mkdir -p "$1{trust}" && cp -rT {trust} "$1{trust}"']
        run("mmdebstrap", "--variant=minbase", *slim, *hooks, "bookworm", folder / "base.tar")
        docker("import", folder / "base.tar", BASE)
        (folder / "base.tar").unlink()
    recipe = Path(__file__).with_name("stand-ins.Dockerfile").read_text()
    for stage, name in {"redis": pinned("redis"), "prometheus": pinned("prometheus"), "pause": PAUSE}.items():
        docker("build", "--target", stage, "--tag", name, "-", input=recipe)
