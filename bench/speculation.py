"""Tokens a second with automatic drafts, against none. Both runs must give the same reply.

usage: python -m bench.speculation [rewrite] [json] [prose] [--model MODEL] [--tokens N] [--temperature T]
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing

from bench.speculation_prompts import WORKLOADS
from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.models.load import load_model
from bonsaiq.protocol.generation import Generation
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.support.runner import Driver, generation


def decode_side_by_side(request: Generation, *drivers: Driver) -> list[float]:
    """Seconds from first token to last. Whichever is behind takes the next step, so both meet the same noise."""
    logs = [driver.start("job", request) for driver in drivers]
    seconds = [0.0] * len(drivers)
    while going := [index for index, log in enumerate(logs) if not log.ended]:
        index = min(going, key=lambda index: len(logs[index].tokens))
        decoding, began = bool(logs[index].tokens), time.perf_counter()
        drivers[index].step()
        seconds[index] += decoding * (time.perf_counter() - began)
    return seconds


def compare(name: str, tokenizer: Tokenizer, plain: Driver, drafting: Driver, args: argparse.Namespace) -> None:
    ratios, verified, accepted = [], 0, 0
    for index, (question, schema) in enumerate(WORKLOADS[name]):
        chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        request = generation(
            tokenizer.encode(chat, parse_special=True),
            args.tokens,
            constraint=schema and schema_source(schema),
            temperature=args.temperature,
            seed=index,
        )
        plain_s, drafting_s = decode_side_by_side(request, plain, drafting)
        if plain.logs["job"].reply != drafting.logs["job"].reply:
            raise SystemExit(f"drafts changed the reply to: {question}")
        done = drafting.logs["job"][-1]
        ratios.append(plain_s / drafting_s)
        verified += done.draft_tokens
        accepted += done.accepted_draft_tokens
    each = " ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"| {name} | {statistics.median(ratios):.2f} | {accepted} of {verified} | {each} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()}")
    model = load_model(args.model)
    sizes = {"slots": 1, "parking_places": 0, "ctx_size": 1024 + args.tokens, "threads": args.threads}
    print("| Workload | Median speed-up | Drafts accepted | Each prompt |\n|---|---|---|---|")
    with ExitStack() as stack:
        drivers = []
        for rows in (0, MAX_DRAFT_ROWS):
            loaded = stack.enter_context(closing(load(model, **sizes, kv_type="q8", max_draft_rows=rows)))
            drivers.append(Driver(stack.enter_context(closing(Runner(loaded)))))
        for name in args.workloads:
            compare(name, model.tokenizer, *drivers, args)


if __name__ == "__main__":
    main()
