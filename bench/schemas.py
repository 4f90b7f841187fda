"""How many real schemas are enforced exactly, what is refused, and what their masks cost beside llguidance alone.

python -m bench.schemas corpus FOLDER   # holds schemas.jsonl, a sample of JSONSchemaBench's maskbench
python -m bench.schemas suite FOLDER    # the JSON Schema Test Suite, draft 2020-12
python -m bench.schemas masks FOLDER
"""

import argparse
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
from llguidance import LLMatcher

from bonsaiq.grammar.schema.compile import schema_source
from bonsaiq.grammar.schema.engine import HEADER
from bonsaiq.models.load import load_model
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.worker.reply.constraints.base import ConstraintError
from bonsaiq.worker.reply.constraints.guidance import GuidanceCompiler
from tests.support.paths import SMOLLM
from tests.support.schemas import PRINTERS, dumps, judge, real_schemas, suite_groups

OUTCOMES = ("right", "narrow", "refused", "unsound")


def cause(message):
    if "unsatisfiable" in message:
        return "no value is valid"
    if "never fetched" in message:
        return "a reference to another document"
    keyword = re.search("`[^`]+`", message)
    return keyword.group() if keyword else message


def report_verdicts(cases, verbose):
    for printer in PRINTERS:
        verdicts = [judge(case, printer) for case in cases]
        counts = Counter(verdict.outcome for verdict in verdicts)
        print(f"{printer}: " + ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
        for name, count in Counter(cause(v.detail) for v in verdicts if v.outcome == "refused").most_common():
            print(f"  refused {count:3}  {name}")
        for verdict in verdicts:
            if verdict.outcome == "unsound" or (verbose and verdict.outcome != "right"):
                print(f"  {verdict.outcome} {verdict.name}: {verdict.detail}")


def time_walk(compiler, source, tokens):
    """Microseconds to compile and for each mask of a first walk, or None if the grammar does not take these tokens."""
    try:
        started = time.perf_counter()
        constraint = compiler.create(source)
        times = [time.perf_counter() - started]
        for token in tokens:
            started = time.perf_counter()
            constraint.mask()
            times.append(time.perf_counter() - started)
            constraint.accept(token)
    except ConstraintError:
        return None
    return np.array(times) * 1e6


def report_masks(cases, model):
    """llguidance's own JSON compiler fixes the order of keys, so the ratio bounds the cost of taking any order."""
    loaded = load_model(model)
    compiler = GuidanceCompiler(loaded.tokenizer, [min(loaded.tokenizer.control_tokens)])
    walks = {"bonsaiq": [], "llguidance": []}
    translations = []
    for case in cases:
        started = time.perf_counter()
        try:
            ours = schema_source(case["schema"])
        except InvalidRequest:
            continue
        translations.append((time.perf_counter() - started) * 1e6)
        theirs = LarkSource(text=f"{HEADER}start: %json {dumps(case['schema'])}")
        if LLMatcher.validate_grammar(theirs.text):
            continue
        for test in (test for test in case["tests"] if test["valid"]):
            tokens = loaded.tokenizer.encode(dumps(test["data"]), parse_special=False)
            timed = [time_walk(compiler, source, tokens) for source in (ours, theirs)]
            if all(times is not None for times in timed):
                for name, times in zip(walks, timed, strict=True):
                    walks[name].append(times)

    def row(label, times):
        p50, p99 = np.percentile(times, [50, 99])
        print(f"{label:28}{p50:9.0f}{p99:9.0f}{np.mean(times):9.0f}{np.max(times):9.0f}")

    masks = {name: np.concatenate([times[1:] for times in found]) for name, found in walks.items()}
    print(f"{len(walks['bonsaiq'])} instances that both take, {len(masks['bonsaiq'])} masks, each from a fresh compile")
    print(f"{'microseconds':28}{'p50':>9}{'p99':>9}{'mean':>9}{'max':>9}")
    row("schema to grammar (API)", translations)
    for name, found in walks.items():
        row(f"compile, {name}", [times[0] for times in found])
        row(f"mask, {name}", masks[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=["corpus", "suite", "masks"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="whose vocabulary the masks cover")
    parser.add_argument("--verbose", action="store_true", help="list every schema that is not right")
    args = parser.parse_args()
    cases = suite_groups(args.folder) if args.report == "suite" else real_schemas(args.folder)
    if args.report == "masks":
        report_masks(cases, args.model)
    else:
        report_verdicts(cases, args.verbose)


if __name__ == "__main__":
    main()
