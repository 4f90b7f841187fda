import pytest

from bonsaiq.diagnostics.limits import Limits, StepCost, StepShape, step_cost
from bonsaiq.models.active import active_weights
from bonsaiq.models.load import load_model
from tests.support.paths import DATA
from tests.support.random_models import llama, qwen35, write_random_gguf

# Of `llama()`: width 96, feed-forward 160, 768 tokens, 4 heads and 2 KV heads of 32, 2 layers.
QKV, AFTER_THE_MIXER, HEAD = 96 * (128 + 64 + 64), 128 * 96 + 3 * 96 * 160, 96 * 768
NORM_BYTES = 5 * 96 * 4
PER_PAIR = 2 * 2 * 128


def cost(tmp_path, architecture, shape, kv_type="f16", **options):
    path = write_random_gguf(tmp_path / "model.gguf", architecture, "F16", **options)
    return step_cost(load_model(str(path)), kv_type, shape)


@pytest.mark.parametrize("tied", [False, True])
def test_a_decode_step_reads_each_weight_once_and_no_embedding_table(tmp_path, tied):
    weights = 2 * (QKV + AFTER_THE_MIXER) + HEAD
    assert cost(tmp_path, llama(), StepShape(1, 1, 0), tied=tied) == StepCost(
        1, 2 * weights + NORM_BYTES, weights + PER_PAIR
    )


def test_prefill_needs_the_last_feed_forward_and_the_head_for_one_row(tmp_path):
    expected = 10 * (2 * QKV + AFTER_THE_MIXER) + AFTER_THE_MIXER + HEAD + (10 * 100 + 55) * PER_PAIR
    assert cost(tmp_path, llama(), StepShape(1, 10, 100)).multiply_adds == expected


def test_streams_share_the_weights_but_not_their_keys_and_values(tmp_path):
    one, three = (cost(tmp_path, llama(), StepShape(streams, 1, 128)) for streams in (1, 3))
    assert three.read_bytes - one.read_bytes == 2 * 128 * (2 * 2 * 64 * 2)
    assert three.multiply_adds == 3 * one.multiply_adds
    assert cost(tmp_path, llama(), StepShape(1, 1, 128), "q8").read_bytes < one.read_bytes


def test_a_step_reads_only_the_experts_that_its_rows_choose():
    """Two layers, in each of which a token takes 2 of 5 experts."""
    model, expert = load_model(str(DATA / "checkpoints/qwen3moe.gguf")), 3 * 32 * 32
    rest = 288 * 32 + 2 * (2 * 32 * 64 + 2 * 32 * 32 + 5 * 32)
    one, two, many = (step_cost(model, "f16", StepShape(streams, 1, 0)) for streams in (1, 2, 100))
    assert one.multiply_adds == rest + 2 * 2 * expert + 2 * 2 * 64 == two.multiply_adds / 2
    assert active_weights(model) == rest + 2 * 2 * expert + 9 * 32  # with the norms
    assert two.read_bytes - one.read_bytes == pytest.approx(2 * 1.2 * 2 * expert, abs=6)
    assert many.read_bytes - one.read_bytes == 2 * 3 * 2 * expert


def test_a_window_bounds_the_keys_that_a_query_meets():
    model = load_model(str(DATA / "checkpoints/phi3_window.gguf"))
    near, far = (step_cost(model, "f16", StepShape(1, 4, depth)) for depth in (12, 200))
    assert near == far and step_cost(model, "f16", StepShape(1, 4, 0)).multiply_adds < near.multiply_adds


def test_a_draft_head_costs_nothing(tmp_path):
    plain, drafting = (cost(tmp_path, qwen35(draft_head=head), StepShape(1, 1, 0)) for head in (False, True))
    assert drafting == plain


def test_the_slower_of_memory_and_products_is_the_limit():
    limits = Limits(read_bytes_per_s=100, multiply_adds_per_s=1000, few_rows_multiply_adds_per_s=500)
    few, many = StepCost(4, 200, 900), StepCost(40, 200, 10_000)
    assert (limits.bound(few), limits.tokens_per_s(few)) == ("memory", 2)
    assert (limits.bound(many), limits.tokens_per_s(many)) == ("products", 4)
    assert [limits.tokens_per_s(StepCost(rows, 1, 250 * rows)) for rows in (12, 13)] == [2, 4]
