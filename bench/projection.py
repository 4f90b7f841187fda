"""Projects how far 16 and 64 threads could speed up a step of the eighth of the 27B, from one core.

The engine cuts its work as for that many threads, and traced_pool.c times each piece. A step takes its serial work,
each parallel run's longest thread, and a barrier for each run. The last column is how fast memory must be to keep up.
"""

import argparse
import ctypes
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/projection"
THREADS = (1, 16, 64)
# Assumed for each share of a run: its cache line goes to its thread and back, as if one at a time.
BARRIER_S = 125e-9
# Rows, the tokens before them, and repeats.
STEPS = {"Decode": (1, 64, 60), "Decode, 8,192 deep": (1, 8192, 60), "Prefill of 256": (256, 0, 4)}


def load_traced_engine() -> ctypes.CDLL:
    """Builds the extension with the traced pool, and imports it in place of the real one."""
    names = ",".join(f"--wrap=bq_pool_{name}" for name in ("new", "free", "run"))
    wrap = f"-Wl,{names} -O2 -I{ROOT}/native/src {ROOT}/bench/traced_pool.c"
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for words in (
        ["-S", ROOT / "native", "-B", FOLDER, "-G", "Ninja", *settings, f"-DCMAKE_MODULE_LINKER_FLAGS={wrap}"],
        ["--build", FOLDER],
    ):
        subprocess.run(["cmake", *words], check=True, stdout=subprocess.DEVNULL, env=tools)
    path = next(FOLDER.glob("_native.*.so"))
    spec = importlib.util.spec_from_file_location("bonsaiq.native._native", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return ctypes.CDLL(str(path))


def traced(library: ctypes.CDLL, step: Callable[[], object]) -> NDArray[np.float64]:
    """The rows of traced_pool.c for one step, and a last one for the serial work after them."""
    runs, clock = ctypes.c_int.in_dll(library, "bq_trace_runs"), ctypes.c_double.in_dll(library, "bq_trace_clock")
    runs.value, clock.value = 0, time.monotonic()
    step()
    after_s = time.monotonic() - clock.value
    return np.vstack([(ctypes.c_double * 4 * runs.value).in_dll(library, "bq_trace"), (after_s, 0, 0, 0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", action="store_true", help="also list each parallel run of a step")
    lists_runs = parser.parse_args().runs
    library = load_traced_engine()
    from bench import model_files
    from bonsaiq.diagnostics.limits import StepShape, step_cost
    from bonsaiq.models.load import load_model
    from bonsaiq.native.engine import PAGE_TOKENS, Span
    from bonsaiq.worker.model.loading import build_engine
    from bonsaiq.worker.model.memory_plan import plan_memory

    model = load_model(str(model_files.bonsai_eighth()))
    with ExitStack() as stack:
        engines = {}
        for threads in THREADS:
            plan = plan_memory(model, slots=1, parking_places=0, ctx_size=8192 + 256, threads=threads, kv_type="q8")
            engines[threads] = engine = stack.enter_context(build_engine(model, plan.capacity))
            engine.step([Span(list(range(PAGE_TOKENS)), 0, [0], 0, 1)])
            for page in range(1, plan.pages):
                engine.copy_page(page, 0)
        print(
            "| Step | Threads | Barriers | Serial | Threads idle | In barriers | Speed-up | GB/s needed |\n"
            + "|---" * 8
            + "|"
        )
        for name, (rows, depth, repeats) in STEPS.items():
            spans = [Span(list(range(rows)), depth, list(range(plan.pages)), 0, 1)]
            samples: dict[int, list[NDArray[np.float64]]] = {threads: [] for threads in engines}
            for _ in range(repeats):
                for threads, engine in engines.items():
                    engine.move_state(0, depth)
                    samples[threads].append(traced(library, partial(engine.step, spans)))
            # An interrupt in any of 64 threads' pieces would pass for a slow thread, so each run counts at its best.
            best = {threads: np.min(found, axis=0) for threads, found in samples.items()}
            alone_s = best.pop(1)[:, :2].sum()
            for threads, runs in best.items():
                print(
                    table_row(
                        name, threads, runs, alone_s, step_cost(model, "q8", StepShape(1, rows, depth)).read_bytes
                    )
                )
                for before_s, work_s, longest_s, items in runs if lists_runs else ():
                    times = f"{before_s * 1e6:.1f} before, {work_s / threads * 1e6:.1f} mean, {longest_s * 1e6:.1f}"
                    print(f"    {items:5.0f} items; µs: {times} longest")


def table_row(name: str, threads: int, runs: NDArray[np.float64], alone_s: float, read_bytes: int) -> str:
    before_s, work_s, longest_s, items = runs.T
    shared = items > 1
    serial_s, barriers_s = before_s.sum() + work_s[~shared].sum(), np.minimum(items[shared], threads).sum() * BARRIER_S
    step_s = serial_s + longest_s[shared].sum() + barriers_s
    idle_s = (longest_s - work_s / threads)[shared].sum()
    shares = " | ".join(f"{part_s / step_s:.0%}" for part_s in (serial_s, idle_s, barriers_s))
    ends = f"{alone_s / step_s:.1f}× | {read_bytes / step_s / 1e9:.0f}"
    return f"| {name} | {threads} | {shared.sum()} | {shares} | {ends} |"


if __name__ == "__main__":
    main()
