"""The CUDA path gives the CPU's bits, call for call. So it inherits the CPU's accuracy, and its promise."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from bonsaiq.models.architecture import NO_ROPE, DeltaNet, Rope
from bonsaiq.models.description import TensorType
from bonsaiq.native.engine import Cells, Span
from tests.support.engines import (
    all_logits,
    motley_model,
    open_engine,
    pages_of,
    random_model,
    random_tokens,
    same_bits,
    span_of,
)
from tests.support.gguf_writer import write_gguf
from tests.support.paths import DATA, SAPLING, SAPLING_FILES
from tests.support.random_models import gguf_parts, granite, llama, qwen35, write_random_gguf

TOKENS = random_tokens(600)
TINY = qwen35(recurrent_layers=(True, False), ffn_width=128, draft_head=True)


class Twins:
    """Passes each call to an engine on either device, and compares what comes back."""

    def __init__(self, gpu, cpu):
        assert gpu.instruction_set == "cuda" != cpu.instruction_set
        self._engines = gpu, cpu

    def __getattr__(self, name):
        def call(*arguments, **options):
            found, expected = (getattr(engine, name)(*arguments, **options) for engine in self._engines)
            assert same_bits(found, expected) if isinstance(found, np.ndarray) else found == expected, (name, arguments)
            return found

        return call


@contextlib.contextmanager
def twins(path, **options):
    with open_engine(path, device="cuda", **options) as gpu, open_engine(path, device="cpu", **options) as cpu:
        yield Twins(gpu, cpu)


def run_chunks(engine, *sizes):
    ends = np.cumsum(sizes).tolist()
    for start, end in zip([0, *ends], ends, strict=False):
        engine.step([span_of(TOKENS, start, end)])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_random_gguf(tmp_path_factory.mktemp("m") / "tiny.gguf", TINY, "PQ2_0", hadamard_block=64)


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_sapling_in_any_chunks(kv_type):
    with twins(SAPLING, kv_type=kv_type, max_draft_rows=1) as engine:
        run_chunks(engine, 1, 2, 8, 9, 17, 33, 1, 1)


@pytest.mark.parametrize("path", SAPLING_FILES, ids=lambda path: path.stem)
def test_each_of_saplings_files(path):
    with twins(path) as engine:
        run_chunks(engine, 9, 1)


@pytest.mark.parametrize("kind", TensorType.__members__)
def test_each_weight_type(tmp_path, kind):
    architecture = llama(1, width=256, ffn_width=256, head_size=64, vocab_size=777)
    with twins(write_random_gguf(tmp_path / "m.gguf", architecture, kind, tied=True)) as engine:
        run_chunks(engine, 17, 2)  # The first is enough for whole panels on the shim's four processors.


def test_types_that_share_an_input_each_get_their_own_sums(tmp_path):
    architecture = llama(1, width=512, ffn_width=256, head_size=64)
    metadata, tensors = gguf_parts(architecture, "Q4_K")
    for role, kind in {"attn_k": "Q8_0", "attn_v": "Q6_K", "ffn_up": "Q4_0"}.items():
        tensors[f"blk.0.{role}.weight"] = gguf_parts(architecture, kind)[1][f"blk.0.{role}.weight"]
    with twins(write_gguf(tmp_path / "m.gguf", metadata, tensors)) as engine:
        run_chunks(engine, 9, 1)


def test_layers_without_rope_and_images_at_their_places(tmp_path):
    a = llama()
    ropes = NO_ROPE, Rope(32, 1e3, sections=(6, 5, 5))
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, rope=rope)) for layer, rope in zip(a.layers, ropes, strict=True)
    )
    rng = np.random.default_rng(0)
    image = {
        "image_rows": np.arange(2, 6),
        "image_vectors": rng.normal(size=(1, 4, a.width)),
        "places": rng.integers(9, size=(9, 3)),
    }
    with twins(random_model(tmp_path, replace(a, layers=layers))) as engine:
        engine.step([span_of(TOKENS, 0, 9)._replace(**image)])
        engine.move_cells(Cells(pages_of(1), 3), Cells(pages_of(0), 0), 9)
        engine.move_cells(Cells(pages_of(0), 0), Cells(pages_of(1), 3), 9)
        engine.step([span_of(TOKENS, 9, 10)._replace(rope_offset=-2)])


GEOMETRIES = {
    "one KV head, odd sizes": (llama(1, heads=5, kv_heads=1, head_size=96, vocab_size=777), "Q8_0", None),
    "more queries per KV head than a block holds": (llama(1, heads=19, kv_heads=1), "Q8_0", None),
    "biases": (llama(1, name="qwen2", attention_bias=True, rope_adjacent=False), "F16", None),
    "Granite's scales": (granite(2), "Q8_0", None),
    "the 27B's heads": (
        qwen35(
            recurrent_layers=(True, False),
            heads=6,
            kv_heads=1,
            head_size=256,
            rope_dimensions=64,
            delta_net=DeltaNet(key_heads=2, value_heads=6, head_size=128, conv_kernel=4),
        ),
        "PQ2_0",
        128,
    ),
    "two taps": (qwen35(1, delta_net=DeltaNet(2, 34, 32, conv_kernel=2)), "Q8_0", 32),
    "eight taps": (qwen35(1, delta_net=DeltaNet(2, 4, 32, conv_kernel=8)), "BF16", 32),
    "the 27B's width": (llama(1, width=5120, ffn_width=32, heads=1, kv_heads=1, vocab_size=757), "Q8_0", None),
    "the 27B's Hadamard block": (
        qwen35(1, width=1024, ffn_width=5120, delta_net=DeltaNet(2, 8, 128, 4)),
        "PQ2_0",
        1024,
    ),
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_each_geometry(tmp_path, name):
    architecture, kind, block = GEOMETRIES[name]
    with twins(write_random_gguf(tmp_path / "m.gguf", architecture, kind, hadamard_block=block)) as engine:
        engine.step([span_of(TOKENS, 0, 9)._replace(logit_rows=1)])
        engine.step([span_of(TOKENS, 9, 10)])


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_layers_that_differ_whole_and_in_ranges(tmp_path, kv_type):
    with twins(motley_model(tmp_path), kv_type=kv_type) as engine:
        run_chunks(engine, 9, 1, 1)
        for start, end in (11, 14), (14, 15), (15, 16):  # the last replays two graphs
            vectors = engine.step_to_vectors([span_of(TOKENS, start, end)], range(2))
            engine.step([span_of(TOKENS, start, end)._replace(vectors=vectors)], 2)
        engine.import_state(1, range(5), 16, engine.export_state(0, range(5), 16))
        engine.import_page(pages_of(2)[0], range(5), engine.export_page(pages_of(0)[0], range(5), 16))
        engine.move_cells(Cells(pages_of(1), 0), Cells(pages_of(2), 3), 13)
        engine.move_state(1, 13)
        engine.step([span_of(TOKENS, 13, 15, 1)])


@pytest.mark.parametrize("name", ["qwen35", "granite3.gguf"])
def test_a_converted_checkpoint(name):
    """Qwen's value heads are grouped, its norms are offset, and its floats become Q8_0."""
    with twins(DATA / "checkpoints" / name, max_draft_rows=1) as engine:
        all_logits(engine, list(range(10)), chunk=9)


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_segments_whole_and_split(tiny, kv_type):
    with twins(tiny, kv_type=kv_type) as engine:
        for start, end in (0, 250), (250, 262), (262, 263), (263, 520), (520, 521), (521, 522):
            engine.step([span_of(TOKENS, start, end)._replace(logit_rows=min(end - start, 12))])


