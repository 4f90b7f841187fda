"""Each architecture against transformers and llama.cpp, on the checkpoints of record_checkpoints.py."""

import json
from dataclasses import is_dataclass, replace

import numpy as np
import pytest

from bench.accuracy import our_logits
from bonsaiq.models.architecture import Experts, Rope
from bonsaiq.models.load import load_model
from bonsaiq.models.safetensors.folder import read_config
from tests.support import random_models
from tests.support.engines import all_logits, open_engine
from tests.support.paths import DATA
from tests.support.reference_model import ReferenceModel

CHECKPOINTS = DATA / "checkpoints"
WITH_EXPERTS = ["granitemoe", "granitemoeshared", "mixtral", "qwen3moe", "qwen35moe", "qwen3next"]
WITH_EXPERTS += ["gptoss", "gemma4moe", "lfm2moe"]
NAMES = ["granite3", "granite4", "llama2", "llama3", "qwen2", "qwen3", "qwen35", *WITH_EXPERTS]
NAMES += ["gemma3", "gemma4", "mistral3", "phi3", "smollm3", "lfm2"]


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


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITH_EXPERTS])
def test_a_folder_as_q8_0(name):
    assert errors(engine_logits, name, "transformers").mean() < 0.03


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_folder_with_experts_as_q8_0(name):
    """Rounding to int8 swaps some close choices, so the float model is made to follow the engine's."""
    recorded, model = np.load(CHECKPOINTS / f"{name}.npz"), load_model(str(CHECKPOINTS / name))
    tokens, reference = recorded["tokens"].tolist(), ReferenceModel(model)
    layers = [number for number, layer in enumerate(model.architecture.layers) if isinstance(layer.ffn, Experts)]
    with open_engine(model, kv_type="f16") as engine:
        logits = all_logits(engine, tokens)
        reference.forced_experts = {layer: engine.chosen_experts(layer) for layer in layers}
    assert (list(reference.forced_experts.values()) == recorded["experts"]).all(-1).mean() > 0.95
    assert np.abs(logits - reference.logits(tokens)).mean() < 0.03 * logits.std()


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_same_experts_are_chosen(name):
    recorded = np.load(CHECKPOINTS / f"{name}.npz")
    tokens = recorded["tokens"].tolist()
    for file in (name, name + ".gguf"):
        reference = ReferenceModel(model := load_model(str(CHECKPOINTS / file)))
        reference.logits(tokens)
        np.testing.assert_array_equal(list(reference.chosen_experts.values()), recorded["experts"])
    with open_engine(model, kv_type="f16") as engine:
        all_logits(engine, tokens)
        chosen = [engine.chosen_experts(layer) for layer in reference.chosen_experts]
        np.testing.assert_array_equal(chosen, recorded["experts"])


def test_qwen3_with_experts_need_not_state_its_head_size(tmp_path):
    config = json.loads((CHECKPOINTS / "qwen3moe/config.json").read_text()) | {"hidden_size": 128}
    del config["head_dim"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path)[2].attentions[0].head_size == 64


def test_phi_3_has_the_window_that_llama_cpp_ignores():
    for file in ("phi3_window", "phi3_window.gguf"):
        assert errors(float_logits, file, "transformers").max() < 1e-4
    assert errors(engine_logits, "phi3_window.gguf", "transformers").max() < 0.01
    assert errors(with_changes(engine_logits, window=0), "phi3_window.gguf", "llama_cpp").max() < 0.03


@pytest.mark.parametrize("file", ["gptoss_mxfp4", "gptoss_mxfp4.gguf"])
def test_gpt_oss_as_it_is_published(file):
    """Its experts are MXFP4, so both engines round activations to int8. llama.cpp also rounds the ends of its ramp."""
    assert load_model(str(CHECKPOINTS / file)).tensors["blk.1.ffn_up_exps.weight"].type.name == "MXFP4"
    assert errors(float_logits, file, "transformers").max() < 1e-4
    assert errors(engine_logits, file, "transformers").mean() < 0.03
    rounded = {"ramp_start": 0, "ramp_end": 6}
    assert errors(with_changes(float_logits, **rounded), file, "transformers").max() > 0.01
    assert errors(with_changes(engine_logits, **rounded), file, "llama_cpp").mean() < 0.03


def with_changes(compute, **change):
    return lambda model, tokens: compute(replace(model, architecture=changed(model.architecture, change)), tokens)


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
        ("qwen3moe", {"normalised": False}),
        ("qwen3next", {"grouped_heads": False}),
        ("gptoss", {"window": 0}),
        ("gptoss", {"activation": "silu"}),
        ("gemma3", {"window": 0}),
        ("gemma3", {"scaling": None}),
        ("gemma4", {"logit_cap": 0.0}),
        ("gemma4", {"scaling": None}),
        ("mistral3", {"query_growth": 0.0}),
        ("mistral3", {"magnitude": 1.277}),
        ("phi3", {"divisors": (1.0,) * 12}),
        ("phi3", {"magnitude": 1.0}),
        ("smollm3", {"rope": Rope(32, 2e6)}),
        ("lfm2moe", {"choice_bias": False}),
    ],
)
def test_the_recordings_would_show_a_dropped_setting(name, change):
    assert errors(with_changes(float_logits, **change), name, "transformers").mean() > 0.06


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
