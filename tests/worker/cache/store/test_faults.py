"""Whatever is wrong with a store, a reply is a cold run's. Each fault gives one line and a count."""

import contextlib
import errno
import os
import shutil
import threading
from collections import Counter, deque

import pytest

from bonsaiq.worker.cache.store import fetch, health, objects
from bonsaiq.worker.cache.store.addresses import PAGE, Chain, root_hash
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from tests.support.redis_server import wait_until
from tests.worker.cache.store.workers import chat, computed, files, request, worker


class Meddled(Folder):
    """Calls `before(call, path)` ahead of each call."""

    def __init__(self, parent, before):
        super().__init__(parent)
        self.before = before

    def has(self, path):
        self.before("has", path)
        return super().has(path)

    def get(self, path, size):
        self.before("get", path)
        return super().get(path, size)

    def put(self, path, data):
        self.before("put", path)
        super().put(path, data)


def warnings(caplog):
    return [
        record.getMessage() for record in caplog.records if record.levelname == "WARNING" and "store" in record.name
    ]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "truncated": lambda data, _: data[: len(data) // 2],
    "empty": lambda *_: b"",
    "longer": lambda data, _: data + b"\0",
    "altered": lambda data, _: flip(data, len(data) // 2),
    "another's": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_objects_are_computed_again_and_replaced(loaded, tmp_path, caplog, damage):
    prompt = chat(loaded, 300)
    computed(loaded, tmp_path, prompt)
    paths = files(tmp_path, "*.state-*" if loaded.plan.recurrent and damage != "empty" else "*.kv")
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(DAMAGE[damage](contents[index], contents[index - 1]))
    with worker(loaded, tmp_path) as driver:
        assert driver.computed(prompt) == len(prompt)
        assert set(driver.health.faults) == {"damaged"} and not driver.health.failing
    assert len(warnings(caplog)) == 1
    assert computed(loaded, tmp_path, prompt) <= 16


def test_a_slow_read_of_a_damaged_object_spares_the_one_that_replaced_it(tmp_path):
    fetched, replaced = threading.Event(), threading.Event()

    class Slow(Folder):
        def get(self, path, size):
            data = super().get(path, size)
            fetched.set()
            replaced.wait(60)
            return data

    folder, address = Slow(tmp_path), Chain(root_hash("secret", "model"), "tenant", list(range(64))).address(64)
    folder.put(address.path(PAGE), b"damaged")
    with contextlib.closing(Store(folder, "secret", health.Health(), size=10**9, ttl_s=3600)) as store:
        slow = store.read(address, PAGE, 4, PAGE)
        assert fetched.wait(60) and store.write(address, deque([(PAGE, b"good")])).result()
        replaced.set()
        assert slow.result() == b""
        assert store.read(address, PAGE, 4, PAGE).result() == b"good"


def test_an_object_that_vanishes_during_a_fetch_leaves_the_entry_before_it(loaded, tmp_path, caplog):
    prompt = chat(loaded, 1100)
    computed(loaded, tmp_path, prompt)
    root = root_hash("secret", f"model {loaded.plan.sizes.page_bytes} {loaded.plan.sizes.state_bytes}")
    doomed = Chain(root, "tenant", prompt).address(14 * 64).path("kv")

    def vanish(call, path):
        if (call, path) == ("get", doomed):
            (tmp_path / "prompts-v1" / path).unlink()

    with worker(loaded, Meddled(tmp_path, vanish)) as driver:
        assert len(prompt) - driver.computed(prompt) == (768 if loaded.plan.recurrent else 13 * 64)
        assert driver.health.faults == {"missing": 1}
    assert len(warnings(caplog)) == 1
    assert computed(loaded, tmp_path, prompt) <= 16


def test_a_state_that_fails_halfway_leaves_no_trace_in_the_one_from_memory(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("bonsaiq.worker.cache.store.layout._PART_BYTES", 1)
    short, long = chat(loaded, 200), chat(loaded, 200, "Tell a story. " * 30)
    computed(loaded, tmp_path, long)
    with worker(loaded, tmp_path) as driver:
        driver.computed(short)
        for path in files(tmp_path, "*.state-2-*"):
            path.write_bytes(b"")
        assert driver.computed(long) <= len(long) - 200
        assert bool(driver.health.faults) == loaded.plan.recurrent


@pytest.mark.parametrize(
    ("code", "fault"), [(errno.ENOSPC, "full"), (errno.EROFS, "refused"), (errno.EIO, "unavailable")]
)
def test_a_store_that_takes_no_writes_is_still_read_and_is_used_again_once_it_does(
    loaded, tmp_path, caplog, monkeypatch, code, fault
):
    old, new = chat(loaded, 200), chat(loaded, 200, seed=1)
    computed(loaded, tmp_path, old)
    before = files(tmp_path)

    def refuse(call, _):
        if call == "put":
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(health, "REST_S", 0)
    folder = Meddled(tmp_path, refuse)
    with worker(loaded, folder) as driver:
        assert driver.computed(new) == len(new) and driver.computed(old) <= 16
        assert driver.health.failing == {"write": fault} and files(tmp_path) == before
        folder.before = lambda *_: None
        driver.computed(new)
        assert not driver.health.failing
    assert len(warnings(caplog)) == 1
    assert computed(loaded, tmp_path, new) <= 16


def test_a_store_stops_short_of_filling_its_disk(loaded, tmp_path, monkeypatch):
    def used():
        return sum(size for _, size, _ in Folder(tmp_path).everything())

    room, usage = 6 * (loaded.plan.sizes.state_bytes + 6 * loaded.plan.sizes.page_bytes), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(objects.shutil, "disk_usage", lambda _: usage._replace(total=10**8, free=10**7 + room - used()))
    with worker(loaded, tmp_path) as driver:
        for seed in range(8):
            driver.computed(chat(loaded, 300, seed=seed))
            assert used() <= room + 2 * driver.runner.cache.store.link.layout.size(1)  # each writer's last object
        assert driver.health.totals["evicted_bytes"] and not driver.health.failing
        room = -(10**7)
        driver.computed(chat(loaded, 300, seed=9))
        assert driver.health.failing == {"write": "full"} and not files(tmp_path)


@pytest.mark.parametrize("hangs_in", ["has", "get", "put"])
def test_a_store_that_hangs_holds_up_no_neighbour_and_takes_bounded_memory(
    loaded, tmp_path, caplog, monkeypatch, hangs_in
):
    prompt = chat(loaded, 1000)
    if hangs_in != "put":
        computed(loaded, tmp_path, prompt)
    released = threading.Event()
    with worker(loaded, Meddled(tmp_path, lambda call, _: call == hangs_in and released.wait(60))) as driver:
        link = driver.runner.cache.store.link
        link.window_bytes = 2 * link.layout.page_bytes
        log, neighbour = driver.start("a", request(prompt)), driver.start("b", request(prompt[:20]))
        driver.finish(neighbour)
        assert hangs_in == "put" or not log
        assert link.reading_bytes + link.writing_bytes <= link.layout.size(4)
        monkeypatch.setattr(fetch, "PATIENCE_S", 60 if hangs_in == "put" else 0)
        driver.finish(log)
        assert link.writing_bytes <= link.layout.size(2)
        assert log.reply == driver.run(request(prompt, cache_prompt=False)).reply
        assert driver.health.faults == Counter(slow=hangs_in != "put")
        released.set()
        assert driver.runner.write_out(60)
    assert len(warnings(caplog)) == (hangs_in != "put")
    monkeypatch.setattr(fetch, "PATIENCE_S", 60)
    assert computed(loaded, tmp_path, prompt) <= 16


def test_a_job_that_is_cancelled_during_its_fetch_gives_everything_back(loaded, tmp_path):
    prompt, released, gets = chat(loaded, 500), threading.Event(), []
    computed(loaded, tmp_path, prompt)

    def stall(call, path):
        if call == "get" and (gets.append(path) or len(gets) > 4):
            released.wait(60)

    with worker(loaded, Meddled(tmp_path, stall)) as driver:
        driver.start("job", request(prompt))
        wait_until(lambda: driver.step() or len(gets) == 8)
        driver.runner.release("job")
        released.set()
        assert driver.runner.cache.tier.pages.free == loaded.plan.pages
        assert driver.computed(prompt) <= 16


def test_a_hit_that_would_take_longer_to_read_is_computed(loaded, tmp_path, monkeypatch):
    prompt = chat(loaded, 300)
    computed(loaded, tmp_path, prompt)
    with worker(loaded, tmp_path) as driver:
        monkeypatch.setattr(driver.store, "read_s", lambda size: 100)
        assert driver.computed(prompt) == len(prompt) and not driver.health.totals["read_bytes"]
    with worker(loaded, tmp_path) as driver:
        monkeypatch.setattr(driver.store, "read_s", lambda size: 100)
        driver.runner.cache.store.link.token_s = 1
        assert driver.computed(prompt) <= 16 and driver.health.totals["saved_s"] > 200


def test_the_folder_may_be_deleted_under_a_worker(loaded, tmp_path):
    prompt = chat(loaded, 200)
    with worker(loaded, tmp_path / "store") as driver:
        driver.computed(chat(loaded, 200, seed=1))
        shutil.rmtree(tmp_path / "store")
        driver.computed(prompt)
        assert not driver.health.failing
    assert (tmp_path / "store/prompts-v1").stat().st_mode & 0o077 == 0
    assert computed(loaded, tmp_path / "store", prompt) <= 16
