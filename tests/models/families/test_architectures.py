"""Each architecture against transformers and llama.cpp, on the checkpoints of record_checkpoints.py."""

from dataclasses import is_dataclass, replace

import numpy as np
import pytest

from bench.accuracy import our_logits
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.paths import DATA
from tests.support.reference_model import ReferenceModel

CHECKPOINTS = DATA / "checkpoints"
NAMES = ["granite3", "granite4", "llama2", "llama3", "qwen2", "qwen3", "qwen35"]


def errors(compute, file, oracle):
    """Absolute errors of logits, in units of their spread."""
    recorded = np.load(CHECKPOINTS / f"{file.removesuffix('.gguf')}.npz")
    logits = compute(load_model(str(CHECKPOINTS / file)), recorded["tokens"].tolist())
    return np.abs(logits[recorded["positions"]] - recorded[oracle]) / recorded[oracle].std()


def float_logits(model, tokens):
    return ReferenceModel(model).logits(tokens)


def engine_logits(model, tokens):
    return our_logits(model, tokens, "f16", threads=1)


@pytest.mark.parametrize("name", NAMES)
def test_the_float_model(name):
    assert errors(float_logits, name, "transformers").max() < 1e-4
    assert errors(float_logits, name + ".gguf", "transformers").max() < 1e-4
    # llama.cpp rounds activations and KV to f16.
    assert errors(float_logits, name + ".gguf", "llama_cpp").max() < 0.03


@pytest.mark.parametrize("name", NAMES)
def test_the_engine(name):
    assert errors(engine_logits, name + ".gguf", "transformers").max() < 0.01
    assert errors(engine_logits, name + ".gguf", "llama_cpp").max() < 0.03
    # A folder's weights become Q8_0, and its activations int8.
    assert errors(engine_logits, name, "transformers").mean() < 0.03


def changed(value, change):
    """With the fields in `change` replaced, at whatever depth they are."""
    if is_dataclass(value):
        return replace(value, **{name: change.get(name, changed(item, change)) for name, item in vars(value).items()})
    return tuple(changed(item, change) for item in value) if isinstance(value, tuple) else value


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granite3", {"embedding_scale": 1.0}),
        ("granite3", {"score_scale": None}),
        ("granite3", {"residual_scale": 1.0}),
        ("granite3", {"logit_scale": 1.0}),
        ("llama2", {"scaling": None}),
        ("llama3", {"scaling": None}),
        ("qwen3", {"scaling": None}),
        ("qwen35", {"dimensions": 32}),
        ("qwen35", {"offset": 0.0}),
    ],
)
def test_the_recordings_would_show_a_dropped_setting(name, change):
    def without(model, tokens):
        return float_logits(replace(model, architecture=changed(model.architecture, change)), tokens)

    assert errors(without, name, "transformers").mean() > 0.06


def test_an_mtp_head_is_the_same_in_a_checkpoint_a_grafted_file_and_a_side_file():
    whole, side = str(CHECKPOINTS / "qwen35.gguf"), str(CHECKPOINTS / "mtp-qwen35.gguf")
    models = load_model(str(CHECKPOINTS / "qwen35")), load_model(whole), load_model(whole, mtp=side)
    assert str(models[2].tensors["blk.2.nextn.embed_tokens.weight"].path) == side
    drafts = [ReferenceModel(model).draft_logits(list(range(20)), chained=2) for model in models]
    assert drafts[0].std() > 0.5
    np.testing.assert_allclose(drafts[1:], [drafts[0]] * 2, atol=1e-3)


def test_a_folder_is_converted_to_exactly_the_q8_0_of_a_gguf_file(tmp_path):
    paths = (
        random_models.write_random_gguf(tmp_path / "m.gguf", random_models.llama(), "Q8_0"),
        random_models.write_random_folder(tmp_path / "m", random_models.llama(), "F32"),
    )
    assert np.array_equal(*(engine_logits(load_model(str(path)), list(range(20))) for path in paths))
