"""The engine's numbers, against llama.cpp's recorded ones and against the float model."""

import hashlib
import json

import numpy as np
import pytest

from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import NUMERICS_VERSION
from tests.support import gguf_writer
from tests.support.bonsai_shape import write_bonsai_shape
from tests.support.engines import all_logits, motley_model, open_engine, random_tokens, same_bits, span_of
from tests.support.paths import DATA, SAPLING, SAPLING_FILES
from tests.support.random_models import gguf_parts, llama, qwen35, write_random_folder, write_random_gguf
from tests.support.reference_model import ReferenceModel, log_softmax

# Whoever moves a bit of these logits must raise the version, so that old and new workers never share a queue.
PINNED = {1: {"q8": "3d7f3db8f4e6ab3e", "f16": "fd48e182a63e4c52"}}


def errors(logprobs, recorded):
    return [abs(logprobs[token] - value) for token, value in recorded if value > -5]


def distance_from_float_model(path, tokens, kv_type="f16"):
    model = path if isinstance(path, Model) else load_model(str(path))
    with open_engine(model, kv_type=kv_type) as engine:
        ours = all_logits(engine, tokens)
    exact = ReferenceModel(model).logits(tokens)
    return np.sqrt(np.mean((ours - exact) ** 2)) / exact.std()


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_sapling_matches_its_recorded_log_probabilities(kv_type):
    found = []
    with open_engine(SAPLING, kv_type=kv_type) as engine:
        for case in json.loads((DATA / "sapling/reference.json").read_text()):
            logits = all_logits(engine, case["prompt_ids"] + case["tokens"][:-1])[len(case["prompt_ids"]) - 1 :]
            for row, recorded in zip(log_softmax(logits), case.get("top5", ()), strict=False):
                found += errors(row, recorded)
    assert len(found) > 300
    assert np.mean(found) <= 0.01 and max(found) <= 0.1


def test_saplings_four_files_give_identical_logits():
    results = []
    for path in SAPLING_FILES:
        with open_engine(path) as engine:
            results.append(all_logits(engine, random_tokens(100)))
    assert len(results) == 4 and all(same_bits(results[0], other) for other in results)


def test_the_full_width_matches_its_recorded_log_probabilities(tmp_path):
    path = write_bonsai_shape(tmp_path / "shape.gguf", "PQ2_0", layers=4, vocab=15520)
    found = []
    with open_engine(path, kv_type="f16", threads=2) as engine:
        for case in json.loads((DATA / "shape_logprobs.json").read_text()):
            found += errors(log_softmax(all_logits(engine, case["prompt_ids"]))[-1], case["top5"])
    path.unlink()
    assert len(found) > 20
    assert np.mean(found) <= 0.08 and max(found) <= 0.25


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_the_numerics_version_pins_the_logits(kv_type):
    tokens = [(37 * i) % 740 for i in range(300)]
    with open_engine(SAPLING, kv_type=kv_type) as engine:
        digest = hashlib.sha256(all_logits(engine, tokens).tobytes()).hexdigest()[:16]
    assert digest == PINNED[NUMERICS_VERSION][kv_type]


ARCHITECTURES = {
    "llama": llama(),
    "one KV head, odd sizes": llama(heads=5, kv_heads=1, head_size=96, vocab_size=777),
    "more queries per KV head than a block holds": llama(1, heads=50, kv_heads=1),
    "hybrid": qwen35(),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_float_weights_match_the_float_model(tmp_path, name, kind):
    """Only KV is rounded here, to 11 bits, so this bound leaves no room for a wrong formula."""
    path = write_random_gguf(tmp_path / "model.gguf", ARCHITECTURES[name], kind)
    assert distance_from_float_model(path, random_tokens(300)) < 2e-3


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        (llama(), "Q8_0", {"tied": True}),
        (qwen35(), "Q8_0", {}),
        (qwen35(), "F16", {"hadamard_block": 32}),
        (qwen35(ffn_width=384), "PQ2_0", {}),
    ],
)
def test_int8_activations_and_q8_kv_stay_near_the_float_model(tmp_path, architecture, kind, options):
    path = write_random_gguf(tmp_path / "model.gguf", architecture, kind, **options)
    assert distance_from_float_model(path, random_tokens(300), "q8") < 0.08


def test_each_layer_follows_its_own_spec(tmp_path):
    assert distance_from_float_model(motley_model(tmp_path), random_tokens(300)) < 2e-3


def test_a_rotated_tied_head_matches_the_float_model(tmp_path):
    path = write_random_gguf(tmp_path / "model.gguf", qwen35(), "F32", tied=True, hadamard_block=32)
    assert distance_from_float_model(path, random_tokens(40)) < 2e-3


def test_image_rows_skip_a_rotated_embeddings_inverse_transform(tmp_path):
    model = load_model(str(write_random_gguf(tmp_path / "model.gguf", qwen35(), "F32", hadamard_block=32)))
    tokens, vectors = random_tokens(12), np.random.default_rng(0).normal(size=(1, 6, model.architecture.width))
    image = {"image_rows": np.arange(3, 9), "image_vectors": vectors}
    with open_engine(model, kv_type="f16") as engine:
        ours = engine.step([span_of(tokens, 0, 12)._replace(**image)]).copy()
    exact = ReferenceModel(model).logits(tokens, **image)
    assert np.sqrt(np.mean((ours - exact) ** 2)) < 2e-3 * exact.std()


def test_q2_0_keeps_two_scales_where_they_differ(tmp_path):
    path = gguf_writer.write_gguf(
        tmp_path / "model.gguf", *gguf_parts(llama(width=128, ffn_width=256, heads=4, kv_heads=2), "Q2_0")
    )
    tensor = load_model(str(path)).tensors["output.weight"]
    blocks = np.memmap(path, np.uint8, "r+", tensor.offset, (tensor.size_bytes // 36, 36))
    blocks[:, 19] += 4  # doubles each second scale
    blocks.flush()
    assert distance_from_float_model(path, random_tokens(20)) < 0.05


def test_a_checkpoint_gives_the_logits_of_its_q8_0_file(tmp_path):
    folder = write_random_folder(tmp_path / "folder", llama(), "F32")
    with open_engine(folder) as converted, open_engine(write_random_gguf(tmp_path / "m.gguf", llama(), "Q8_0")) as read:
        assert same_bits(all_logits(converted, random_tokens(70)), all_logits(read, random_tokens(70)))
