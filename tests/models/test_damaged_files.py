import os
import random
import struct
import tracemalloc

import pytest

from bonsaiq.models.gguf.file import read_gguf
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support import random_models
from tests.support.paths import DATA, SAPLING, SAPLING_FILES


def header(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def tensor(name, shape, offset):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)


BAD_FILES = {
    "it is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7206168928\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "not a GGUF file": b"PK\x03\x04" + bytes(64),
    "truncated": b"GG",
    "GGUF version 1": b"GGUF\x01\0\0\0",
    "big-endian": b"GGUF\0\0\0\x03",
    "general.architecture is missing": header(),
    "tensors, and the limit": header(tensors=2**63),
    "keys, and the limit": header(keys=2**40),
    "a length in it passes the limit": header(keys=1) + struct.pack("<Q", 2**64 - 1),
    "strings, and the limit": header(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**32),
    "passes the limit of 128 MiB": header(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 10, 2**61),
    "value of type 9": header(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "key 'k' appears twice": header(keys=2) + (string(b"k") + struct.pack("<II", 4, 1)) * 2,
    "power of two": header(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 24),
    "dimensions for 't'": header(tensors=1) + string(b"t") + struct.pack("<I", 2**31),
    "needs 73,786,976,294,838,206,560": header(tensors=1) + tensor(b"t", (2**32, 2**32), 0) + bytes(64),
    "needs 18,446,744,073,709,551,680": header(tensors=1) + tensor(b"t", (8,), 2**64 - 32) + bytes(64),
    "overlaps another": header(tensors=2) + tensor(b"a", (16,), 0) + tensor(b"b", (8,), 32) + bytes(128),
    "tensor 'a' appears twice": header(tensors=2) + tensor(b"a", (8,), 0) + tensor(b"a", (8,), 32) + bytes(128),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files(tmp_path, refusal, cause):
    (tmp_path / "m.gguf").write_bytes(BAD_FILES[cause])
    assert cause in refusal(tmp_path / "m.gguf")


def test_what_is_no_file(tmp_path, refusal):
    assert "no such file or folder" in refusal(tmp_path / "absent.gguf")
    assert "no such file or folder" in refusal("models/absent.gguf")
    assert "the folder has no config.json; give one of its .gguf files" in refusal(DATA / "sapling")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "too long" in refusal(tmp_path / ("x" * 300))
    with pytest.raises(ModelError, match="no model is named"):
        load_model("")


@pytest.mark.parametrize("source", SAPLING_FILES, ids=lambda path: path.stem)
def test_a_download_cut_anywhere_is_called_truncated(tmp_path, refusal, source):
    path, data = tmp_path / "m.gguf", source.read_bytes()
    path.write_bytes(data)
    for size in [len(data) - 32, *range(len(data) - 33, 30000, -40009), *range(30000, 0, -997)]:
        os.truncate(path, size)
        assert "truncated" in refusal(path)


def test_a_wild_length_in_a_large_file_costs_little_memory(tmp_path, refusal):
    path = tmp_path / "m.gguf"
    path.write_bytes(header(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 4, 2**30))
    os.truncate(path, 7 << 30)
    tracemalloc.start()
    assert "header is damaged" in refusal(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1 << 20


def fuzz(spec, path, spots, values, rounds):
    """Overwrite a few bytes at a time. The model must be refused in one line, or lie wholly inside its file."""
    rng, original, refused = random.Random(0), path.read_bytes(), 0
    with path.open("r+b", buffering=0) as file:
        for _ in range(rounds):
            spot, value = rng.choice(spots), rng.choice([*values, rng.randbytes(1)])
            os.pwrite(file.fileno(), value, spot)
            try:
                for found in load_model(str(spec)).tensors.values():
                    assert found.offset + found.size_bytes <= found.path.stat().st_size
            except ModelError as error:
                assert str(error).isprintable()
                refused += 1
            os.pwrite(file.fileno(), original[spot : spot + len(value)], spot)
    assert refused > rounds // 2


@pytest.mark.parametrize("rounds", [400, pytest.param(4000, marks=pytest.mark.slow)])
def test_fuzzed_gguf_headers(tmp_path, rounds):
    path, data = tmp_path / "m.gguf", SAPLING.read_bytes()
    path.write_bytes(data)
    file = read_gguf(path)
    # Types, counts and offsets follow the names. The rest of a header is mostly vocabulary.
    ends = [data.rindex(string(name.encode())) + 8 + len(name) for name in (*file.metadata.values, *file.tensors)]
    spots = [*range(24), *(end + step for end in ends for step in range(0, 32, 4)), *range(0, file.data_offset, 101)]
    numbers = [struct.pack("<I", n) for n in (0, 1, 2, 6, 7, 8, 9, 42, 2**31, 2**32 - 1)]
    fuzz(path, path, spots, [*numbers, b"\xff" * 8, b"\n"], rounds)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_fuzzed_folders(tmp_path, name):
    random_models.write_random_folder(tmp_path, random_models.llama(1))
    data = (tmp_path / name).read_bytes()
    end = len(data) - 4 if name == "config.json" else int.from_bytes(data[:8], "little")
    fuzz(tmp_path, tmp_path / name, range(end), [b"0", b"9", b"-", b".", b"e9", b"[]", b"\\n"], 200)
