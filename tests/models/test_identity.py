import hashlib
import os
import shutil
from dataclasses import dataclass, replace

import pytest

from bonsaiq.models.architecture import Norm
from bonsaiq.models.files import ModelFile
from bonsaiq.models.identity import PIECE_BYTES, format1_weights, model_digest, weights_digest
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.paths import DATA, SAPLING

# Pinned, since workers of different versions must agree on it.
DIGEST = "b74f18f7bfd35ebb5dd98820f224c9ff6f323f22a2521081575475d2a49e5175"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def change_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("file", "digest"),
    [
        ("sapling/sapling-PQ2_0-mtp.gguf", "e640114fb647d46d"),
        ("checkpoints/llama3", "49ef3f2b7f714137"),
        ("checkpoints/qwen3", "72aea4eb444d65c3"),
        ("checkpoints/qwen35", "088bcb82d3462e3e"),
    ],
)
def test_a_models_digest_is_pinned(file, digest):
    assert model_digest(load_model(str(DATA / file)))[:16] == digest


def test_a_new_field_counts_only_where_it_is_used():
    @dataclass(frozen=True)
    class LaterNorm(Norm):
        centred: bool = False

    model = load_model(str(SAPLING))
    plain, centred = (
        replace(model, architecture=replace(model.architecture, output_norm=LaterNorm(1e-6, centred=flag)))
        for flag in (False, True)
    )
    assert model_digest(model) == model_digest(plain) != model_digest(centred)


def test_every_setting_that_changes_a_reply_changes_the_digest():
    changes = [{}, {"rope_base": 2e4}, {"rope_adjacent": True}, {"norm_epsilon": 1e-5}, {"score_scale": 0.1}]
    changes += [{name: 0.5} for name in ("residual_scale", "embedding_scale", "logit_scale")]
    changes += [{"recurrent_layers": (False, True, True, True)}, {"heads": 2, "head_size": 64}]
    model = load_model(str(SAPLING))
    digests = {model_digest(replace(model, architecture=random_models.qwen35(**change))) for change in changes}
    assert len(digests) == len(changes)


# SHA-256 of the text that the last release to write format 1 made for each model.
FORMAT_1 = {
    "sapling/sapling-PQ2_0-mtp.gguf": "fdba872073b38fd5",
    "checkpoints/llama2": "be9fe5f0c5652ddd",
    "checkpoints/llama2.gguf": "031380e7d9369e7d",
    "checkpoints/llama3": "a3846ad336a859fd",
    "checkpoints/llama3.gguf": "84783beb7c09c950",
    "checkpoints/qwen2": "15c10452e6336022",
    "checkpoints/qwen2.gguf": "782629b373453186",
    "checkpoints/qwen3": "b5fa12105d2ef091",
    "checkpoints/qwen3.gguf": "d734ef9ccc9ddc53",
    "checkpoints/qwen35": "61be719fa2a6f54c",
    "checkpoints/qwen35.gguf": "68e76a20d851d11b",
}


@pytest.mark.parametrize("file", FORMAT_1)
def test_the_name_that_format_1_gave_a_model(file):
    text = format1_weights(load_model(str(DATA / file)))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == FORMAT_1[file]


def test_a_file_is_hashed_once(monkeypatch):
    first, second = load_model(str(SAPLING)), load_model(str(SAPLING))
    assert weights_digest(first) == DIGEST
    monkeypatch.delattr(ModelFile, "read")
    assert weights_digest(second) == DIGEST


def test_another_file_of_the_same_size_and_time_has_its_own_digest(tmp_path):
    path, other = (shutil.copyfile(SAPLING, tmp_path / name) for name in ("m.gguf", "other"))
    assert weights_digest(load_model(str(path))) == DIGEST
    change_last_byte(other)
    shutil.copystat(path, other)
    other.replace(path)
    assert weights_digest(load_model(str(path))) != DIGEST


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
        digests.add(weights_digest(replace(model, files=(ModelFile(path),))))
    assert len(digests) == 4


def test_every_shard_counts_and_the_place_does_not(tmp_path):
    folders = [random_models.write_random_folder(tmp_path / name, random_models.llama(1), shards=2) for name in "abc"]
    change_last_byte(folders[2] / "model-00002-of-00002.safetensors")
    models = [load_model(str(folder)) for folder in folders]
    assert weights_digest(models[0]) == weights_digest(models[1]) != weights_digest(models[2])
