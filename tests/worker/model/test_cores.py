import contextlib
import subprocess
import sys

import pytest

from bonsaiq.worker.model.cores import CoreShare, divide
from tests.support.redis_server import wait_until


@pytest.mark.parametrize(
    ("cores", "wanted", "expected"),
    [
        (8, [8, 8], [4, 4]),
        (8, [8, 8, 8], [2, 3, 3]),
        (8, [8, 1], [7, 1]),
        (8, [2, 2], [2, 2]),
        (2, [2, 2, 2], [1, 1, 1]),
        (2, [8], [8]),
    ],
)
def test_busy_workers_get_equal_parts_and_leave_no_core_unused(cores, wanted, expected):
    shares = divide(cores, dict(zip("abc", wanted, strict=False)))
    assert [shares[name] for name in sorted(shares)] == expected


@pytest.fixture
def worker(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name):
            used = []
            share = CoreShare(tmp_path / "cores" / name, 8, 8, used.append)
            stack.callback(share.close)
            share.set_busy(True)
            return share, used

        yield start


def test_a_worker_gives_way_during_its_step_and_gets_its_cores_back(worker):
    _, first = worker("first")
    assert first[0] == 8
    share, second = worker("second")
    assert second[0] == 4
    wait_until(lambda: first[-1] == 4, "the first to give way")
    share.set_busy(False)
    wait_until(lambda: first[-1] == 8, "the first to take all")


def test_a_worker_that_is_killed_leaves_its_cores(worker, tmp_path):
    _, used = worker("first")
    code = (
        "import pathlib, sys; from bonsaiq.worker.model.cores import CoreShare;"
        "CoreShare(pathlib.Path(sys.argv[1]), 8, 3, int).set_busy(True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "cores/second"], stdin=subprocess.PIPE) as other:
        wait_until(lambda: used[-1] == 5, "the first to give way")
        other.kill()
    wait_until(lambda: used[-1] == 8, "the first to take all")


def test_without_a_folder_each_keeps_its_threads(worker, tmp_path):
    (tmp_path / "cores").touch()
    assert (worker("first")[1][0], worker("second")[1][0]) == (8, 8)
