"""First checks of Ternary Bonsai 2 27B, which run where BONSAIQ_TEST_BONSAI names its file.

Each check also runs on a stand-in, so that it is known to work before it meets the real weights.
"""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.gguf.file import read_gguf
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Span
from bonsaiq.worker.model.loading import load
from tests.support.bonsai_shape import bonsai_architecture, bonsai_shape_parts, bonsai_tensors
from tests.support.gguf_writer import write_gguf
from tests.support.paths import DATA, SAPLING, public_data
from tests.support.reference_model import ReferenceModel, log_softmax

# The published files' sizes, less their header of 11,120,992 bytes.
DATA_BYTES = {"PTQ1_0": 5_935_527_936, "PQ2_0": 7_195_047_936, "Q2_0": 7_614_887_936, "F16": 53_797_287_936}
# A greedy run of the PQ2_0 file, recorded by cool-japan/oxibonsai (Apache-2.0), and its first step's best token.
PROMPT, PROMPT_IDS, TOKYO = "The capital of Japan is", [760, 6511, 314, 6124, 369], (25358, -0.414)


@pytest.fixture(scope="module")
def bonsai():
    if not (spec := os.environ.get("BONSAIQ_TEST_BONSAI")):
        pytest.skip("BONSAIQ_TEST_BONSAI does not name the real 27B file")
    return load_model(spec)


def check_header(model):
    path = model.files[0].path
    file, kind = read_gguf(path), model.tensors["output.weight"].type.name
    # A grafted file has an MTP head as layer 64.
    trunk = {name: (t.shape, t.type_name) for name, t in file.tensors.items() if not name.startswith("blk.64.")}
    assert trunk == {name: (shape, kind if listed == "Q" else listed) for name, shape, listed in bonsai_tensors()}
    assert sum(tensor.size_bytes for name, tensor in model.tensors.items() if "blk.64." not in name) == DATA_BYTES[kind]
    assert model.architecture == bonsai_architecture(mtp=len(trunk) < len(file.tensors))
    hadamard = model.hadamard
    assert (hadamard.block_size, sorted(hadamard.signs), len(hadamard.rotated)) == (1024, [5120, 6144, 17408], 401)
    assert hadamard.rotated_embedding and hadamard.grouped_values
    assert model.card.trained_context == 262144 and len(model.tokenizer.pieces) == 248320


def check_logprobs(model, prompt, steps):
    """`steps` has each step's likeliest [id, log-probability] pairs in a greedy run, whose tokens are fed back."""
    loaded = load(model, slots=1, parking_places=0, ctx_size=128, threads=None, kv_type="f16")
    try:
        tokens, position, errors = prompt, 0, []
        for top in steps:
            logprobs = log_softmax(loaded.engine.step([Span(tokens, position, [0, 1], 0, 1)])[0])
            errors += [abs(logprobs[token] - expected) for token, expected in top if expected > -5]
            tokens, position = [top[0][0]], position + len(tokens)
    finally:
        loaded.close()
    assert np.mean(errors) <= 0.08 and max(errors) <= 0.25


def test_header(bonsai):
    check_header(bonsai)


def test_tokenizer(bonsai):
    assert bonsai.tokenizer.encode(PROMPT, parse_special=False) == PROMPT_IDS
    assert bonsai.tokenizer.encode("<|im_start|><think></think>", parse_special=True) == [248045, 248068, 248069]
    assert bonsai.card.end_tokens == (248044, 248046) and not bonsai.card.add_bos


def test_embedding(bonsai):
    np.testing.assert_allclose(ReferenceModel(bonsai).embed([760])[0, :3], [0.0178, 0.0010, 0.0039], atol=1e-4)


def test_first_token(bonsai):
    check_logprobs(bonsai, PROMPT_IDS, [[TOKYO]])


def test_golden_logprobs(bonsai):
    golden = json.loads(public_data("bonsai/golden_logprobs.json").read_text())
    check_logprobs(bonsai, golden["prompt_ids"], golden["top5_id_logprob_per_step"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PQ2_0", "PTQ1_0", "Q2_0"])
def test_the_header_check_on_the_full_shape(tmp_path, kind):
    path = write_gguf(tmp_path / "shape.gguf", *bonsai_shape_parts(kind), hollow=True)
    model = load_model(str(path))
    check_header(model)
    assert path.stat().st_size - read_gguf(path).data_offset == DATA_BYTES[kind]
    assert ReferenceModel(model).embed([760]).shape == (1, 5120)


def test_the_logprob_check_passes_sapling_and_catches_a_skipped_transform():
    model, case = load_model(str(SAPLING)), json.loads((DATA / "sapling/reference.json").read_text())[0]
    check_logprobs(model, case["prompt_ids"], case["top5"])
    ungrouped = replace(model, hadamard=replace(model.hadamard, grouped_values=False))
    with pytest.raises(AssertionError):
        check_logprobs(ungrouped, case["prompt_ids"], case["top5"])
