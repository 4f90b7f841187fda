"""The store on names and bytes alone: what goes first, what a look-up costs, and writers that meet."""

import os
import random
import time
from collections import deque
from concurrent.futures import wait
from contextlib import closing

import pytest

from bonsaiq.worker.cache.store.addresses import FORMAT, PAGE, Chain
from bonsaiq.worker.cache.store.eviction import OVERHEAD_BYTES, judge
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder, Listed, Objects
from bonsaiq.worker.cache.store.store import Store
from tests.support.redis_server import wait_until
from tests.worker.cache.store.workers import files

NOW, HOUR, DAY, MB = 1e9, 3600, 86_400, 10**6


def chain(*runs):
    """Of runs of one token each, given as (token, count)."""
    return Chain(bytes(32), "tenant", [token for token, count in runs for _ in range(count)])


def stored(sequence, pages, *, age=HOUR, value=20, uses=1, state=True):
    end = sequence.address(64 * pages)
    objects = [(sequence.address(64 * page).path(PAGE), MB) for page in range(1, pages + 1)]
    objects += [(end.path(f"state-{part}-2"), MB) for part in (1, 2) if state]
    objects += [(end.path(f"use-{slot}-{value}"), 0) for slot in range(uses)]
    return {path: Listed(path, size, NOW - age) for path, size in objects}


def kept(listing, size=10**12, ttl_s=7 * DAY):
    return set(listing) - set(judge(listing.values(), NOW, ttl_s, size).doomed)


@pytest.mark.parametrize(
    "better", [{"value": 22}, {"uses": 3}, {"age": HOUR / 2}, {"age": 5, "value": 1, "uses": 0}], ids=str
)
def test_the_dearer_the_more_used_the_newer_and_the_unfinished_stay(better):
    good, plain = stored(chain((1, 999)), 4, **better), stored(chain((2, 999)), 4)
    assert kept(good | plain, 6.5 * MB) == kept(plain | good, 6.5 * MB) == set(good)


def test_a_state_on_the_way_goes_before_the_pages_under_it():
    sequence = chain((1, 999))
    whole = stored(sequence, 8)
    assert kept(stored(sequence, 4, value=17) | whole, 10.5 * MB) == set(whole)


@pytest.mark.parametrize("seed", range(5))
def test_nothing_stays_without_what_it_rests_on(seed):
    rng, listing, needs = random.Random(seed), {}, {}
    for _ in range(30):
        sequence, pages = chain(*((rng.randrange(2), 64) for _ in range(8))), rng.randint(1, 8)
        options = {
            "age": rng.choice([5, HOUR, 3 * DAY, 9 * DAY]),
            "uses": rng.randint(0, 3),
            "value": rng.randint(15, 20),
        }
        objects = stored(sequence, pages, **options)
        listing |= objects
        paths = list(objects)
        needs |= {path: set(paths[: min(index, pages)]) for index, path in enumerate(paths)}
    for size in range(0, 150 * MB, 7 * MB):
        left = kept(listing, size)
        assert all(needs[path] <= left for path in left)
        assert sum(listing[path].size + OVERHEAD_BYTES for path in left) <= size


def test_age_counts_from_the_last_use_of_anything_that_rests_on_a_page():
    sequence = chain((1, 999))
    old, used = stored(sequence, 6, age=8 * DAY, state=False), stored(sequence, 3, state=False)
    use = {path: listed for path, listed in used.items() if "use" in path}
    assert kept(old | use) == set(used)


def test_a_killed_writers_files_go_and_a_users_own_stay(tmp_path):
    sequence, root = chain((1, 999)), tmp_path / FORMAT
    page, half, staged, live = (
        sequence.address(64).path(PAGE),
        sequence.address(64).path("state-1-2"),
        sequence.address(128).path("kv#1"),
        sequence.address(192).path("kv#1"),
    )
    for name in (page, half, staged, live, "notes.txt", "notes#1"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")
        if name != live:
            os.utime(root / name, (time.time() - 100,) * 2)
    with closing(Store(Folder(tmp_path), "", Health(), size=MB, ttl_s=DAY)) as store:
        wait_until(lambda: store.quota.swept_at > 0)
    assert set(files(root)) == {root / name for name in (page, live, "notes.txt", "notes#1")}
    assert not (root / staged).parent.parent.exists()


def test_an_idle_store_ages_out(tmp_path):
    with closing(Store(Folder(tmp_path), "", Health(), size=MB, ttl_s=0.2)) as store:
        assert store.write(chain((1, 64)).address(64), deque([(PAGE, b"page")])).result()
        wait_until(lambda: not os.listdir(tmp_path / FORMAT))  # noqa: PTH208


def test_two_workers_write_the_same_entries_and_keep_to_the_size(tmp_path):
    size, data = 4 * MB, bytes(100_000)
    with (
        closing(Store(Folder(tmp_path), "", Health(), size=size, ttl_s=DAY)) as one,
        closing(Store(Folder(tmp_path), "", Health(), size=size, ttl_s=DAY)) as two,
    ):
        for token in range(80):
            address = chain((token, 64)).address(64)
            wait([store.write(address, deque([(PAGE, data)])) for store in (one, two, one, two)])
            assert sum(listed.size + OVERHEAD_BYTES for listed in Folder(tmp_path).everything()) <= size
        assert one.read(chain((80, 64)).address(64), PAGE, len(data), PAGE).result() == b""
        assert one.write(address, deque([(PAGE, data)])).result()
        assert two.read(address, PAGE, len(data), PAGE).result() == data
        assert not one.health.failing and not two.health.faults and not files(tmp_path, "*#*")


class Counting(Objects):
    kind = "memory"

    def __init__(self, paths):
        self.paths, self.work = set(paths), []

    def has(self, path):
        self.work.append(path)
        return path in self.paths

    def subfolders(self, folder):
        names = {path.split("/")[1] for path in self.paths if path.startswith(folder)}
        self.work += [folder, *names]
        return names

    def everything(self):
        return []


def test_a_look_up_costs_the_same_among_1000_and_10000_entries_that_share_its_start():
    costs = []
    for count in (1000, 10_000):
        paths = list(stored(chain((0, 128)), 2))
        paths += [chain((0, 128), (token, 63)).address(129 + token % 63).path("state-2-2") for token in range(1, count)]
        objects = Counting(paths)
        with closing(Store(objects, "", Health(), size=MB, ttl_s=DAY)) as store:
            found = [
                store.find(chain((0, 128), (token, 4000)), "state-2-2", 0, 0, 4000).result() for token in (70, 10**5)
            ]
        assert [each.position for each in found] == [136, 128]
        costs.append(len(objects.work))
    assert costs[0] == costs[1] < 300
