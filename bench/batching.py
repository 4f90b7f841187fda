"""What reading a long prompt costs a neighbour that is decoding, and what the neighbour costs the prompt.

usage: python -m bench.batching [--model MODEL] [--threads N] [--prompt TOKENS]
"""

import argparse
import time
from contextlib import closing

import numpy as np

from bonsaiq.models.load import load_model
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.support.runner import Driver, Log, generation

DECODE_STEPS = 40


def step_times_s(driver: Driver, log: Log, tokens: int) -> list[float]:
    """Of each step until `log` has that many tokens."""
    times = []
    while len(log.tokens) < tokens and not log.ended:
        began = time.perf_counter()
        driver.step()
        times.append(time.perf_counter() - began)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=1024)
    args = parser.parse_args()
    ctx_size = 2 * (args.prompt + DECODE_STEPS)
    model = load_model(args.model)
    loaded = load(model, slots=2, parking_places=0, ctx_size=ctx_size, threads=args.threads, kv_type="q8")
    long_prompt = generation([37 * i % 740 for i in range(args.prompt)], 1)
    with closing(loaded), closing(Runner(loaded)) as runner:
        driver = Driver(runner)
        reading = step_times_s(driver, driver.start("reader", long_prompt), 1)
        neighbour = driver.start("neighbour", generation([5], ctx_size - 1, ignore_eos=True))
        decoding = step_times_s(driver, neighbour, DECODE_STEPS)
        both = step_times_s(driver, driver.start("reader", long_prompt), 1)
    print(f"| {loaded.card.name} | median step, ms | p95, ms | prompt tokens/s |\n|---|---|---|---|")
    for name, times, read in [
        ("Decoding", decoding, 0),
        ("Reading", reading, args.prompt),
        ("Both", both, args.prompt),
    ]:
        median_ms, p95_ms = 1000 * np.percentile(times, [50, 95])
        print(f"| {name} | {median_ms:.1f} | {p95_ms:.1f} | {read / sum(times):.0f} |")


if __name__ == "__main__":
    main()
