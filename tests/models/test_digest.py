import os
import shutil
from dataclasses import replace

import pytest

from bonsaiq.models.digest import PIECE_BYTES, weights_digest
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.paths import SAPLING

# Pinned, since workers of different versions must agree on it.
DIGEST = "b74f18f7bfd35ebb5dd98820f224c9ff6f323f22a2521081575475d2a49e5175"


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
    assert weights_digest(model) == DIGEST
    change_last_byte(path)
    os.utime(path, ns=(0, written_ns))
    assert weights_digest(model) == DIGEST
    os.utime(path, ns=(0, written_ns + 10**9))
    assert weights_digest(model) != DIGEST


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file, where a folder is wanted")
    assert weights_digest(load_model(str(SAPLING))) == DIGEST


def test_a_damaged_entry_is_replaced(cache):
    model = load_model(str(SAPLING))
    weights_digest(model)
    [entry] = (cache / "bonsaiq/digests").iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(sound[:-9] + b"\xff")
    assert weights_digest(model) == DIGEST
    assert entry.read_bytes() == sound


def test_every_piece_of_a_large_file_counts(tmp_path):
    model, digests = load_model(str(SAPLING)), set()
    for offset in (0, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES):
        path = tmp_path / str(offset)
        with path.open("wb") as file:
            file.truncate(2 * PIECE_BYTES + 1)
            os.pwrite(file.fileno(), b"x", offset)
        digests.add(weights_digest(replace(model, files=(path,))))
    assert len(digests) == 4


def test_every_shard_counts_and_the_place_does_not(tmp_path):
    folders = [random_models.write_random_folder(tmp_path / name, random_models.llama(1), shards=2) for name in "abc"]
    models = [load_model(str(folder)) for folder in folders]
    change_last_byte(models[2].files[1])
    assert weights_digest(models[0]) == weights_digest(models[1]) != weights_digest(models[2])
