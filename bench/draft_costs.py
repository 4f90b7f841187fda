"""What drafts cost at the 27B's size, and the gain that published acceptance rates would then give: an estimate.

usage: python -m bench.draft_costs [--threads N]

The model has the 27B's tensors with random weights, and a Q8_0 head: 7.7 GB. BONSAIQ_ISA chooses the instruction set.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import closing

from bench.model_files import cached
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import PAGE_TOKENS, Engine, Span
from bonsaiq.worker.model.loading import load
from tests.support.bonsai_shape import write_bonsai_shape

DEPTH = 4
ROUNDS = 5
CONTEXT = 2 * PAGE_TOKENS
PROMPT = 8
# The share of drafts accepted at depth 2, as zhaoyilun/bonsai2-27b-mtp-repro reports it for the real model.
PUBLISHED_ACCEPTANCE = {"prose, lowest": 0.48, "overall": 0.68, "code, highest": 0.94}


def measure(engine: Engine) -> tuple[list[float], float]:
    """Median seconds of a step with 0 to DEPTH drafts, and of a call of the head. Every draft is accepted."""
    pages, position, times = list(range(CONTEXT // PAGE_TOKENS)), PROMPT, defaultdict(list)
    engine.step([Span([5] * PROMPT, 0, pages, 0, 1)])
    for drafts in list(range(DEPTH + 1)) * ROUNDS:
        began = time.perf_counter()
        engine.draft([Span([5], position, pages, 0, 1)], chained=False)
        drafted = time.perf_counter()
        engine.step([Span([5] * (drafts + 1), position, pages, 0, drafts + 1, drafts)])
        times["head"].append(drafted - began)
        times[drafts].append(time.perf_counter() - drafted)
        position += drafts + 1
    return [statistics.median(times[drafts]) for drafts in range(DEPTH + 1)], statistics.median(times["head"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    path = cached("full-PQ2_0-mtp.gguf", lambda path: write_bonsai_shape(path, mtp=True))
    sizes = {"slots": 1, "parking_places": 0, "checkpoints": 0, "ctx_size": CONTEXT, "max_draft_rows": DEPTH}
    with closing(load(load_model(str(path)), **sizes, threads=args.threads, kv_type="q8")) as loaded:
        steps_s, head_s = measure(loaded.engine)
        print(f"{loaded.engine.instruction_set}: one draft of the head takes {1000 * head_s:.0f} ms")
    print(f"A step of 1 to {DEPTH + 1} rows takes", ", ".join(f"{1000 * step_s:.0f}" for step_s in steps_s), "ms")
    print("| Estimated gain | Acceptance | Depth 1 | 2 | 3 | 4 |\n|---|---|---|---|---|---|")
    for name, share in PUBLISHED_ACCEPTANCE.items():
        # The chance p of each single draft, from (p + p²) / 2 = share.
        chance = ((1 + 8 * share) ** 0.5 - 1) / 2
        gains = [
            sum(chance**kept for kept in range(depth + 1)) * steps_s[0] / (steps_s[depth] + depth * head_s)
            for depth in range(1, DEPTH + 1)
        ]
        print(f"| {name} | {share:.0%} |", *(f"{gain:.2f} |" for gain in gains))


if __name__ == "__main__":
    main()
