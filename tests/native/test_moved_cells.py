"""Moving KV to other positions, in the cases where that is exact."""

import numpy as np
import pytest

from bonsaiq.native.engine import Cells
from tests.support.engines import all_logits, open_engine, pages_of, random_tokens, same_bits
from tests.support.paths import SAPLING
from tests.support.random_models import llama, write_random_gguf

TOKENS = random_tokens(300)


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_a_move_by_nothing_changes_nothing(kv_type):
    with open_engine(SAPLING, kv_type=kv_type, threads=2) as engine:
        all_logits(engine, TOKENS[:200])
        engine.move_cells(Cells(pages_of(1), 0), Cells(pages_of(0), 0), 200)
        engine.copy_state(1, 0, 200)
        assert same_bits(all_logits(engine, TOKENS, sequence=1, start=200), all_logits(engine, TOKENS, start=200))


@pytest.mark.parametrize(("kv_type", "rounding"), [("q8", 0.03), ("f16", 0.003)])
@pytest.mark.parametrize("inserted", [7, 190])
@pytest.mark.parametrize("rope_dimensions", [16, 32])
def test_moved_keys_of_a_single_layer_equal_fresh_ones(tmp_path, kv_type, rounding, inserted, rope_dimensions):
    """With one layer a key depends on its token and position alone, so only rounding is left."""
    path = write_random_gguf(tmp_path / "m.gguf", llama(1, rope_dimensions=rope_dimensions))
    edited = TOKENS[:50] + random_tokens(inserted, seed=3) + TOKENS[120:]
    start = 50 + inserted

    with open_engine(path, kv_type=kv_type) as engine:
        fresh = all_logits(engine, edited, sequence=2)[start + 160 :]
        all_logits(engine, TOKENS)

        def error_after_moving(source):
            all_logits(engine, edited[:start], sequence=1)
            engine.move_cells(Cells(pages_of(1), start), Cells(pages_of(0), source), 160)
            return np.std(all_logits(engine, edited, sequence=1, start=start + 160) - fresh) / fresh.std()

        assert error_after_moving(120) < rounding < error_after_moving(100)
