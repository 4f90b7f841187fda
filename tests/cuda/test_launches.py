"""What a step asks of a card, counted in a dry run of the shim, which then has an H100's processors."""

import ctypes
import os

import pytest

from tests.support.bonsai_shape import write_bonsai_shape
from tests.support.engines import open_engine, span_of
from tests.support.random_models import qwen35, write_random_gguf

PROCESSORS = 132


@pytest.fixture
def launches(fault):
    """Gives the blocks of each launch of a step."""
    fault("dry run")
    shim = ctypes.CDLL(os.environ["BONSAIQ_CUDA_LIBRARY"])

    def of_step(engine, rows):
        engine.step([span_of([0] * rows, 0, rows)])
        return list(iter(shim.shim_next_launch, 0))

    return of_step


def test_a_layer_is_two_launches_for_each_product_and_those_of_its_mixer(launches, tmp_path):
    """The 27B's layers and weight types. Widths change no count."""
    path = write_random_gguf(tmp_path / "m.gguf", qwen35(64), "PQ2_0", hadamard_block=64)
    with open_engine(path, device="cuda") as engine:
        assert [len(launches(engine, rows)) for rows in (1, 1, 9, 64)] == [1 + 64 * 8 + 48 * 2 + 16 * 3 + 2] * 4


def test_no_number_of_rows_leaves_a_processor_without_a_block_of_a_product(launches, tmp_path):
    with open_engine(write_bonsai_shape(tmp_path / "m.gguf", layers=1, vocab=15520), device="cuda") as engine:
        for rows in range(1, 257):
            blocks = launches(engine, rows)
            assert len(blocks) == 13  # the embedding, two for the mixer, and five products that each follow their input
            assert min(blocks[i] for i in (2, 6, 8, 10, 12)) >= PROCESSORS, rows
