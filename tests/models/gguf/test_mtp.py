import json

import numpy as np
import pytest

from bonsaiq.models.identity import model_digest
from bonsaiq.models.load import load_model
from bonsaiq.protocol.errors import ModelError
from tests.support import random_models
from tests.support.gguf_writer import plain_tensor, write_gguf
from tests.support.paths import DATA, SAPLING
from tests.support.reference_model import ReferenceModel

HEADLESS = str(DATA / "sapling/sapling-PTQ1_0.gguf")
TOKENS = list(range(0, 700, 70))


def side_file(path, keys=(), tensors=(), **architecture):
    """As llama.cpp's converter writes one: the head and its own tables, and no trunk."""
    metadata, whole = random_models.gguf_parts(random_models.qwen35(draft_head=True, **architecture), "F16")
    kept = {name: tensor for name, tensor in whole.items() if not name.startswith("blk.") or "blk.4." in name}
    return str(write_gguf(path, metadata | dict(keys), {name: t for name, t in (kept | dict(tensors)).items() if t}))


@pytest.fixture
def trunk(tmp_path):
    path = random_models.write_random_gguf(tmp_path / "trunk.gguf", random_models.qwen35(), "PQ2_0", hadamard_block=64)
    return str(path)


@pytest.mark.parametrize(("chained", "least"), [(0, 0.88), (1, 0.6)])
def test_saplings_head_guesses_the_recorded_replies(chained, least):
    reference, hits = ReferenceModel(load_model(str(SAPLING))), []
    for case in json.loads((DATA / "sapling/reference.json").read_text()):
        tokens, start = case["prompt_ids"] + case["tokens"], len(case["prompt_ids"])
        if chained:
            hits += [reference.draft_logits(tokens[:end], 1)[-1].argmax() == tokens[end] for end in (start + 5, -2)]
        else:
            hits += list(reference.draft_logits(tokens[:-1]).argmax(1)[start:] == tokens[start + 1 :])
    assert np.mean(hits) >= least


def test_the_head_of_a_whole_file_joins_another_trunk():
    grafted, joined = load_model(str(SAPLING)), load_model(HEADLESS, mtp=str(SAPLING))
    assert joined.architecture == grafted.architecture and [str(file.path) for file in joined.files] == [HEADLESS]
    assert np.array_equal(ReferenceModel(joined).draft_logits(TOKENS), ReferenceModel(grafted).draft_logits(TOKENS))


def test_a_side_file_brings_its_own_tables(tmp_path, trunk):
    side = side_file(tmp_path / "mtp-side.gguf")
    alone, model = load_model(trunk), load_model(trunk, mtp=side)
    assert all(np.array_equal(model.tensors[name].read(), tensor.read()) for name, tensor in alone.tensors.items())
    assert model.hadamard.rotated == alone.hadamard.rotated
    for name in ("embed_tokens", "shared_head_head", "shared_head_norm", "eh_proj"):
        assert str(model.tensors[f"blk.4.nextn.{name}.weight"].path) == side
    assert model.architecture.draft_head and model_digest(model) == model_digest(alone)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ffn_width": 128}, "tensor blk.4.ffn_gate.weight has shape [128, 128], but the settings call for [128, 256]"),
        ({"vocab_size": 800}, "tensor blk.4.nextn.embed_tokens.weight has shape [128, 800]"),
        ({"tensors": {"blk.4.nextn.enorm.weight": None}}, "tensor blk.4.nextn.enorm.weight is missing"),
        ({"tensors": {"blk.4.attn_k.weight": plain_tensor(np.ones((32, 128)), "F32")}}, "has shape [128, 32]"),
        ({"keys": {"qwen35.nextn_predict_layers": 0}}, "it has no MTP head"),
    ],
)
def test_a_head_that_does_not_fit(tmp_path, trunk, options, cause):
    side = side_file(tmp_path / "mtp-side.gguf", **options)
    with pytest.raises(ModelError) as caught:
        load_model(trunk, mtp=side)
    assert str(caught.value).startswith(side) and cause in str(caught.value)


def test_a_head_for_another_model(tmp_path):
    llama = random_models.write_random_gguf(tmp_path / "llama.gguf", random_models.llama())
    with pytest.raises(ModelError, match="for a qwen35 model of 4 layers, not a llama model of 2"):
        load_model(str(llama), mtp=str(SAPLING))


def test_a_side_file_given_as_the_model(tmp_path, refusal):
    assert "only an MTP head; give it as --mtp" in refusal(side_file(tmp_path / "mtp-side.gguf"))
