"""How far suffix reuse moves a reply from a cold run's.

usage: python -m bench.suffix_error {smollm,sapling} [--kv-type q8|f16] [--samples N]

A chat of about 2,200 tokens is edited after its first 1,200. Edited messages come from texts of their own, and the
question is about a later one, so the edits are unrelated to it. The cold run's next 64 greedy tokens are then forced
through both paths. Edits change the length by whole pages, so that the control can skip the keys' turn by relabelling.
"""

import argparse
import json
import random
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np

from bench.model_files import smollm
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import PAGE_TOKENS, Cells, Engine, Span
from bonsaiq.protocol.generation import Generation
from bonsaiq.worker.cache import suffix
from bonsaiq.worker.cache.checkpoints import message_boundaries
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.prefix_cache import PrefixCache
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.paths import DATA, SAPLING
from tests.support.reference_model import log_softmax

FORCED_TOKENS, CHAINED_EDITS = 64, 20
# A few edits make most of the first-token change, so its mean needs many samples. Unturned keys show in a few.
SAMPLES, CONTROLLED_SAMPLES = 16, 4
Tokens = list[int]


class Unturned:
    """The control: an engine that moves keys by whole pages without turning them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> object:
        return getattr(self._engine, name)

    def move_cells(self, to: Cells, source: Cells, count: int) -> None:
        to, source = (
            Cells(pages[position // PAGE_TOKENS :], position % PAGE_TOKENS) for pages, position in (to, source)
        )
        self._engine.move_cells(to, source, count)


@dataclass
class Run:
    tokens: Tokens
    logprobs: np.ndarray
    moved: int
    drafts_right: list[bool]


class Lab:
    def __init__(self, name: str, kv_type: str, threads: int | None) -> None:
        self.model = load_model(str(SAPLING if name == "sapling" else smollm()))
        options = {"ctx_size": 3072, "threads": threads, "kv_type": kv_type, "checkpoints": 64, "max_draft_rows": 1}
        self.plan = plan_memory(self.model, slots=1, parking_places=11, **options)
        self.engine = build_engine(self.model, replace(self.plan.capacity, max_logit_rows=FORCED_TOKENS))
        if name == "sapling":  # It knows no other text than its own chats.
            cases = json.loads((DATA / "sapling/reference.json").read_text())[:6]
            sentences = [case["message"]["content"] for case in cases] * 60
            random.Random(0).shuffle(sentences)
            texts = asides = [" ".join(sentences)]
            self.questions = [case["request"]["messages"][-1]["content"] for case in cases[:5]]
        else:
            texts = [(Path(__file__).parent / "data/opticks.txt").read_text(), topics["types"], topics["execmodel"]]
            asides = [topics["debugger"], topics["formatstrings"]]
            self.questions = [
                "Summarise my last passage.",
                "What is the main topic above?",
                "Go on with the last passage.",
            ]
        self.texts, self.asides = ([self.encode(" ".join(text.split())) for text in group] for group in (texts, asides))

    def empty_cache(self) -> None:
        sizes = {"pages": self.plan.pages, "job_states": self.plan.states, "extra_states": self.plan.checkpoints}
        self.cache = PrefixCache(MemoryTier(self.engine, recurrent=self.plan.recurrent, **sizes))

    def encode(self, text: str) -> Tokens:
        return self.model.tokenizer.encode(text, parse_special=True)

    def message(self, role: str, length: int, rng: random.Random, opening: str = "", *, aside: bool = False) -> Tokens:
        start, end = self.encode(f"<|im_start|>{role}\n{opening}"), self.encode("<|im_end|>\n")
        corpus = rng.choice(self.asides if aside else self.texts)
        first = rng.randrange(len(corpus) - length)
        return start + corpus[first : first + length - len(start) - len(end)] + end

    def question(self, text: str) -> Tokens:
        thought = "<think>\n\n</think>\n\n" * self.plan.recurrent
        return self.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{thought}")

    def run(self, prompt: Tokens, forced: Tokens | None = None, **fields: bool) -> Run:
        """Greedy, unless tokens are forced. Without `suffix_reuse`, a hit is a cold run bit for bit."""
        ends, control = set(self.model.card.end_tokens), self.model.tokenizer.control_tokens
        generation = Generation(prompt=tuple(prompt), max_tokens=FORCED_TOKENS, **fields)
        handle = self.cache.open("lab", generation, prompt, message_boundaries(prompt, ends, control))
        tokens, rows, drafts_right = list(prompt), [], []
        while True:
            self.cache.prepare([handle])
            window = handle.window(len(tokens))[:252]
            logit_rows = len(window) if rows else int(window.stop == len(tokens))
            pages = handle.pages(window.stop)
            span = Span(tokens[window.start : window.stop], window.start, pages, handle.state, logit_rows)
            drafting = self.plan.draft_head and rows
            guess = self.engine.draft([span], chained=False).argmax() if drafting else None
            rows += list(log_softmax(self.engine.step([span]).astype(np.float64)))
            handle.commit(tokens, window.stop)
            drafts_right += [guess == rows[-1].argmax()] if drafting else []
            done = len(tokens) - len(prompt)
            if window.stop == len(tokens):
                if done >= (FORCED_TOKENS - 1 if forced is None else len(forced)):
                    break
                ahead = 1 if self.plan.draft_head else FORCED_TOKENS
                tokens += [int(rows[-1].argmax())] if forced is None else forced[done : done + ahead]
        handle.close()
        return Run(tokens[len(prompt) :], np.array(rows), handle.moved, drafts_right)

    def run_exactly(self, prompt: Tokens) -> Run:
        """A cold run's bits, but quicker by the cached system message."""
        run = self.run(prompt)
        self.forget_last_run()
        return run

    def forget_last_run(self) -> None:
        """Or the next run would take its cells from this one."""
        entry = next(reversed(self.cache.tier.cached))
        entry.tokens = np.full(entry.computed, -1, np.int32)


