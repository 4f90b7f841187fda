"""The matrix products alone, by weight type and number of rows, on random weights too large for any cache.

A few rows are bound by memory, and are given in GB of the file's weights a second. A large batch is bound by
arithmetic, and is given in billions of multiply-adds a second. Types take turns, so that they share the noise.
"""

import argparse
import math
import statistics

import numpy as np

from bonsaiq.models.architecture import Architecture
from bonsaiq.models.description import TensorType
from bonsaiq.models.roles import split_name, tensor_shapes
from bonsaiq.native.engine import Capacity, Engine, Span, TensorLayout, instruction_sets
from bonsaiq.worker.model.geometry import geometry_of
from tests.support.random_models import llama

SHAPE = llama(4, width=2048, ffn_width=8192, heads=32, kv_heads=8, head_size=64)
FEW_ROWS, MANY_ROWS = (1, 2, 4, 5, 8, 12), 132
MATRICES = {name: shape for name, shape in tensor_shapes(SHAPE).items() if len(shape) == 2}
MULTIPLIED_WEIGHTS = sum(math.prod(shape) for name, shape in MATRICES.items() if name != "token_embd.weight")


def random_engine(
    kind: TensorType, instruction_set: str, threads: int, architecture: Architecture = SHAPE, pages: int = 3
) -> Engine:
    layouts = {
        name: TensorLayout(kind.name, shape[1], shape[0]) if len(shape) == 2 else TensorLayout("F32", 1, shape[0])
        for name, shape in tensor_shapes(architecture).items()
    }
    weight_bytes = sum(layout.loaded_bytes for layout in layouts.values())
    capacity = Capacity("q8", threads, MANY_ROWS, MANY_ROWS, pages=pages, weight_bytes=weight_bytes)
    engine = Engine(geometry_of(architecture), capacity, instruction_set)
    # Any two bytes make a small f16, so scales are finite wherever the type keeps them.
    largest = kind.size_bytes(max(layout.rows * layout.columns for layout in layouts.values()))
    noise = (np.random.default_rng(0).integers(0, 1 << 16, largest // 2, np.uint16) & 0x8FFF).view(np.uint8)
    for name, layout in layouts.items():
        ones = np.ones(layout.columns, np.float32).view(np.uint8)
        data = noise[: kind.size_bytes(layout.rows * layout.columns)] if layout.rows > 1 else ones
        engine.load(*split_name(name), layout, data)
    engine.seal()
    return engine


def product_seconds(engine: Engine, rows: int) -> float:
    before = engine.stage_seconds()["products"]
    engine.step([Span(list(range(rows)), 0, [0, 1, 2], 0, rows)])
    return engine.stage_seconds()["products"] - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    quantised = [kind.name for kind in TensorType if kind.value[0] > 1]
    parser.add_argument("--types", nargs="+", choices=quantised, default=quantised)
    parser.add_argument("--isa", choices=instruction_sets(), default=instruction_sets()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    engines = {name: random_engine(TensorType[name], args.isa, args.threads) for name in args.types}
    times = {(name, rows): [] for rows in (*FEW_ROWS, MANY_ROWS) for name in engines}
    for _ in range(args.repeats):
        for (name, rows), samples in times.items():
            samples.append(product_seconds(engines[name], rows))

    print(f"| {args.isa} | 1 row, GB/s | " + " | ".join(map(str, FEW_ROWS[1:])) + f" | {MANY_ROWS} rows, GMAC/s |")
    print("|---" * (len(FEW_ROWS) + 2) + "|")
    for name in engines:
        gigabytes = TensorType[name].size_bytes(MULTIPLIED_WEIGHTS) / 1e9
        rates = [f"{gigabytes / statistics.median(times[name, rows]):.1f}" for rows in FEW_ROWS]
        batch = MANY_ROWS * MULTIPLIED_WEIGHTS / 1e9 / statistics.median(times[name, MANY_ROWS])
        print(f"| {name} | {' | '.join(rates)} | {batch:.0f} |")


if __name__ == "__main__":
    main()
