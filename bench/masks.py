"""Time grammar masks beside llama.cpp and llguidance, and check that llama.cpp's masks agree with ours.

Every walk starts from a fresh compile and is one that the engine has not seen. `warm` is the next unseen walk on a
grammar that stayed in the cache. llama.cpp gets a fixed time per grammar; ratios use only the steps that it reached.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from bench.masks_workload import Vocabulary, bits, json_walk, random_walk
from bench.peers import Peers, add_peer_options
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.worker.reply.constraints.base import ConstraintError
from bonsaiq.worker.reply.constraints.gbnf import GbnfCompiler

HERE = Path(__file__).parent


@dataclass
class Times:
    """Seconds. A step that an engine did not reach is NaN."""

    compile: list = field(default_factory=list)
    mask: list = field(default_factory=list)
    accept: list = field(default_factory=list)


@dataclass
class Case:
    name: str
    source: GbnfSource
    walks: list
    times: dict = field(default_factory=dict)  # by engine

    @property
    def steps(self):
        return sum(map(len, self.walks))


def timed(times, call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    times.append(time.perf_counter() - start)
    return result


def corpus_cases(folder, rng, vocabulary, compiler, steps):
    for path in sorted(folder.glob("*.gbnf")):
        case = Case(path.stem, GbnfSource(text=path.read_text()), [])
        try:
            while case.steps < steps:
                case.walks.append(random_walk(rng, vocabulary, compiler.create(case.source), steps // 4))
        except ConstraintError:
            continue
        yield case


def time_ours(case, compiler, *, fresh):
    times = Times()
    for number, walk in enumerate(case.walks):
        # The cache is per tenant, so a new tenant gets a fresh compile.
        constraint = timed(times.compile, compiler.create, case.source, f"fresh-{number}" if fresh else "warm")
        for token in walk:
            timed(times.mask, constraint.mask)
            timed(times.accept, constraint.accept, token)
        constraint.close()
    return times


def llguidance_tokenizer(vocabulary):
    class Plain:
        eos_token_id, bos_token_id = vocabulary.end_token, None
        tokens, special_token_ids = vocabulary.pieces, sorted(vocabulary.control_tokens)

        def __call__(self, text):
            return vocabulary.encode(text.decode(errors="replace"), parse_special=False)

    return LLTokenizer(TokenizerWrapper(Plain()))


def time_llguidance(case, tokenizer):
    """Its lexer is greedy and its converter partial, so it drops out of some walks."""
    times = Times()
    mask = np.zeros((tokenizer.vocab_size + 31) // 32, np.uint32)
    try:
        lark = gbnf_to_lark(case.source.text)
    except Exception:
        return Times(mask=[np.nan] * case.steps)
    for walk in case.walks:
        matcher = timed(times.compile, partial(LLMatcher, log_level=0), tokenizer, lark)
        for token in walk:
            if matcher.is_error():
                times.mask.append(np.nan)
                continue
            timed(times.mask, matcher.unsafe_compute_mask_ptr, mask.ctypes.data, mask.nbytes)
            timed(times.accept, matcher.consume_token, token)
    return times


def run_llama(cases, vocabulary, peer_python, seconds):
    """Sets each case's times, and returns each case's masks."""
    step = np.dtype([("seconds", np.float64), ("mask", np.uint8, (len(vocabulary.pieces) + 7) // 8)])
    masks = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocabulary.write_gguf(folder / "vocabulary.gguf")
        work = [{"grammar": case.source.text, "walks": case.walks, "seconds": seconds(case)} for case in cases]
        (folder / "work.json").write_text(json.dumps(work))
        subprocess.run([peer_python, HERE / "masks_peer.py", folder], check=True)
        for index, case in enumerate(cases):
            steps = np.fromfile(folder / f"{index}.steps", step)
            unreached = [np.nan] * (case.steps - len(steps))
            case.times["llama.cpp"] = Times(
                list(np.fromfile(folder / f"{index}.compile")), [*steps["seconds"], *unreached]
            )
            masks.append(steps["mask"])
    return masks


def differences(case, their_masks, vocabulary, compiler):
    """The kind of each difference from llama.cpp's masks. A known fault of llama.cpp starts with "known"."""
    size, theirs = len(vocabulary.pieces), iter(their_masks)
    for walk in case.walks:
        constraint = compiler.create(case.source)
        for token, their_mask in zip(walk, theirs, strict=False):
            ours = bits(constraint.mask(), size)
            for other in np.flatnonzero(ours != bits(their_mask, size)).tolist():
                piece = vocabulary.pieces[other]
                if other in vocabulary.control_tokens and other != vocabulary.end_token and not ours[other]:
                    yield "known: it lets a control token match as text, or end the reply"
                elif not vocabulary.whole[other] and starts_valid_text(piece) == ours[other]:
                    side = "refuses the start of a character that fits" if ours[other] else "allows ill-formed UTF-8"
                    yield f"known: it {side}"
                else:
                    yield f"{case.name}: only {'bonsaiq' if ours[other] else 'llama.cpp'} allows {piece!r}"
            constraint.accept(token)