def edited_chats(lab: Lab, system: Tokens, rng: random.Random) -> dict[str, tuple[Tokens, Tokens]]:
    def text(length: int) -> Tokens:
        return lab.message("assistant", length, rng, aside=True)

    def pair(*parts: tuple[Tokens, Tokens]) -> tuple[Tokens, Tokens]:
        question = lab.question(rng.choice(lab.questions))
        old, new = (system + [token for part in parts for token in part[side]] + question for side in (0, 1))
        return old, new

    def kept(length: int) -> tuple[Tokens, Tokens]:
        return (tokens := lab.message("user", length, rng)), tokens

    chats = {
        "replace": pair((text(200), text(72)), kept(400), kept(380)),
        "delete": pair((text(192), []), kept(400), kept(380)),
        "insert": pair(([], text(128)), kept(400), kept(380)),
        "three edits": pair(
            (text(100), text(36)), kept(250), (text(128), []), kept(250), (text(36), text(100)), kept(250)
        ),
    }
    if lab.plan.recurrent:  # a state that is a few tokens off shows only where the question itself is moved
        passage = lab.message("user", 700, rng)[: -len(lab.encode("<|im_end|>\n"))]
        asked = passage + lab.question(" " + rng.choice(lab.questions))[len(lab.encode("<|im_start|>user\n")) :]
        chats["question in a long message"] = system + text(200) + asked, system + text(72) + asked
    return chats


def compare(lab: Lab, system: Tokens, samples: int) -> dict[str, list[tuple[Run, Run]]]:
    results = defaultdict(list)
    for sample in range(samples):
        lab.empty_cache()
        for kind, (old, new) in edited_chats(lab, system, random.Random(sample)).items():
            lab.run(old, [])
            cold = lab.run_exactly(new)
            if not results:
                results["control: cold again"].append((cold, lab.run(new, cold.tokens, cache_prompt=False)))
            variants = {
                kind: nullcontext(),
                "control: heads moved too": patch.object(suffix, "LONGEST_HEAD", 0),
                "control: keys not turned": patch.object(lab.cache.tier, "memory", Unturned(lab.engine)),
            }
            for label, variant in list(variants.items())[: None if sample < CONTROLLED_SAMPLES else 2]:
                with variant:
                    reused = lab.run(new, cold.tokens, suffix_reuse=True)
                assert reused.moved > 400, f"{label}: only {reused.moved} tokens were moved, so little is measured"
                results[label].append((cold, reused))
                lab.forget_last_run()
    return results


