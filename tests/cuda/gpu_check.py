"""On a machine with a card: parity, invariance, compute-sanitizer and the benchmark, written up in one report."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bonsaiq.models.load import load_model
from bonsaiq.native.engine import Span
from bonsaiq.native.gpu import open_gpu
from bonsaiq.native.handle import NativeError
from bonsaiq.worker.model.loading import load
from tests.support.bonsai_shape import write_bonsai_shape
from tests.support.paths import ROOT
from tests.support.service import Serve

PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--timeout=3600"]
SELF_CHECK = [sys.executable, "-c", "from bonsaiq.diagnostics.gpu_self_check import check_kernels; check_kernels()"]
ENGINE_TESTS = [f"tests/native/test_{name}.py" for name in ("engine_parity", "engine_promise", "moved_cells")]


def sanitizer(tool, command):
    return ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command]


CHECKS = {
    "The start-up self-check": SELF_CHECK,
    "The CPU's bits, refusals and a served reply": [*PYTEST, "tests/cuda"],
    "Parity and invariance": [*PYTEST, *ENGINE_TESTS, "-k", "not instruction_set"],
    "compute-sanitizer: memcheck of every type and shape": sanitizer(
        "memcheck", [*PYTEST, "tests/cuda/test_same_bits.py"]
    ),
    **{f"compute-sanitizer: {tool}": sanitizer(tool, SELF_CHECK) for tool in ("memcheck", "racecheck", "synccheck")},
}
# Sequences, tokens of each, and the goal in tokens a second for the 27B's shape on an H100.
WORKLOADS = {"decode": (1, 1, 250), "decode, 4 streams": (4, 1, None), "prefill": (1, 256, 4000)}
REQUEST = {"prompt": list(range(512)), "n_predict": 128, "ignore_eos": True, "cache_prompt": False, "seed": 1}


def run_check(name):
    """Whether it passed, and its last words."""
    command, began = CHECKS[name], time.perf_counter()
    if not shutil.which(command[0]):
        return False, f"{command[0]} is not on the PATH"
    environment = os.environ | {"BONSAIQ_TEST_DEVICE": "cuda"}
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(f"{name}: {'FAILED' if result.returncode else 'passed'} in {time.perf_counter() - began:.0f} s", flush=True)
    return not result.returncode, "\n".join(result.stdout.decode(errors="replace").splitlines()[-30:])


def benchmark(model, steps):
    """Table rows. Each workload reads on from where its last step ended, after one step that is not timed."""
    sizes = {"slots": 4, "parking_places": 0, "ctx_size": 256 * (steps + 1), "checkpoints": 0}
    loaded = load(load_model(str(model)), **sizes, threads=None, kv_type="q8", device="cuda")
    pages = loaded.plan.pages // loaded.plan.states
    with loaded.engine as engine:
        for name, (sequences, tokens, goal) in WORKLOADS.items():
            times_s = []
            for position in range(0, tokens * (steps + 1), tokens):
                piece = [37 * (position + i) % engine.vocab_size for i in range(tokens)]
                spans = [Span(piece, position, list(range(s * pages, (s + 1) * pages)), s, 1) for s in range(sequences)]
                began = time.perf_counter()
                engine.step(spans)
                times_s.append(time.perf_counter() - began)
            yield f"| {name} | {sequences * tokens / statistics.median(times_s[1:]):,.0f} | {goal or ''} |"


def served(model):
    """Table rows for a whole request, without drafts. The first is not timed."""
    with Serve("--device", "cuda", "--ctx-size", 1024, model=model, environment={"BONSAIQ_DRAFT": "0"}) as service:
        replies = [service.http.post("/completion", json=REQUEST).raise_for_status().json() for _ in range(4)]
    for name, key in ("prefill", "prompt_per_second"), ("decode", "predicted_per_second"):
        rate = statistics.median(reply["timings"][key] for reply in replies[1:])
        yield f"| {name}, through `bonsaiq serve` | {rate:,.0f} | |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="what to time; by default a 7 GB file of the 27B's shape, with random weights")
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each workload")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    options = parser.parse_args()
    try:
        gpu = open_gpu()
    except NativeError as error:
        sys.exit(f"gpu-check: {error}")

    lines, failures = [f"# GPU check on {gpu.name}"], 0
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        results = list(pool.map(run_check, CHECKS))
    for name, (passed, output) in zip(CHECKS, results, strict=True):
        failures += not passed
        lines += ["", f"## {name}: {'passed' if passed else 'FAILED'}", "", "```", output, "```"]
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("\n".join(lines) + "\n")  # now, in case the benchmark fails
    if failures:
        sys.exit(f"gpu-check: {failures} of {len(CHECKS)} checks failed, so nothing was timed; see {options.report}")

    lines += ["", f"## Speed of {options.model or 'the shape of Bonsai 2 27B'}", ""]
    lines += ["| Workload | Tokens a second | Goal for the 27B on an H100 |", "|---|---|---|"]
    with tempfile.TemporaryDirectory(dir=options.report.parent) as folder:
        model = options.model or write_bonsai_shape(Path(folder) / "shape.gguf")
        lines += benchmark(model, options.steps)
        lines += served(model)
    options.report.write_text("\n".join(lines) + "\n")
    print(f"All checks passed; see {options.report}")


if __name__ == "__main__":
    main()
