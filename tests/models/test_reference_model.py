"""The oracle of the engine's tests is itself checked against published examples and llama.cpp's answers."""

import json

import numpy as np
import pytest

from bonsaiq.models.description import TensorType
from bonsaiq.models.load import load_model
from tests.support import random_models
from tests.support.bonsai_shape import write_bonsai_shape
from tests.support.gguf_writer import pack_ternary
from tests.support.paths import DATA, SAPLING, SAPLING_FILES
from tests.support.reference_model import ReferenceModel, dequantise_blocks, hadamard_transform, log_softmax


@pytest.mark.parametrize(
    ("kind", "block", "plus", "minus"),
    [
        ("Q2_0", "0038 92" + "55" * 15, [0, 3], [1]),
        ("PQ2_0", "0038 92" + "55" * 30 + "24", [0, 3, 126], [1, 124, 127]),
        ("PTQ1_0", "80CD" + "80" * 15 + "2C" + "80" * 6 + "7F98 0038", [1, 65, 113, 123], [33, 81, 127]),
    ],
)
def test_ternary_blocks_have_the_published_element_order(kind, block, plus, minus):
    expected = np.zeros(TensorType[kind].value[0])
    expected[plus], expected[minus] = 0.5, -0.5
    assert dequantise_blocks(TensorType[kind], np.frombuffer(bytes.fromhex(block), np.uint8)).tolist() == list(expected)
    packed = pack_ternary(kind, np.resize(expected * 2, 128).astype(int), np.array([0.5]))
    assert packed.tobytes().startswith(bytes.fromhex(block))


def test_q1_0_has_the_published_bit_order():
    weights = dequantise_blocks(TensorType.Q1_0, np.frombuffer(bytes.fromhex("0038 35" + "00" * 15), np.uint8))
    assert weights.tolist() == [0.5 if index in (0, 2, 4, 5) else -0.5 for index in range(128)]


@pytest.mark.parametrize("kind", TensorType, ids=lambda kind: kind.name)
def test_a_random_model_of_every_type_has_lively_logits(tmp_path, kind):
    architecture = random_models.llama(1, width=256, ffn_width=256, head_size=64)
    model = load_model(str(random_models.write_random_gguf(tmp_path / "model.gguf", architecture, kind.name)))
    assert model.tensors["output.weight"].type is kind
    assert 1 < ReferenceModel(model).logits(range(8)).std() < 6


def test_hadamard_example():
    signs = np.array([1, -1, 1, 1], np.float32)
    rotated = hadamard_transform(signs * [1, 2, 3, 4], 4)
    assert rotated.tolist() == [3, 1, -4, 2]
    assert (signs * hadamard_transform(rotated, 4)).tolist() == [1, 2, 3, 4]


def errors_above_minus_five(logprobs, top5_per_row):
    pairs = zip(logprobs, top5_per_row, strict=True)
    return [abs(row[token] - expected) for row, top5 in pairs for token, expected in top5 if expected > -5]


def test_sapling_matches_llama_cpp():
    reference, errors = ReferenceModel(load_model(str(SAPLING))), []
    for case in json.loads((DATA / "sapling/reference.json").read_text()):
        if "top5" in case:
            logits = reference.logits(case["prompt_ids"] + case["tokens"][:-1])[len(case["prompt_ids"]) - 1 :]
            errors += errors_above_minus_five(log_softmax(logits), case["top5"])
    assert len(errors) > 300
    assert np.mean(errors) <= 0.01 and max(errors) <= 0.1


def test_saplings_four_files_give_identical_logits():
    logits = [ReferenceModel(load_model(str(path))).logits(range(0, 757, 50)) for path in SAPLING_FILES]
    assert len(logits) == 4
    assert all(np.array_equal(other, logits[0]) for other in logits)


@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_and_its_gguf_file_are_the_same_model(tmp_path, tied):
    architecture = random_models.llama(head_size=96, heads=6, kv_heads=2)
    paths = (
        random_models.write_random_gguf(tmp_path / "model.gguf", architecture, tied=tied),
        random_models.write_random_folder(tmp_path / "folder", architecture, "F32", tied=tied, shards=3),
    )
    from_gguf, from_folder = (ReferenceModel(load_model(str(path))).logits(range(40)) for path in paths)
    assert from_gguf.std() > 1
    np.testing.assert_allclose(from_gguf, from_folder, atol=1e-3)


@pytest.mark.slow
def test_full_width_matches_llama_cpp(tmp_path):
    path = write_bonsai_shape(tmp_path / "shape.gguf", layers=4, vocab=15520)
    reference = ReferenceModel(load_model(str(path)))
    cases = json.loads((DATA / "shape_logprobs.json").read_text())[2:4]
    logprobs = [log_softmax(reference.logits(case["prompt_ids"])[-1]) for case in cases]
    errors = errors_above_minus_five(logprobs, [case["top5"] for case in cases])
    path.unlink()
    assert np.mean(errors) <= 0.08 and max(errors) <= 0.25
