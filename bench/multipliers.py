"""How busy a prefill keeps the CPU's multipliers, in attention and in the products of Q8_0 and Q4_K.

The order of sums fixes the fewest multiplying instructions that a stage can do with. Zen 3 and 4 start all of them on
the same two ports, and at the rate of an FMA of the same width, which a probe times in turn with the engine. On another
CPU the shares are only a guide.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

from bench.products import MANY_ROWS, MULTIPLIED_WEIGHTS, product_seconds, random_engine
from bonsaiq.models.description import TensorType
from bonsaiq.native.engine import PAGE_TOKENS, Engine, Span, instruction_sets
from bonsaiq.native.probe import Probe
from tests.support.random_models import llama

# Instructions for one lane. For a group of 32 columns: its dot products, what widens them, and the FMAs that scale it.
GROUP_INSTRUCTIONS = {
    "avx512": {TensorType.Q8_0: 8 + 2, TensorType.Q4_K: 8 + 3},
    "avx2": {TensorType.Q8_0: 8 + 8 + 2, TensorType.Q4_K: 8 + 1 + 3},
}
# For a score: the exponential, and the value's scale.
WEIGHT_INSTRUCTIONS = 12
DEPTH, ROWS = 4096, 128
HEADS = {"SmolLM2-135M": (9, 3, 64), "the 27B": (24, 4, 256)}


def attention_seconds(engine: Engine, pages: list[int]) -> float:
    before = engine.stage_seconds()["attention"]
    engine.step([Span(list(range(ROWS)), DEPTH, pages, 0, ROWS)])
    return engine.stage_seconds()["attention"] - before


def report(name: str, probe: Probe, seconds: Callable[[], float], multiply_adds: float, instructions: float) -> None:
    """The machine's speed drifts, so each timing is set beside the probe's just before it."""
    samples = [(probe.float_multiply_adds_per_s(), seconds()) for _ in range(15)]
    rate = statistics.median(multiply_adds / took_s for _, took_s in samples)
    share = statistics.median(instructions / peak / took_s for peak, took_s in samples)
    print(f"| {name} | {rate / 1e9:.0f} | {share:.0%} |")


def main() -> None:
    sets = [name for name in instruction_sets() if name in GROUP_INSTRUCTIONS]
    if not sets:
        raise SystemExit("the instructions are counted only for avx512 and avx2, and this CPU has neither")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", choices=sets, default=sets[0])
    isa = parser.parse_args().isa
    per_group = GROUP_INSTRUCTIONS[isa]

    print(f"| {isa} | GMAC/s | Multipliers busy |\n|---|---|---|")
    with Probe(2, 2**20, isa) as probe:
        for name, (heads, kv_heads, size) in HEADS.items():
            shape = llama(2, width=256, ffn_width=256, heads=heads, kv_heads=kv_heads, head_size=size)
            pages = list(range((DEPTH + ROWS) // PAGE_TOKENS))
            with random_engine(TensorType.Q8_0, isa, 2, shape, len(pages)) as engine:
                engine.step([Span(list(range(PAGE_TOKENS)), 0, pages, 0, 0)])
                for page in pages[1:]:
                    engine.copy_page(page, 0)
                scores = len(shape.layers) * heads * sum(range(DEPTH + 1, DEPTH + ROWS + 1))
                each = size // 32 * per_group[TensorType.Q8_0] + WEIGHT_INSTRUCTIONS + size
                timer = partial(attention_seconds, engine, pages)
                report(f"Attention, with the heads of {name}", probe, timer, scores * 2 * size, scores * each)
        for kind, each in per_group.items():
            with random_engine(kind, isa, 2) as engine:
                products, timer = MANY_ROWS * MULTIPLIED_WEIGHTS, partial(product_seconds, engine, MANY_ROWS)
                report(f"Products, {kind.name}", probe, timer, products, products / 32 * each)


if __name__ == "__main__":
    main()
