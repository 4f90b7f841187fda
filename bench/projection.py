"""Projects how far 16 and 64 threads could speed up a step of the eighth of the 27B, from one core.

The engine cuts its work as for that many threads, and traced_pool.c times each piece. A step takes its serial work,
each parallel run's longest thread, and a barrier for each run. Memory is taken to keep up, which in decode it will not.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/projection"
# Assumed: a barrier passes two contended cache lines through every thread.
BARRIER_S = {1: 0, 16: 2e-6, 64: 8e-6}
# Rows, and the tokens before them.
STEPS = {"Decode": (1, 64), "Decode, 8,192 deep": (1, 8192), "Prefill of 256": (256, 0)}
REPEATS = 3


def load_traced_engine() -> ctypes.Array[ctypes.c_double]:
    """Builds the extension with the traced pool, and imports it in place of the real one."""
    wrap = f"-Wl,--wrap=bq_pool_new,--wrap=bq_pool_run -O2 -I{ROOT}/native/src {ROOT}/bench/traced_pool.c"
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
    return (ctypes.c_double * 3).in_dll(ctypes.CDLL(str(path)), "bq_trace")


def main() -> None:
    trace = load_traced_engine()
    from bench import model_files
    from bonsaiq.models.load import load_model
    from bonsaiq.native.engine import PAGE_TOKENS, Span
    from bonsaiq.worker.model.loading import build_engine
    from bonsaiq.worker.model.memory_plan import plan_memory

    model = load_model(str(model_files.bonsai_eighth()))
    alone_s: dict[str, float] = {}
    print("| Step | Threads | Barriers | Serial | Threads idle | In barriers | Speed-up |\n" + "|---" * 7 + "|")
    for threads, barrier_s in BARRIER_S.items():
        plan = plan_memory(model, slots=1, parking_places=0, ctx_size=8192 + 256, threads=threads, kv_type="q8")
        with build_engine(model, plan.capacity) as engine:
            engine.step([Span(list(range(PAGE_TOKENS)), 0, [0], 0, 1)])
            for page in range(1, plan.pages):
                engine.copy_page(page, 0)
            for name, (rows, depth) in STEPS.items():
                samples = []
                for _ in range(REPEATS):
                    engine.move_state(0, depth)
                    trace[:], began = (0, 0, 0), time.thread_time()
                    engine.step([Span(list(range(rows)), depth, list(range(plan.pages)), 0, 1)])
                    work_s, longest_s, runs = trace
                    serial_s = time.thread_time() - began - work_s
                    step_s = serial_s + longest_s + runs * barrier_s
                    samples.append((step_s, runs, serial_s, longest_s - work_s / threads, runs * barrier_s))
                step_s, runs, *parts_s = min(samples)
                shares = " | ".join(f"{part_s / step_s:.0%}" for part_s in parts_s)
                if threads > 1:
                    print(f"| {name} | {threads} | {runs:.0f} | {shares} | {alone_s[name] / step_s:.1f}× |")
                alone_s.setdefault(name, step_s)


if __name__ == "__main__":
    main()
