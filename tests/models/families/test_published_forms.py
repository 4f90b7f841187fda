"""What published files have that the recorded checkpoints lack."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from bonsaiq.cli.commands.worker import describe
from bonsaiq.models.identity import model_digest
from bonsaiq.models.load import load_model
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.version import identify
from tests.support import random_models
from tests.support.gguf_writer import write_gguf
from tests.support.paths import DATA
from tests.support.reference_model import ReferenceModel

CHECKPOINTS = DATA / "checkpoints"
PHI_ORIGINAL_CONTEXT = 64


def copied(name, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    return folder, json.loads((folder / "config.json").read_text())


def worker_of(model, **flags):
    return WorkerConfig(model=str(model), redis_url="redis://unused", **flags)


def llama_with(tmp_path, keys):
    metadata, tensors = random_models.gguf_parts(random_models.llama(1), "Q8_0")
    return str(write_gguf(tmp_path / "m.gguf", metadata | keys, tensors))


@pytest.mark.parametrize("file", ["phi3", "phi3.gguf"])
def test_phi_takes_its_short_factors_within_the_original_context(tmp_path, file):
    sizes = PHI_ORIGINAL_CONTEXT, PHI_ORIGINAL_CONTEXT + 1, None
    short, long, usual = (describe(worker_of(CHECKPOINTS / file, ctx_size=size)) for size in sizes)
    assert model_digest(short) != model_digest(long) == model_digest(usual)

    folder, config = copied("phi3", tmp_path)
    config["rope_parameters"]["long_factor"] = config["rope_parameters"]["short_factor"]
    (folder / "config.json").write_text(json.dumps(config))
    wanted, *found = (ReferenceModel(each).logits(list(range(40))) for each in (load_model(str(folder)), short, long))
    assert np.abs(found[0] - wanted).max() < 1e-3 < 0.1 < np.abs(found[1] - wanted).max()


@pytest.mark.parametrize("file", ["phi3_window", "phi3_window.gguf"])
def test_the_context_changes_nothing_for_phi_without_long_rope(file):
    assert len({model_digest(load_model(str(CHECKPOINTS / file), ctx_size=size)) for size in (8, None)}) == 1


def test_gemma_4_without_towers(tmp_path):
    folder, config = copied("gemma4", tmp_path)
    unified = {"model_type": "gemma4_unified", "text_config": config | {"model_type": "gemma4_unified_text"}}
    (folder / "config.json").write_text(json.dumps(unified))
    assert load_model(str(folder)).architecture == load_model(str(CHECKPOINTS / "gemma4")).architecture


def test_ollamas_gemma_3_is_refused(tmp_path, refusal):
    """Its smallest size has no tower to give it away, and would run with the wrong RoPE."""
    path = shutil.copy(CHECKPOINTS / "gemma3.gguf", tmp_path / "m.gguf")
    gguf.GGUFReader(path, "r+").fields["gemma3.rope.freq_base"].parts[1][-9:] = list(b"global.fb")
    assert "as in Ollama's files" in refusal(path)


def test_yarns_attention_factor_is_ignored_only_where_both_references_do(tmp_path, refusal):
    yarn, key = (
        {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0},
        "llama.rope.scaling.yarn_attn_factor",
    )
    plain = load_model(llama_with(tmp_path, yarn)).architecture
    assert load_model(llama_with(tmp_path, yarn | {key: 0.8782488562869419})).architecture == plain
    assert "yarn_attn_factor = 0.5 is not" in refusal(llama_with(tmp_path, yarn | {key: 0.5}))


def test_suppressed_tokens_reach_the_card_and_the_fingerprint(tmp_path, refusal):
    folder, _ = copied("gemma4", tmp_path)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7, 5]}')
    key = "tokenizer.ggml.suppress_tokens"
    for spec in (str(folder), llama_with(tmp_path, {key: [7, 5]})):
        model = load_model(spec)
        assert type(model.card).unpack(model.card.pack()).suppressed_tokens == (7, 5)
        without = replace(model, card=model.card.model_copy(update={"suppressed_tokens": ()}))
        assert len({identify(worker_of(spec), each, 64)[1].fingerprint for each in (model, without)}) == 2
    assert "suppress_tokens is 768" in refusal(llama_with(tmp_path, {key: [768]}))
