import hashlib
import os
import shutil

import pytest

from bonsaiq.models.digest import weights_digest
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.paths import SAPLING

SHA256 = hashlib.sha256(SAPLING.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def change_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_file_is_read_again_only_when_its_size_or_time_changes(tmp_path):
    path = shutil.copyfile(SAPLING, tmp_path / "m.gguf")
    model, written_ns = load_model(str(path)), path.stat().st_mtime_ns
    assert weights_digest(model) == SHA256
    change_last_byte(path)
    os.utime(path, ns=(0, written_ns))
    assert weights_digest(model) == SHA256
    os.utime(path, ns=(0, written_ns + 10**9))
    assert weights_digest(model) == hashlib.sha256(path.read_bytes()).hexdigest() != SHA256


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file, where a folder is wanted")
    assert weights_digest(load_model(str(SAPLING))) == SHA256


def test_a_damaged_entry_is_replaced(cache):
    model = load_model(str(SAPLING))
    weights_digest(model)
    [entry] = (cache / "bonsaiq/digests").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + b"\xff")
    assert weights_digest(model) == SHA256
    assert entry.read_text().endswith(SHA256)


def test_every_shard_counts_and_the_place_does_not(tmp_path):
    folders = [random_models.write_random_folder(tmp_path / name, random_models.llama(1), shards=2) for name in "abc"]
    models = [load_model(str(folder)) for folder in folders]
    change_last_byte(models[2].files[1])
    assert weights_digest(models[0]) == weights_digest(models[1]) != weights_digest(models[2])
