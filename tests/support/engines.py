"""Driving an engine in tests, with no worker around it."""

import os
from dataclasses import replace

import numpy as np

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory

CONTEXT = 1024
PAGES = CONTEXT // PAGE_TOKENS
SEQUENCES = 4
MAX_ROWS = 320
# `make test-cuda` and `make gpu-check` run the engine's tests on the other back end.
DEVICE = os.environ.get("BONSAIQ_TEST_DEVICE", "cpu")


def open_engine(path, *, kv_type="q8", threads=1, instruction_set=None, max_draft_rows=0, device=DEVICE, **capacity):
    """Room for SEQUENCES of CONTEXT tokens, with logits for every row."""
    model = load_model(str(path))
    options = {"threads": threads, "kv_type": kv_type, "max_draft_rows": max_draft_rows, "checkpoints": 0}
    plan = plan_memory(model, slots=SEQUENCES, parking_places=0, ctx_size=CONTEXT, device=device, **options)
    changes = {"max_rows": MAX_ROWS, "max_logit_rows": MAX_ROWS, **capacity}
    return build_engine(model, replace(plan.capacity, **changes), instruction_set)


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
