"""A model's files are replaced, rewritten or cut while it is being loaded."""

import os
import shutil

import numpy as np
import pytest

from bench.accuracy import our_logits
from bonsaiq.models import cards
from bonsaiq.models.files import ModelFile
from bonsaiq.models.identity import model_digest
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support import random_models

CHANGED = "it was cut short or changed while it was being read"


@pytest.fixture(params=["gguf", "folder"])
def model_and_file(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "gguf":
        spec = path = random_models.write_random_gguf(tmp_path / "m.gguf", random_models.llama(), "Q8_0")
    else:
        spec = random_models.write_random_folder(tmp_path / "m", random_models.llama(), shards=2)
        path = spec / "model-00002-of-00002.safetensors"
    os.utime(path, (1e9, 1e9))  # so that a write moves the time, however coarse the clock is
    return str(spec), path


def logits(model):
    return our_logits(model, [1, 2, 3], "f16", threads=1)


def other_weights(path):
    return path.read_bytes()[:-20000].ljust(path.stat().st_size, b"\0")


def replace_by_renaming(path):
    path.with_name("new").write_bytes(other_weights(path))
    path.with_name("new").replace(path)


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut by a byte": lambda path: os.truncate(path, path.stat().st_size - 1),
    "overwritten": lambda path: path.write_bytes(other_weights(path)),
}


def test_a_file_replaced_by_renaming_is_served_and_hashed_as_it_was(model_and_file, tmp_path):
    spec, path = model_and_file
    model, undisturbed = load_model(spec), load_model(spec)
    old_logits, old_digest = logits(undisturbed), model_digest(undisturbed)
    shutil.rmtree(tmp_path / "cache")
    replace_by_renaming(path)
    assert np.array_equal(logits(model), old_logits) and model_digest(model) == old_digest
    new = load_model(spec)
    assert not np.array_equal(logits(new), old_logits) and model_digest(new) != old_digest


@pytest.mark.parametrize("use", [logits, model_digest])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_changed_in_place_is_refused_by_name(model_and_file, change, use):
    spec, path = model_and_file
    model = load_model(spec)
    CHANGES[change](path)
    with pytest.raises(ModelError, match=f"{path.name}: {CHANGED}"):
        use(model)


def test_a_file_cut_while_its_header_is_read(model_and_file, monkeypatch, refusal):
    spec, path = model_and_file
    read = ModelFile.read

    def read_and_cut(file, *extent):
        data = read(file, *extent)
        if file.path == path:
            os.truncate(path, 100)
        return data

    monkeypatch.setattr(ModelFile, "read", read_and_cut)
    assert CHANGED in refusal(spec)


def test_a_file_replaced_before_the_whole_description_is_read(model_and_file, monkeypatch, refusal):
    spec, path = model_and_file
    monkeypatch.setattr(cards, "end_tokens", lambda *_: replace_by_renaming(path) or ())
    assert CHANGED in refusal(spec)


def test_a_folder_swapped_between_its_config_and_its_weights(tmp_path, monkeypatch, refusal):
    for name, base in (("old", 1e4), ("new", 1e6)):
        random_models.write_random_folder(tmp_path / name, random_models.llama(1, rope_base=base))
    current, read = tmp_path / "current", ModelFile.read
    current.symlink_to("old")

    def read_and_swap(file, *extent):
        current.unlink()
        current.symlink_to("new")
        return read(file, *extent)

    monkeypatch.setattr(ModelFile, "read", read_and_swap)
    assert CHANGED in refusal(current)


def test_dropping_a_model_closes_its_files(model_and_file):
    spec, _ = model_and_file
    model = load_model(spec)
    descriptor = model.files[0]._descriptor
    del model
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
