"""How much of this machine the process may use: its affinity mask, and the limits of its cgroups."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath


def usable_memory_bytes(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders(root, "memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since a second thread on one adds little; and whole ones, since throttling stalls a step."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    limits = [physical_cores(cpus, root)]
    for folder in _cgroup_folders(root, "cpu"):
        match _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def physical_cores(cpus: Iterable[int], root: Path) -> int:
    topology = root / "sys/devices/system/cpu"
    return len({tuple(_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and all above it, for cgroup v2 (no controller named) and v1."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / group


def _words(path: Path) -> list[str]:
    return read_system_file(path).split()


def read_system_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
