"""Every quantised type, through the engine: its weights are the file's, exactly, on every path."""

from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.architecture import Experts
from bonsaiq.models.description import Tensor, TensorType
from bonsaiq.models.files import ModelFile
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Span, TensorLayout, instruction_sets
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.engines import random_model
from tests.support.random_models import llama, write_random_gguf
from tests.support.reference_model import dequantise

QUANTISED = [kind.name for kind in TensorType if kind.value[0] > 1]
# Where a block keeps its f16 scales, if it is not just one at the start.
SCALE_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "PTQ1_0": (26,)}
SCALE_OFFSETS |= {"TQ1_0": (52,), "TQ2_0": (64,), "Q2_K": (80, 82), "Q3_K": (108,), "MXFP4": ()}
# The vocabulary ends inside a panel, and the feed-forward width inside a slice of a large batch.
SHAPE = llama(1, width=512, ffn_width=768, head_size=64, vocab_size=777)
TOKENS = [776, *range(0, 776, 17)]
WHOLE = (len(TOKENS),)


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    return load_model(str(write_random_gguf(tmp_path_factory.mktemp("types") / "f32.gguf", SHAPE)))


def random_tensor(path, kind, like):
    """Random bytes reach codes that no quantiser writes. The scales have either sign, and some are subnormal."""
    rng, (block_weights, block_bytes, _) = np.random.default_rng(like.rows), TensorType[kind].value
    blocks = rng.integers(0, 256, (like.rows * like.columns // block_weights, block_bytes), np.uint8)
    for offset in SCALE_OFFSETS.get(kind, (0,)):
        blocks[:, offset : offset + 2] = rng.normal(0, 2e-4, (len(blocks), 1)).astype("<f2").view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(104, 122, len(blocks))
    blocks.tofile(path)
    return Tensor(TensorType[kind], like.rows, like.columns, ModelFile(path), 0)


def quantised_and_float(model, name, kind, folder):
    """The model with a random tensor of this type under `name`, and with the same weights as F32."""
    tensor = random_tensor(folder / "quantised", kind, model.tensors[name])
    dequantise(tensor).astype("<f4").tofile(folder / "floats")
    floats = replace(tensor, type=TensorType.F32, file=ModelFile(folder / "floats"))
    return [replace(model, tensors={**model.tensors, name: version}) for version in (tensor, floats)]


def logits(model, chunks=WHOLE, instruction_set=None):
    plan = plan_memory(model, slots=1, parking_places=0, ctx_size=64, threads=1, kv_type="f16")
    engine = build_engine(model, replace(plan.capacity, max_logit_rows=len(TOKENS)), instruction_set)
    try:
        starts = np.cumsum((0, *chunks)).tolist()
        spans = [Span(TOKENS[at : at + size], at, [0], 0, size) for at, size in zip(starts, chunks, strict=False)]
        return np.vstack([engine.step([span]).copy() for span in spans])
    finally:
        engine.close()


@pytest.mark.parametrize("kind", QUANTISED)
def test_an_embedding_holds_exactly_the_weights_of_its_file(float_model, kind, tmp_path):
    # Every other matrix is F32, so nothing rounds a last bit of the embedding away.
    quantised, floats = quantised_and_float(float_model, "token_embd.weight", kind, tmp_path)
    assert logits(quantised).tobytes() == logits(floats).tobytes()


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_product_errs_only_by_the_rounding_of_its_input(float_model, kind, tmp_path):
    quantised, floats = map(logits, quantised_and_float(float_model, "output.weight", kind, tmp_path))
    # Rounding to steps of largest / 127 errs by step / sqrt(12). A group's largest is below 4 deviations on average.
    error, size = (np.linalg.norm(rows, axis=0) for rows in (quantised - floats, floats))
    assert 0 < np.linalg.norm(error) / np.linalg.norm(size) < 4 / 127 / 12**0.5
    assert (error / size).max() < 2 * 4 / 127 / 12**0.5


@pytest.mark.parametrize("kind", QUANTISED)
def test_logits_are_equal_on_every_instruction_set_and_batch_shape(float_model, kind, tmp_path):
    matrices = {name: tensor for name, tensor in float_model.tensors.items() if tensor.rows > 1}
    replaced = {name: random_tensor(tmp_path / name, kind, tensor) for name, tensor in matrices.items()}
    model = replace(float_model, tensors={**float_model.tensors, **replaced})
    expected = logits(model)
    assert np.isfinite(expected).all()
    for name in instruction_sets():
        assert logits(model, (14, 1, 2, 3, 4, 5, 7, 11), name).tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("kind", ["PQ2_0", "Q2_0", "TQ2_0"])
def test_ternary_batches_give_the_bits_of_single_rows_beside_a_matrix_with_one_code_of_3(float_model, kind, tmp_path):
    tensors = dict(float_model.tensors)
    for name, like in float_model.tensors.items():
        if like.rows > 1:
            tensors[name] = random_tensor(tmp_path / name, kind, like)
            blocks = np.memmap(tmp_path / name, np.uint8).reshape(-1, TensorType[kind].value[1])
            codes = blocks[:, :-2] if kind == "TQ2_0" else blocks[:, 2:]
            codes &= ~(codes >> 1 & 0x55)
            if "ffn_gate" in name:
                codes[-1, -1] |= 0xC0
            blocks.flush()
            tensors[name] = replace(tensors[name], file=ModelFile(tmp_path / name))
    model = replace(float_model, tensors=tensors)
    expected = logits(model, (1,) * len(TOKENS))
    for name in instruction_sets():
        for chunks in WHOLE, (13, 34):
            assert logits(model, chunks, name).tobytes() == expected.tobytes(), (name, chunks)


@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K", "Q6_K"), ("Q8_0", "Q3_K", "MXFP4"), ("PQ2_0", "Q2_K", "Q8_0")])
def test_rows_that_are_grouped_by_expert_give_the_bits_of_single_rows(kinds, tmp_path):
    """Of 47 rows, some experts get more than a tile of tokens and some fewer."""
    layer = replace(SHAPE.layers[0], ffn=Experts(8, 2, 256))
    model = random_model(tmp_path, replace(SHAPE, layers=(layer,)))
    names = [f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up", "down")]
    retyped = {
        name: random_tensor(tmp_path / f"{name}.blocks", kind, model.tensors[name])
        for name, kind in zip(names, kinds, strict=True)
    }
    model = replace(model, tensors=model.tensors | retyped)
    expected = logits(model, (1,) * len(TOKENS))
    assert np.isfinite(expected).all()
    for name in instruction_sets():
        assert logits(model, WHOLE, name).tobytes() == expected.tobytes(), name


# PTQ1_0 is widened to two bits, which is quicker for several rows.
@pytest.mark.parametrize("kind", [kind for kind in QUANTISED if kind != "PTQ1_0"])
def test_repacking_adds_at_most_fifteen_percent(kind):
    assert 1 <= TensorLayout(kind, 2048, 8192).loaded_bytes / TensorType[kind].size_bytes(2048 * 8192) <= 1.15
