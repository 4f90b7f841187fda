"""Launches that overlap can race only where they last long enough, and only on a card."""

import pytest

from bonsaiq.native.gpu import open_gpu
from tests.support.bonsai_shape import write_bonsai_shape
from tests.support.engines import open_engine, random_tokens, same_bits, span_of

TOKENS = random_tokens(600)
CHUNKS = [1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 64, 65, 256, 1, 1, 5, 1]


@pytest.mark.parametrize("kv_type", ["q8", "f16"])
def test_the_27bs_layers_give_the_cpus_bits_every_time(tmp_path, kv_type):
    if open_gpu().name == "the CPU shim":
        pytest.skip("the shim would take hours, and runs one launch at a time")
    path = write_bonsai_shape(tmp_path / "m.gguf", layers=4, vocab=15520)

    def logits(engine):
        start = 0
        for size in CHUNKS:
            yield engine.step([span_of(TOKENS, start, start + size)._replace(logit_rows=min(size, 9))]).copy()
            start += size

    with open_engine(path, device="cpu", kv_type=kv_type) as cpu:
        expected = list(logits(cpu))
    with open_engine(path, device="cuda", kv_type=kv_type) as gpu:
        for _ in range(20):
            assert list(map(same_bits, logits(gpu), expected)) == [True] * len(CHUNKS)