def test_any_batch_with_drafts_over_stale_pages_and_states(tiny):
    rng = np.random.default_rng(1)
    with open_engine(tiny, device="cpu") as alone, twins(tiny, max_draft_rows=3) as engine:
        expected = all_logits(alone, TOKENS[:300])
        engine.step([span_of(random_tokens(9, seed=9), 0, 9, sequence) for sequence in range(3)])
        done = [0] * 3
        for _ in range(14):
            spans, kept = [], []
            for sequence in rng.permutation(3)[: rng.integers(1, 4)].tolist():
                certain, drafts = int(rng.choice([1, 1, 1, 2, 15])), int(rng.integers(4))
                kept.append(certain + int(rng.integers(drafts + 1)))
                guessed = TOKENS[: done[sequence] + kept[-1]] + [7] * (certain + drafts - kept[-1])
                spans.append(span_of(guessed, done[sequence], len(guessed), sequence, drafts))
            logits = np.split(engine.step(spans).copy(), np.cumsum([len(span.tokens) for span in spans]))
            for span, count, rows in zip(spans, kept, logits, strict=False):
                assert same_bits(rows[:count], expected[span.position : span.position + count])
                done[span.state] += count
            for depth in range(2):
                heads = [span_of(TOKENS, done[s.state] + depth, done[s.state] + depth + 1, s.state) for s in spans]
                engine.draft(heads, chained=depth > 0)


