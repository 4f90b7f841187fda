"""Driving an engine in tests, with no worker around it."""

import math
import os
from dataclasses import replace

import numpy as np

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, DenseFfn, LayerSpec, Norm, Rope, Yarn
from bonsaiq.models.description import Model, Tensor, TensorType
from bonsaiq.models.files import ModelFile
from bonsaiq.models.load import load_model
from bonsaiq.models.roles import split_name, tensor_shapes
from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.paths import SAPLING
from tests.support.random_models import random_values

CONTEXT = 1024
PAGES = CONTEXT // PAGE_TOKENS
SEQUENCES = 4
MAX_ROWS = 320
# `make test-cuda` and `make gpu-check` run the engine's tests on the other back end.
DEVICE = os.environ.get("BONSAIQ_TEST_DEVICE", "cpu")


def open_engine(path, *, kv_type="q8", threads=1, instruction_set=None, max_draft_rows=0, device=DEVICE, **capacity):
    """Room for SEQUENCES of CONTEXT tokens, with logits for every row. `path` may be a Model."""
    model = path if isinstance(path, Model) else load_model(str(path))
    options = {"threads": threads, "kv_type": kv_type, "max_draft_rows": max_draft_rows, "checkpoints": 0}
    plan = plan_memory(model, slots=SEQUENCES, parking_places=0, ctx_size=CONTEXT, device=device, **options)
    changes = {"max_rows": MAX_ROWS, "max_logit_rows": MAX_ROWS, **capacity}
    return build_engine(model, replace(plan.capacity, **changes), instruction_set)


def motley_model(folder):
    """Random F32 weights in layers of which no two are alike. No family has such a model, so no file can hold it."""
    yarn = Rope(32, 5e5, scaling=Yarn(4.0, 2, 9, 1.1))
    layers = (
        LayerSpec(Attention(4, 2, 32, Rope(32, 1e4, adjacent=True), bias=True), DenseFfn(160), Norm(1e-5), 0.5),
        LayerSpec(DeltaNet(2, 4, 32, 4), DenseFfn(64), Norm(0.1, offset=0.5)),
        LayerSpec(Attention(3, 1, 64, yarn, gated=True, qk_norm=True, score_scale=0.3), DenseFfn(96), Norm(1e-6)),
        LayerSpec(DeltaNet(1, 2, 64, 2, grouped_heads=True), DenseFfn(224), Norm(1e-5), 1.5),
        LayerSpec(Attention(4, 2, 32, Rope(32, 100.0)), DenseFfn(32), Norm(1e-5), 0.25),
    )
    return random_model(folder, Architecture("motley", 96, 768, layers, Norm(0.2), 6.0, 0.4))


def random_model(folder, architecture, **given):
    """Any architecture, with random F32 weights and no file that describes it. `given` are values by role's stem."""
    tensors = {}
    for name, shape in tensor_shapes(architecture).items():
        stem = split_name(name)[1].removesuffix(".weight")
        if stem in given or stem != "rope_freqs":
            values = np.broadcast_to(given[stem], shape[::-1]) if stem in given else random_values(name, shape[::-1])
            values.astype("<f4").tofile(folder / name)
            tensors[name] = Tensor(TensorType.F32, math.prod(shape[1:]), shape[0], ModelFile(folder / name), 0)
    return replace(load_model(str(SAPLING)), architecture=architecture, tensors=tensors, hadamard=None)


def pages_of(sequence):
    """Interleaved and backwards, so that nothing can rely on pages being neighbours."""
    return list(range(sequence, SEQUENCES * PAGES, SEQUENCES))[::-1]


def span_of(tokens, start, end, sequence=0, draft_rows=0):
    piece = list(tokens[start:end])
    return Span(piece, start, pages_of(sequence), sequence, len(piece), draft_rows)


def all_logits(engine, tokens, chunk=256, sequence=0, start=0):
    """One row per token from `start` on."""
    starts = range(start, len(tokens), chunk)
    return np.vstack([engine.step([span_of(tokens, first, first + chunk, sequence)]).copy() for first in starts])


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(740, size=count).tolist()


def same_bits(a, b):
    return a.shape == b.shape and np.isfinite(a).all() and a.tobytes() == b.tobytes()