def chain(lab: Lab, system: Tokens, seed: int) -> tuple[Run, Run]:
    rng = random.Random(f"chain {seed}")
    rest = lab.message("user", 780, rng) + lab.question(rng.choice(lab.questions))
    prompts = [
        system + lab.message("assistant", rng.randrange(40, 120), rng, aside=True) + rest
        for _ in range(CHAINED_EDITS + 1)
    ]
    lab.empty_cache()
    lab.run(prompts[0], [])
    for prompt in prompts[1:-1]:
        assert lab.run(prompt, [], suffix_reuse=True).moved > 500
    cold = lab.run(prompts[-1], cache_prompt=False)
    return cold, lab.run(prompts[-1], cold.tokens, suffix_reuse=True)


def ask_for_facts(lab: Lab, system: Tokens) -> None:
    rng = random.Random("facts")
    before = lab.message("user", 200, rng, "Remember: my cat is called Biscuit, and my car is green. ")
    after = lab.message("user", 90, rng, "Remember: my car is purple. ")
    rest = lab.message("assistant", 500, rng) + lab.message("user", 250, rng, "Remember: my sister lives in Lisbon. ")
    lab.empty_cache()
    lab.run(system + before + rest + lab.question("Hello."), [])
    print("\n| Fact | Answer | Probability, cold | With reuse |\n|---|---|---:|---:|")
    for where, question, opening, answer in (
        ("in the moved text", "Where does my sister live?", "Your sister lives in", " Lisbon"),
        ("changed by the edit", "What colour is my car?", "Your car is", " purple"),
        ("its old value", "What colour is my car?", "Your car is", " green"),
        ("deleted by the edit", "What is my cat called?", "Your cat is called", " Biscuit"),
    ):
        prompt, tokens = system + after + rest + lab.question(question) + lab.encode(opening), lab.encode(answer)
        runs = lab.run(prompt, tokens, cache_prompt=False), lab.run(prompt, tokens, suffix_reuse=True)
        assert runs[1].moved > 500
        lab.forget_last_run()
        cold, reused = (np.exp(run.logprobs[range(len(tokens)), tokens].sum()) for run in runs)
        print(f"| {where} | {answer.strip()} | {cold:.2g} | {reused:.2g} |")


def report(label: str, pairs: list[tuple[Run, Run]]) -> None:
    cold, reused = (np.array([pair[side].logprobs for pair in pairs]) for side in (0, 1))
    divergence = (np.exp(cold) * (cold - reused)).sum(-1)
    first_change = np.abs(np.take_along_axis(cold - reused, cold.argmax(-1)[..., None], -1))[:, 0, 0]
    error = f" ± {first_change.std(ddof=1) / len(pairs) ** 0.5:.1g}" if len(pairs) > 1 else ""
    change = f"{first_change.mean():.2g}{error} | {first_change.max():.2g}"
    agreement = (cold.argmax(-1) == reused.argmax(-1)).mean()
    rights = ([right for pair in pairs for right in pair[side].drafts_right] for side in (0, 1))
    drafts = " to ".join(f"{np.mean(right):.0%}" for right in rights if right)
    figures = f"{change} | {divergence.mean():.2g} | {np.quantile(divergence, 0.99):.2g} | {agreement:.1%}"
    print(f"| {label} | {len(pairs)} | {figures} | {drafts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["smollm", "sapling"])
    parser.add_argument("--kv-type", choices=["q8", "f16"], default="q8")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    lab = Lab(args.model, args.kv_type, args.threads)
    system = lab.message("system", 1200, random.Random("system"))
    results = compare(lab, system, args.samples)
    edits = [pair for label, pairs in results.items() if not label.startswith("control") for pair in pairs]
    results |= {"all edits": edits, f"{CHAINED_EDITS} chained edits": [chain(lab, system, 0)]}
    print(
        "| Edit | Runs | First-token change | Largest | Mean KL | p99 KL | Top-1 agrees | MTP accepted |\n|---"
        + "|---:" * 7
        + "|"
    )
    for label in sorted(results, key=lambda label: label.startswith("control")):
        report(label, results[label])
    if args.model == "smollm":
        ask_for_facts(lab, system)


if __name__ == "__main__":
    main()