def test_some_rows_of_logits_or_none(tiny):
    with twins(tiny) as engine:
        engine.step([span_of(TOKENS, 0, 5)._replace(logit_rows=0)])
        engine.step([span_of(TOKENS, 0, 4, 1)._replace(logit_rows=0), span_of(TOKENS, 5, 9)._replace(logit_rows=2)])


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_copies_and_moves(tiny, kv_type):
    with twins(tiny, kv_type=kv_type, max_draft_rows=4) as engine:
        engine.step([span_of(TOKENS, 0, 72, draft_rows=4)._replace(logit_rows=1)])
        engine.copy_state(1, 0, 70)
        for page in range(2):
            engine.copy_page(pages_of(1)[page], pages_of(0)[page])
        engine.draft([span_of(TOKENS, 70, 71, 1)], chained=False)
        assert same_bits(*np.split(engine.step([span_of(TOKENS, 70, 72, 1), span_of(TOKENS, 70, 72)]), 2))
        engine.move_cells(Cells(pages_of(2), 0), Cells(pages_of(0), 0), 10)
        engine.move_cells(Cells(pages_of(2), 10), Cells(pages_of(0), 14), 57)
        engine.copy_state(2, 0, 72)
        engine.move_state(2, 67)
        engine.step([span_of(TOKENS, 67, 68, 2)])


def test_an_engine_for_one_row_has_room_for_the_tile_that_a_product_reads(tmp_path):
    with twins(write_random_gguf(tmp_path / "m.gguf", llama(1), "Q8_0"), max_rows=1, max_logit_rows=1) as engine:
        run_chunks(engine, 1, 1)


def test_more_shapes_than_there_are_graphs(tmp_path):
    path = write_random_gguf(tmp_path / "m.gguf", llama(1, width=32, ffn_width=32, heads=1, kv_heads=1), "Q8_0")
    shapes = [(spans, rows) for spans in range(1, 5) for rows in range(1, 35)]
    with twins(path) as engine:
        for spans, rows in shapes + shapes[:3]:
            engine.step([span_of(TOKENS, 0, rows), *(span_of(TOKENS, 0, 1, other) for other in range(1, spans))])


def test_pages_past_four_gibibytes(tmp_path):
    path = write_random_gguf(tmp_path / "m.gguf", llama(1), "Q8_0")
    beyond = 2**32 // (2 * 2 * 64 * 32 * 2) + 1
    with twins(path, kv_type="f16", pages=beyond + 1) as engine:
        engine.step([Span(TOKENS[:3], 0, [beyond], 0, 1)])
        engine.step([Span(TOKENS[3:9], 0, [page], 0, 1) for page in (0, 1, 2)])  # where a wrapped offset would land
        engine.step([Span(TOKENS[3:4], 3, [beyond], 0, 1)])
