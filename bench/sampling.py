"""What sampling costs: the chain on a large vocabulary, DRY as history grows, and both as a share of a real step.

usage: python -m bench.sampling [chain] [dry] [step] [--model MODEL] [--threads N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from bonsaiq.models.load import load_model
from bonsaiq.native.sampler import Logits, Sampler
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.events import Done, Failed
from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.sampling import Sampling
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import load
from tests.support.sampling import make_sampler, pack_mask

VOCAB = 248_320
NO_CUTS = {"top_k": 0, "top_p": 1, "min_p": 0}
CHAINS: dict[str, dict[str, Any]] = {
    "default": {},
    "greedy": {"temperature": 0},
    "default, penalties and DRY": {"repeat_penalty": 1.1, "dry_multiplier": 0.8},
    "top_k off": {"top_k": 0},
    "min_p alone": NO_CUTS | {"min_p": 0.05},
    "no cut at all": NO_CUTS,
    "top_n_sigma alone": NO_CUTS | {"top_n_sigma": 1},
    "typical alone": NO_CUTS | {"typical_p": 0.9},
    "Mirostat 1": {"mirostat": 1},
    "Mirostat 2": {"mirostat": 2},
}
JSON_GRAMMAR = r"""
root   ::= "[" blank object ("," blank object){11,} blank "]"
object ::= "{" blank member ("," blank member)* blank "}"
member ::= string ":" blank value
value  ::= object | "[" blank (value ("," blank value)*)? blank "]" | string | number | "true" | "false" | "null"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
blank  ::= [ \n]{0,12}
"""
QUESTION = "List twelve cities as a JSON array, each with its name, country, population and a short description."
REPLY_TOKENS = 256


def median_ms(action: Callable[[Logits], object], rows: list[Logits]) -> float:
    times = []
    for row in rows * 5:
        began = time.perf_counter()
        action(row)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def zipf_rows() -> list[Logits]:
    """A long, flat tail, as a model has at a point where many words would do."""
    random = np.random.default_rng(0)
    return [(15 - 1.3 * np.log(random.permutation(VOCAB) + 1)).astype(np.float32) for _ in range(12)]


def draw_with_logprobs(sampler: Sampler, row: Logits) -> None:
    token = sampler.draw(row)
    sampler.candidates.load(row)
    sampler.candidates.logprobs(token, 5)


def time_chains() -> None:
    rows, random = zipf_rows(), np.random.default_rng(1)
    history = (random.zipf(1.3, 2048) % VOCAB).tolist()
    actions = {name: make_sampler(VOCAB, history, **settings).draw for name, settings in CHAINS.items()}
    default = make_sampler(VOCAB, history)
    actions["default, under a mask of 97%"] = partial(default.draw, mask=pack_mask(random.random(VOCAB) < 0.97))
    actions["default, with 5 log-probabilities"] = partial(draw_with_logprobs, default)
    print(f"\n| One draw from {VOCAB:,} logits | ms |\n|---|---|")
    for name, action in actions.items():
        print(f"| {name} | {median_ms(action, rows):.2f} |")


def time_dry() -> None:
    random, rows = np.random.default_rng(0), [np.zeros(1000, np.float32)] * 20
    print("\n| DRY's history | random tokens, µs | one token repeated, µs |\n|---|---|---|")
    for length in (2048, 8192, 32_768):
        histories = random.integers(1000, size=length).tolist(), [7] * length
        samplers = [make_sampler(1000, history, samplers=("dry",), dry_multiplier=0.8) for history in histories]
        print(f"| {length:,} |", *(f"{1000 * median_ms(sampler.apply, rows):.0f} |" for sampler in samplers))


def decode_times(runner: Runner, generation: Generation) -> dict[str, float]:
    """Stage times per step, in ms, from the first token on."""
    runner.start("job", "bench", generation, ())
    while not any(event.kind != "progress" for update in runner.step() for event in update.events):
        pass
    before = replace(runner.times)
    while not isinstance(last := runner.step()[0].events[-1], Done):
        if isinstance(last, Failed):
            raise SystemExit(last.message)
    spent = {name: total - getattr(before, name) for name, total in asdict(runner.times).items()}
    if last.completion_tokens < REPLY_TOKENS:
        raise SystemExit(f"the reply ended after {last.completion_tokens} tokens, too few to time")
    return {name: 1000 * seconds / spent["steps"] for name, seconds in spent.items()}


def time_steps(model: str, threads: int) -> None:
    loaded = load(load_model(model), slots=2, parking_places=0, ctx_size=2048, threads=threads, kv_type="q8")
    chat = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    plain = Generation(
        prompt=tuple(loaded.tokenizer.encode(chat, parse_special=True)),
        max_tokens=REPLY_TOKENS,
        sampling=Sampling(seed=1, ignore_eos=True),
    )
    both = {"constraint": GbnfSource(text=JSON_GRAMMAR), "sampling": Sampling(seed=1, dry_multiplier=0.8)}
    print(f"\n| {loaded.card.name}, ms per token | step | mask | sampler | other Python | outside the engine |")
    print("|---|---|---|---|---|---|")
    with closing(loaded), closing(Runner(loaded)) as runner:
        for name, generation in {"default": plain, "new JSON grammar and DRY": plain.model_copy(update=both)}.items():
            ms = decode_times(runner, generation)
            outside = ms["step_s"] - ms["engine_s"]
            parts = ms["step_s"], ms["mask_s"], ms["sample_s"], outside - ms["mask_s"] - ms["sample_s"]
            print(f"| {name} |", *(f"{part:.3f} |" for part in parts), f"{outside / ms['step_s']:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["chain", "dry", "step"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    parts = {"chain": time_chains, "dry": time_dry, "step": partial(time_steps, args.model, args.threads)}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is called {unknown.pop()}")
    for part in args.parts:
        parts[part]()


if __name__ == "__main__":
    main()
