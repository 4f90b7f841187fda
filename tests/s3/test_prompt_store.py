"""Workers on machines of their own, with one bucket."""

import signal

import pytest

from bonsaiq.worker.cache.store.location import Bucket
from bonsaiq.worker.cache.store.objects import S3
from tests.fleet.harness import Fleet
from tests.fleet.test_prompt_store import LONG, complete, metrics_of, start_worker
from tests.support.redis_server import wait_until
from tests.support.s3_server import BUCKET, S3Server
from tests.support.service import Worker


@pytest.fixture(scope="module")
def server():
    with S3Server() as server:
        yield server


@pytest.fixture
def fleet(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    with Fleet("valkey") as fleet:
        yield fleet
        fleet.assert_clean_logs()


def machine(fleet, folder, prefix, *options):
    store = ("--cache-store", f"s3://{BUCKET}/{prefix}", "--cache-store-secret", "the fleet's")
    return start_worker(fleet, "--data-dir", folder, *store, *options)


def stop(worker):
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_what_one_machine_read_another_need_not_and_damage_costs_only_time(fleet, tmp_path):
    first = machine(fleet, tmp_path / "a", "a/b")
    cold, computed = complete(fleet, LONG)
    assert computed == len(LONG)
    stop(first)

    second = machine(fleet, tmp_path / "b", "a/b")
    assert complete(fleet, LONG) == (cold, 1)
    assert complete(fleet, LONG[:300], "other")[1] == 300
    assert metrics_of(second)["cache_hit_tokens_total store"] == len(LONG) - 1
    stop(second)
    assert not list(tmp_path.iterdir())

    objects = S3(Bucket(BUCKET, "a/b"))
    for path, size, _ in objects.everything():
        if path.endswith(".kv"):
            objects.put(path, bytes(size))
    third = machine(fleet, tmp_path / "c", "a/b")
    assert complete(fleet, LONG) == (cold, len(LONG))
    assert third.log.count("WARNING") == third.log.count("is damaged") == 1
    assert metrics_of(third)["store_faults_total damaged"] >= 1


def test_a_server_that_freezes_or_is_emptied_by_age_costs_only_time(fleet, server, tmp_path):
    worker = machine(fleet, tmp_path, "frozen", "--cache-store-ttl", 3)
    cold, _ = complete(fleet, LONG[:500])
    objects = S3(Bucket(BUCKET, "frozen"))
    wait_until(lambda: list(objects.everything()), "the entries", every_s=0.1)
    wait_until(lambda: not list(objects.everything()), "the entries to age out", every_s=0.3)
    server.freeze()
    try:
        assert complete(fleet, LONG[:500], "other") == (cold, 500)
    finally:
        server.thaw()
    assert worker.log.count("WARNING") == worker.log.count("store is slow") == 1
    assert metrics_of(worker)["store_failing"] == 1
    worker.wait_for_log("store works again")


@pytest.mark.parametrize(
    ("bucket", "secret_key", "cause"),
    [("other", "secret-key", "NoSuchBucket"), (BUCKET, "wrong", "SignatureDoesNotMatch")],
)
def test_a_wrong_bucket_or_key_is_one_line(fleet, bucket, secret_key, cause):
    keys = {"AWS_SECRET_ACCESS_KEY": secret_key}
    with Worker(fleet.redis.url, "--cache-store", f"s3://{bucket}", environment=keys) as worker:
        assert worker.wait() == 1
        assert worker.log.splitlines() == [f"bonsaiq: cannot use the prompt store s3://{bucket}: {cause}"]
