"""A token's logits depend on the tokens before it, and on nothing else."""

from pathlib import Path

import numpy as np
import pytest

from bonsaiq.native.engine import PAGE_TOKENS, instruction_sets
from tests.support.engines import SEQUENCES, all_logits, open_engine, pages_of, random_tokens, same_bits, span_of
from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf
from tests.support.redis_server import wait_until

# Past two attention segments, and not a whole number of pages or tiles.
TOKENS = random_tokens(557)


@pytest.fixture(scope="module", params=["sapling q8", "sapling f16", "Q8_0 q8", "BF16 f16"])
def opened(request, tmp_path_factory):
    """A way to open one model, and its logits for TOKENS."""
    kind, kv_type = request.param.split()
    architecture = llama(width=544, heads=6, kv_heads=2, head_size=64)
    path = (
        SAPLING if kind == "sapling" else write_random_gguf(tmp_path_factory.mktemp("m") / "m.gguf", architecture, kind)
    )

    def open_it(**options):
        return open_engine(path, kv_type=kv_type, **options)

    with open_it() as engine:
        return open_it, all_logits(engine, TOKENS)


@pytest.mark.parametrize("chunk", [1, 5, 13, 64, 301])
def test_any_prefill_chunk(opened, chunk):
    open_it, expected = opened
    with open_it() as engine:
        assert same_bits(all_logits(engine, TOKENS, chunk), expected)


@pytest.mark.parametrize(("threads", "chunk"), [(2, 3), (3, 100), (8, 40)])
def test_any_thread_count(opened, threads, chunk):
    open_it, expected = opened
    with open_it(threads=threads) as engine:
        assert same_bits(all_logits(engine, TOKENS, chunk), expected)


@pytest.mark.parametrize(
    ("kind", "width", "ffn_width", "hadamard_block"),
    [("Q8_0", 2080, 3104, None), ("Q4_K", 256, 2304, None), ("F16", 96, 2080, None), ("PQ2_0", 2048, 6144, 2048)],
)
def test_wide_rows_that_threads_prepare_in_parts(tmp_path, kind, width, ffn_width, hadamard_block):
    architecture = llama(1, width=width, ffn_width=ffn_width, heads=8, head_size=256)
    path = write_random_gguf(tmp_path / "m.gguf", architecture, kind, hadamard_block=hadamard_block)
    tokens = TOKENS[:37]
    with open_engine(path, threads=1) as engine:
        expected = all_logits(engine, tokens)
    for instruction_set in instruction_sets()[:-1]:
        with open_engine(path, threads=24, instruction_set=instruction_set) as engine:
            for chunk in (1, 7, 30):
                assert same_bits(all_logits(engine, tokens, chunk), expected), (instruction_set, chunk)


def test_threads_that_are_not_in_use_stay_asleep(opened):
    open_it, expected = opened
    others = set(Path("/proc/self/task").iterdir())
    with open_it(threads=4) as engine:
        helpers = set(Path("/proc/self/task").iterdir()) - others

        def helpers_woken():
            """One that was woken is waiting for a core, or has had one."""
            before = {task: (task / "schedstat").read_text() for task in helpers}
            assert same_bits(all_logits(engine, TOKENS[:40], 20), expected[:40])
            return sum(
                "(sleeping)" not in (task / "status").read_text() or (task / "schedstat").read_text() != old
                for task, old in before.items()
            )

        engine.use_threads(1)
        wait_until(lambda: helpers_woken() == 0, "all to sleep")
        assert helpers_woken() == 0
        engine.use_threads(4)
        wait_until(lambda: helpers_woken() == 3, "all to wake")


@pytest.mark.parametrize("instruction_set", instruction_sets()[1:])
def test_any_instruction_set(opened, instruction_set):
    open_it, expected = opened
    with open_it(instruction_set=instruction_set, threads=2) as engine:
        assert engine.instruction_set == instruction_set
        assert same_bits(all_logits(engine, TOKENS[:280], 140), expected[:280])
        assert same_bits(all_logits(engine, TOKENS[:290], 3, start=280), expected[280:290])


def test_any_batch_over_stale_pages_and_states(opened):
    open_it, expected = opened
    rng = np.random.default_rng(1)
    with open_it(threads=2) as engine:
        for sequence in range(SEQUENCES):
            all_logits(engine, random_tokens(600, seed=9), sequence=sequence)
        done = [0] * SEQUENCES
        while reading := [sequence for sequence in rng.permutation(SEQUENCES).tolist() if done[sequence] < len(TOKENS)]:
            spans = [span_of(TOKENS, done[s], done[s] + int(rng.choice([1, 1, 2, 7, 50])), s) for s in reading]
            spans = [span._replace(logit_rows=int(rng.integers(span.logit_rows + 1))) for span in spans]
            for span in spans:
                done[span.state] += len(span.tokens)
            wanted = [expected[done[span.state] - span.logit_rows : done[span.state]] for span in spans]
            assert same_bits(engine.step(spans), np.vstack(wanted))


def test_any_drafts_accepted_or_not(opened):
    open_it, expected = opened
    rng = np.random.default_rng(2)
    with open_it(threads=2, max_draft_rows=5) as engine:
        done = 0
        while done < len(TOKENS) - 8:
            certain, drafts = int(rng.integers(1, 3)), int(rng.integers(6))
            kept = certain + int(rng.integers(drafts + 1))
            guessed = TOKENS[: done + kept] + random_tokens(certain + drafts - kept, seed=done)
            logits = engine.step([span_of(guessed, done, len(guessed), draft_rows=drafts)])
            assert same_bits(logits[:kept], expected[done : done + kept])
            done += kept


def test_a_copy_goes_on_as_its_source_would(opened):
    open_it, expected = opened
    with open_it(max_draft_rows=4) as engine:
        engine.step([span_of([*TOKENS[:100], 1, 2], 0, 102, draft_rows=4)])
        engine.copy_state(1, 0, 100)
        for page in range(-(-100 // PAGE_TOKENS)):
            engine.copy_page(pages_of(1)[page], pages_of(0)[page])
        for sequence in (1, 0):
            assert same_bits(all_logits(engine, TOKENS[:130], sequence=sequence, start=100), expected[100:130])
