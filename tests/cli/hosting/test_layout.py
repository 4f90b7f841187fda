"""Contexts for models that share a machine, and workers for its NUMA nodes, on /sys trees of real machines."""

import json
import re
import subprocess
import sys

import pytest

from bonsaiq.cli.hosting.layout import Place, Want, lay_out
from bonsaiq.cli.hosting.survey import Size
from bonsaiq.worker.model.numa import usable_nodes
from tests.support.paths import DATA

GB = 10**9
MACHINES = json.loads((DATA / "numa_machines.json").read_text())


def model(*gigabytes, **settings):
    sizes = zip((32768, 16384, 8192), gigabytes, strict=False)
    return Want([Size(context=context, memory_bytes=size * GB) for context, size in sizes], **settings)


@pytest.mark.parametrize(
    ("models", "capacity", "gigabytes"),
    [
        ([model(16, 12, 10), model(1)], 17, [16, 1]),
        ([model(16, 12, 10), model(1)], 16, [12, 1]),
        ([model(16, 12, 10), model(16, 12, 10), model(1)], 21, [10, 10, 1]),
        # The two large ones take turns whatever their context, but each leaves room for the small one.
        ([model(16, 12, 10), model(16, 12, 10), model(1)], 16, [12, 12, 1]),
        ([model(16, 12, 10), model(16, 12, 10)], 19, [16, 16]),
        ([model(8, 6, 5, workers=2), model(1)], 16, [12, 1]),
    ],
)
def test_a_context_shrinks_only_if_that_keeps_more_models_together(models, capacity, gigabytes):
    assert [share.memory_bytes // GB for share in lay_out(models, capacity * GB)] == gigabytes


def nodes_of(root, machine, status=""):
    files = {"proc/self/status": status}
    for number, (cpus, kilobytes) in MACHINES[machine]["nodes"].items():
        files[f"sys/devices/system/node/node{number}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{number}/meminfo"] = f"\nNode {number} MemTotal:       {kilobytes} kB"
    for siblings in MACHINES[machine]["siblings"]:
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", siblings):
            for cpu in range(int(first), int(last or first) + 1):
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return usable_nodes(root)


def places(nodes, *models, cores=None, capacity=None):
    capacity_bytes = capacity * GB if capacity else sum(node.memory_bytes for node in nodes)
    shares = lay_out(models, capacity_bytes, nodes, cores or sum(node.cores for node in nodes))
    return [list(share.places) for share in shares]


@pytest.mark.parametrize(
    ("machine", "numbers", "threads"),
    [
        ("xeon-2-nodes", [0, 1], 8),
        ("xeon-4-nodes", [0, 1, 2, 3], 10),
        ("arm-4-nodes", [0, 1, 2, 3], 32),
        ("opteron-sparse-numbers", [0, 1, 2, 33, 34, 45, 72, 73], 6),
        ("opteron-shared-cores", range(8), 4),
        ("overlapping-nodes", [None], None),
        ("node-0-offline", [None], None),
    ],
)
def test_each_node_gets_a_worker_with_a_thread_for_each_of_its_cores(tmp_path, machine, numbers, threads):
    assert places(nodes_of(tmp_path, machine), model(1)) == [[Place(number, threads) for number in numbers]]


def test_nodes_without_cpus_get_none(tmp_path):
    [found] = places(nodes_of(tmp_path, "power-with-gpu-nodes"), model(16))
    assert [place.node for place in found] == [0, 8]


def test_workers_spread_only_where_that_costs_nothing(tmp_path):
    nodes, anywhere = nodes_of(tmp_path, "xeon-2-nodes"), [Place()]  # 17 GB and 8 cores each
    both = [Place(0, 8), Place(1, 8)]
    assert places(nodes, model(14), model(1)) == [both, both]
    assert places(nodes, model(16, 12, 10)) == [anywhere], "a node would hold only a smaller context"
    assert places(nodes, model(14), model(2)) == [anywhere, anywhere]
    assert places(nodes, model(14), capacity=20) == [anywhere], "the container's memory holds one copy"
    assert places(nodes, model(1), cores=8) == [anywhere], "the container's CPU quota is one node's worth"
    assert places(nodes, model(1), cores=12) == [[Place(0, 6), Place(1, 6)]]


def test_flags_are_obeyed(tmp_path):
    nodes = nodes_of(tmp_path, "xeon-2-nodes")
    assert places(nodes, model(1, workers=1)) == places(nodes, model(1, threads=16)) == [[Place()]]
    assert places(nodes, model(1, workers=3)) == [[Place()] * 3]
    assert places(nodes, model(1, workers=4)) == [[Place(0, 4), Place(1, 4)] * 2]
    assert places(nodes, model(1, threads=2)) == [[Place(0, 2), Place(1, 2)]]


@pytest.mark.parametrize(
    ("cpus", "mems", "expected"),
    [
        ("0-3,8-11", "0-1", [Place(0, 4), Place(1, 4)]),
        ("8-15", "0-1", [Place()]),
        ("0-8", "0-1", [Place()]),
        ("0-15", "1", [Place()]),
    ],
)
def test_a_cpuset_is_obeyed(tmp_path, cpus, mems, expected):
    nodes = nodes_of(tmp_path, "xeon-2-nodes", f"Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}")
    assert places(nodes, model(1), capacity=30) == [expected]


PINNED = """
import logging, os, threading
from bonsaiq.worker.model.numa import pin, usable_nodes
logging.basicConfig(level="INFO")
node = usable_nodes()[-1]
pin(node.number)
assert os.sched_getaffinity(0) == node.cpus
threading.Thread(target=lambda: print(open("/proc/thread-self/numa_maps").readline())).start()
"""


@pytest.mark.skipif(not usable_nodes(), reason="this system shows no NUMA node")
def test_the_kernel_binds_a_pinned_workers_threads():
    done = subprocess.run([sys.executable, "-c", PINNED], capture_output=True, text=True, check=True)
    if "cannot be bound" in done.stderr:
        pytest.skip("this container forbids set_mempolicy")
    assert f" bind:{usable_nodes()[-1].number} " in done.stdout
