"""A store's settings, and what is wrong with them at start."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.cache.store import objects
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.location import Bucket, parse_location, parse_size
from bonsaiq.worker.cache.store.opening import SECRET_FILE, open_store
from tests.support.redis_server import wait_until
from tests.support.s3_server import aws_variables


def opened(url, data_dir, secret="", health=None):
    store = open_store(url, data_dir, secret, health or Health(), size=2**20, ttl_s=60)
    if store:
        wait_until(lambda: store.quota.swept_at > 0 or store.health.failing)
        store.close()
    return store


@contextlib.contextmanager
def s3_that_answers(status, code, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error>\n<Code>{code}</Code>\n</Error>".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in aws_variables(f"http://127.0.0.1:{server.server_port}").items():
            monkeypatch.setenv(name, value)
        yield
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_aws_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


def test_locations_and_sizes():
    texts = ["None", "a/b", "file:///a", "S3://bucket/", "s3://a.b/c/d/"]
    assert list(map(parse_location, texts)) == [
        None,
        Path("a/b"),
        Path("/a"),
        Bucket("bucket", ""),
        Bucket("a.b", "c/d"),
    ]
    assert list(map(parse_size, ["20G", "1.5 gb", "2MiB", "2000000"])) == [2 * 10**10, 15 * 10**8, 2**21, 2 * 10**6]


@pytest.mark.parametrize(
    "text", ["", "s3://", "s3:/bucket", "s3://b c", "s3://ab/../c", "s3://k:s@ab", "gs://bucket", "a\nb"]
)
def test_a_bad_location_is_refused(text):
    with pytest.raises(ValueError, match="give a folder"):
        parse_location(text)


@pytest.mark.parametrize("text", ["", "20", "0", "-1G", "20X", "nan", "1e9", "9" * 400])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ValueError, match=r"give a size|smallest"):
        parse_size(text)


def test_workers_that_start_together_make_one_private_secret(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        secrets = {store.secret for store in pool.map(lambda _: opened(None, tmp_path), range(8))}
    assert secrets == {(tmp_path / SECRET_FILE).read_text()} and (tmp_path / SECRET_FILE).stat().st_mode & 0o077 == 0
    assert opened(None, tmp_path / "other").secret not in secrets
    assert opened(None, tmp_path, "given\r\n").secret == "given"
    assert opened("none", tmp_path / "unused") is None and not (tmp_path / "unused").exists()


def test_only_a_folder_that_was_asked_for_stops_a_worker(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(BonsaiqError, match="file is not a folder"):
        opened(str(file), tmp_path)
    health = Health()
    assert opened(None, file, health=health) is None and health.faults.total() == 1


@pytest.mark.parametrize(("kind", "size"), [("tmpfs", 500), ("ext4", 2**20)])
def test_a_folder_in_memory_takes_half_of_what_the_plan_leaves(tmp_path, monkeypatch, kind, size):
    device = tmp_path.stat().st_dev
    (tmp_path / "mounts").write_text(
        "20 1 999:1 / /run rw - tmpfs tmpfs rw\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / /data rw shared:1 - {kind} none rw\n"
    )
    monkeypatch.setattr(objects, "_MOUNTS", tmp_path / "mounts")
    store = opened(None, tmp_path)
    store.keep_within(1000)
    assert store.quota.size == size


def test_a_store_with_no_place_for_its_secret_names_the_flag(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(BonsaiqError, match=r"no --cache-store-secret is set, and .*prompts-v1.secret cannot"):
        opened(str(tmp_path), file)
    assert opened(str(tmp_path), file, "given").secret == "given"


@pytest.mark.parametrize(("status", "code"), [(404, "NoSuchBucket"), (403, "AccessDenied"), (301, "PermanentRedirect")])
def test_an_s3_that_says_no_stops_a_worker(tmp_path, monkeypatch, status, code):
    with (
        s3_that_answers(status, code, monkeypatch),
        pytest.raises(BonsaiqError, match=f"^[^\n]*({code}|region)[^\n]*$"),
    ):
        opened("s3://bucket", tmp_path)


@pytest.mark.parametrize("status", [503, 429])
def test_an_s3_that_is_overloaded_does_not(tmp_path, monkeypatch, status):
    with s3_that_answers(status, "SlowDown", monkeypatch):
        assert opened("s3://bucket", tmp_path).health.failing == {"sweep": "unavailable"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_ACCESS_KEY_ID", "key\n"),
        ("AWS_ENDPOINT_URL", "127.0.0.1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:x"),
    ],
)
def test_a_bad_variable_is_named(tmp_path, monkeypatch, name, value):
    with s3_that_answers(200, "", monkeypatch):
        monkeypatch.setenv(name, value)
        with pytest.raises(BonsaiqError, match=name):
            opened("s3://bucket", tmp_path)