def starts_valid_text(piece):
    try:
        piece.decode()
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return True


def report(title, cases):
    def pooled(engine, kind):
        return np.array([seconds for case in cases for seconds in getattr(case.times[engine], kind)]) * 1e6

    ours = pooled("fresh", "mask")
    print(f"\n{title}: {len(ours)} steps")
    print(f"  {'':12}{'steps':>6}{'compile p50':>13}{'mask p50':>10}{'p99':>10}{'accept p50':>12}{'p99':>8}  (µs)")
    for engine in cases[0].times:
        masks, accepts = pooled(engine, "mask"), pooled(engine, "accept")
        if not (reached := ~np.isnan(masks)).any():
            print(f"  {engine:12}{0:6}")
            continue
        p50, p99 = np.percentile(masks[reached], [50, 99])
        line = f"  {engine:12}{reached.sum():6}{np.median(pooled(engine, 'compile')):13.0f}{p50:10.1f}{p99:10.1f}"
        line += "{:12.1f}{:8.1f}".format(*np.percentile(accepts, [50, 99])) if len(accepts) else " " * 20
        if engine not in ("fresh", "warm"):
            ratios = np.array([p50, p99]) / np.percentile(ours[reached], [50, 99])
            line += "  {:.2f}x and {:.2f}x our fresh time".format(*ratios)
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=49_152, help="the vocabulary's size, such as 248320")
    parser.add_argument("--corpus", type=Path, help="a folder of .gbnf files")
    parser.add_argument(
        "--steps", type=int, default=400, help="per grammar of the corpus; JSON gets five times as many"
    )
    parser.add_argument("--seconds", type=float, default=2, help="llama.cpp's time per grammar; five times for JSON")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", action="store_true", help="report each grammar of the corpus too")
    add_peer_options(parser)
    args = parser.parse_args()
    peer_python = Peers.of(args).python()

    rng = random.Random(args.seed)
    vocabulary = Vocabulary(args.tokens)
    compiler = GbnfCompiler(vocabulary, [vocabulary.end_token])
    walks = [json_walk(rng, vocabulary, 100) for _ in range(args.steps // 20)]
    json_case = Case("JSON", GbnfSource(text=(HERE / "data/json.gbnf").read_text()), walks)
    corpus = list(corpus_cases(args.corpus, rng, vocabulary, compiler, args.steps)) if args.corpus else []
    cases = [json_case, *corpus]

    tokenizer = llguidance_tokenizer(vocabulary)
    for case in cases:
        case.times["fresh"] = time_ours(case, compiler, fresh=True)
        case.times["warm"] = time_ours(case, compiler, fresh=False)
        case.times["llguidance"] = time_llguidance(case, tokenizer)
    masks = run_llama(cases, vocabulary, peer_python, lambda case: args.seconds * (5 if case is json_case else 1))

    print(f"{len(vocabulary.pieces):,} tokens; {Peers.of(args).library_version()}; llguidance {version('llguidance')}")
    for case in cases if args.each else [json_case]:
        report(case.name, [case])
    if corpus:
        report(f"Corpus of {len(corpus)} grammars", corpus)
    kinds = Counter(
        kind for pair in zip(cases, masks, strict=True) for kind in differences(*pair, vocabulary, compiler)
    )
    print(f"\nDifferences from llama.cpp in {sum(map(len, masks))} masks:")
    for kind, count in kinds.most_common(20):
        print(f"  {count:7} {kind}")
    if not all(kind.startswith("known") for kind in kinds):
        sys.exit("the masks disagree")


if __name__ == "__main__":
    main()
