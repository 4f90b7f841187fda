"""The machine's NUMA nodes, and tying a process to one."""

import ctypes
import logging
import os
import platform
import re
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from bonsaiq.worker.model.machine import physical_cores, read_system_file

log = logging.getLogger(__name__)

# The C library has no wrapper for it, and libnuma is often not installed.
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]
    cores: int
    memory_bytes: int


def usable_nodes(root: Path = Path("/")) -> list[Node]:
    """The nodes with CPUs that this process may run on, less whatever its affinity and its cpuset forbid."""
    status = read_system_file(root / "proc/self/status")
    allowed = {name: _numbers(found) for name, found in re.findall(r"(?m)^(Cpus|Mems)_allowed_list:(.*)", status)}
    nodes = []
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        number = int(folder.name.removeprefix("node"))
        cpus = _numbers(read_system_file(folder / "cpulist"))
        if cpus := cpus & allowed.get("Cpus", cpus):
            total = re.search(r"MemTotal:\s*(\d+) kB", read_system_file(folder / "meminfo"))
            memory_bytes = int(total[1]) * 1024 if total and number in allowed.get("Mems", [number]) else 0
            nodes.append(Node(number, frozenset(cpus), physical_cores(cpus, root), memory_bytes))
    return sorted(nodes)


def _numbers(text: str) -> Set[int]:
    """From the kernel's form, such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def pin(number: int) -> None:
    """Holds for the calling thread and those that it starts from now on."""
    node = next((node for node in usable_nodes() if node.number == number), None)
    if node is None:
        log.warning("This worker is not pinned, since it may no longer use NUMA node %d", number)
        return
    os.sched_setaffinity(0, node.cpus)
    # Without this, a node that is full of cached files gives out another node's pages rather than drop those.
    words = (ctypes.c_ulong * (number // 64 + 1))()
    words[-1] = 1 << number % 64
    call, bits = _SET_MEMPOLICY.get(platform.machine()), ctypes.c_ulong(64 * len(words) + 1)
    if call is None or ctypes.CDLL(None).syscall(ctypes.c_long(call), ctypes.c_long(_MPOL_BIND), words, bits):
        log.info("Memory cannot be bound to NUMA node %d here, so it is local only while that has free pages", number)
