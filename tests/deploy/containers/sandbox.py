"""`python -m tests.deploy.containers.sandbox COMMAND..` runs a command where an engine or a kubelet changes nothing.

The command gets network, mount, cgroup, process, IPC and UTS namespaces of its own, below the caller's cgroups and so
within their limits. All that it started ends with it. It needs root and cgroup v1.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.deploy.tools import run
from tests.support.redis_server import wait_until

ADDRESS = "10.0.2.100"  # the sandbox's own, in slirp4netns's range
_MARK = "SANDBOXED_FOR_TESTS"
IS_INSIDE = _MARK in os.environ
_NAMESPACES = ["--net", "--mount", "--cgroup", "--pid", "--ipc", "--uts", "--propagation=private"]


@contextlib.contextmanager
def online():
    """The way out is open only while images are built."""
    run("ip", "link", "set", "uplink", "up")
    run("ip", "route", "add", "default", "via", "10.0.2.2", "dev", "uplink", "onlink")
    try:
        yield
    finally:
        run("ip", "link", "set", "uplink", "down")


def _own_cgroups():
    """From the folder of each hierarchy to its controllers and our place in it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified"): (controllers, place.lstrip("/"))
        for _, controllers, place in lines
    }


@contextlib.contextmanager
def _new_cgroups():
    folders = [top / place / f"bonsaiq-test-{os.getpid()}" for top, (_, place) in _own_cgroups().items()]
    try:
        for folder in folders:
            folder.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (folder / name).exists():
                    (folder / name).write_text((folder.parent / name).read_text())
        # Else all that runs inside would get as much of a busy machine as one process outside.
        (next(folder for folder in folders if (folder / "cpu.shares").exists()) / "cpu.shares").write_text("4096")
        yield folders
    finally:
        for folder in folders:
            for group, _, _ in os.walk(folder, topdown=False):
                wait_until(lambda procs=Path(group, "cgroup.procs"): not procs.read_text(), f"{group} to empty")
                Path(group).rmdir()


def _start(command):
    if os.geteuid() or not Path("/sys/fs/cgroup/memory").is_dir():
        sys.exit("The sandbox needs root and cgroup v1. With a running Docker, `make test-containers` needs neither.")
    with _new_cgroups() as folders:

        def join():
            for folder in folders:
                (folder / "cgroup.procs").write_text("0")

        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "tini", "--"]
        words = [*unshare, sys.executable, "-m", __spec__.name, *command]
        with subprocess.Popen(words, preexec_fn=join, env=os.environ | {_MARK: "1"}) as box:
            signal.signal(signal.SIGTERM, lambda *_: box.kill())
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command hears it too
            wait_until(lambda: not Path(f"/proc/{box.pid}/ns/net").samefile("/proc/self/ns/net"), "the namespace")
            # A network stack in a process, so that the machine needs no route and no firewall rule.
            slirp = ["slirp4netns", "--mtu=65520", "--disable-host-loopback", str(box.pid), "uplink"]
            with subprocess.Popen(slirp, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as uplink:
                box.wait()
                uplink.kill()
        return box.returncode


def _furnish():
    # Run in the machine's own namespaces, this would hide its trees.
    assert os.getppid() == 1 and Path("/proc/1/comm").read_text() == "tini\n"
    run("mount", "-t", "tmpfs", "none", "/run")
    # Engines and kubelets write to fixed paths in these.
    for tree in ("/etc", "/var/lib", "/var/log"):
        upper, work = (Path(f"/run/overlays{tree}", part) for part in ("upper", "work"))
        run("mkdir", "-p", upper, work)
        run("mount", "-t", "overlay", "-o", f"lowerdir={tree},upperdir={upper},workdir={work}", "none", tree)
    Path("/etc/resolv.conf").unlink()
    Path("/etc/resolv.conf").write_text("nameserver 10.0.2.3\n")

    # Of the kernel's settings, only those of our own network can be written.
    run("umount", "--lazy", "/sys")
    run("mount", "-t", "sysfs", "-o", "ro", "none", "/sys")
    run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")
    run("mount", "--rbind", "-o", "ro", "/proc/sys", "/proc/sys")
    assert not os.access("/proc/sys/kernel/panic", os.W_OK)
    run("mount", "-t", "tmpfs", "none", "/sys/fs/cgroup")
    for top, (controllers, _) in _own_cgroups().items():
        top.mkdir()
        run("mount", "-t", *(["cgroup", "-o", controllers] if controllers else ["cgroup2"]), "none", top)
    # They were made private first, so they are shared with our containers alone.
    run("mount", "--make-rshared", "/")

    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "home", "up", "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/32", "dev", "home")
    wait_until(Path("/sys/class/net/uplink").exists, "slirp4netns")


if __name__ == "__main__":
    if not IS_INSIDE:
        sys.exit(_start(sys.argv[1:]))
    _furnish()
    os.execvp(sys.argv[1], sys.argv[1:])
