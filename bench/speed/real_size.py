"""The whole 27B shape, a 7.2 GB file: how soon it serves, how much memory it takes, and how fast it decodes."""

import re
import statistics
import tempfile
from pathlib import Path

import psutil

from bench import model_files
from bench.servers import Server, bonsaiq_server
from bench.speed.contenders import THREADS, Lengths, Settings, interleave, our_server, through_http
from bench.speed.rates import EIGHTH_LENGTHS
from bench.speed.results import Check, Result
from bonsaiq.models.load import load_model
from bonsaiq.worker.config import Sizing
from bonsaiq.worker.model.memory_plan import MemoryPlan, plan_memory

SLOTS, CTX_SIZE = 2, 4096
FLAGS = ("--slots", SLOTS, "--ctx-size", CTX_SIZE, "--threads", THREADS)
READY_TARGET_S, MEMORY_TARGET_BYTES, DECODE_TOLERANCE = 15, 9e9, 0.1


def real_size(settings: Settings) -> Result:
    path = model_files.bonsai_full()
    plan = worker_plan(path)
    warm_page_cache(path)
    lengths = Lengths(decode_steps=EIGHTH_LENGTHS.decode_steps // 3)
    with tempfile.TemporaryDirectory() as cache:
        # A worker's first start on a file also computes its digest, which it keeps here.
        environment = {"XDG_CACHE_HOME": cache}
        with bonsaiq_server(path, *FLAGS, environment=environment) as first:
            fullest_bytes = fullest_worker_bytes(first, plan)
        options = {"slots": SLOTS, "ctx_size": CTX_SIZE, "environment": environment}
        with our_server(path, **options) as full, our_server(model_files.bonsai_eighth(), **options) as eighth:
            contenders = {"full": through_http(full, lengths), "eighth": through_http(eighth, EIGHTH_LENGTHS)}
            samples = interleave(contenders, ["decode"], settings.rounds)
            prefill = statistics.median(contenders["full"]("prefill")["prefill"] for _ in range(settings.rounds))
            peak_bytes = worker_peak_bytes(full)
    decode, predicted = statistics.median(samples["full"]["decode"]), statistics.median(samples["eighth"]["decode"]) / 8
    return Result(
        whole_27b={"decode": decode, "prefill": prefill},
        checks=[
            Check(
                what="The 27B shape: from `bonsaiq serve` to ready, warm page cache",
                figure=f"{full.ready_s:.1f} s; {first.ready_s:.1f} s the first time",
                target=f"under {READY_TARGET_S} s",
                met=max(first.ready_s, full.ready_s) < READY_TARGET_S,
            ),
            Check(
                what=f"The 27B shape: the worker's peak resident memory, {SLOTS} slots of {CTX_SIZE:,} tokens",
                figure=f"{peak_bytes / 1e9:.2f} GB",
                target=f"under {MEMORY_TARGET_BYTES / 1e9:.0f} GB",
                met=peak_bytes < MEMORY_TARGET_BYTES,
            ),
            Check(
                what="The 27B shape: the same once every buffer, the parking places' too, has been used",
                figure=f"{fullest_bytes / 1e9:.2f} GB",
                target=f"within the {plan.total_bytes / 1e9:.2f} GB that the worker plans",
                met=fullest_bytes <= plan.total_bytes,
            ),
            Check(
                what="The 27B shape: decode, tokens a second",
                figure=f"{decode:.2f}; the eighth predicts {predicted:.2f} ({decode / predicted - 1:+.0%})",
                target=f"within {DECODE_TOLERANCE:.0%}",
                met=abs(decode / predicted - 1) <= DECODE_TOLERANCE,
            ),
            Check(what="The 27B shape: prefill, tokens a second", figure=f"{prefill:.1f}"),
        ],
    )


def warm_page_cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(2**24)
        while file.readinto(buffer):
            pass


def worker_process(server: Server) -> psutil.Process:
    (worker,) = (child for child in psutil.Process(server.pid).children() if "worker" in child.cmdline())
    return worker


def worker_peak_bytes(server: Server) -> int:
    status = Path(f"/proc/{worker_process(server).pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def worker_plan(path: Path) -> MemoryPlan:
    return plan_memory(load_model(str(path)), **Sizing(slots=SLOTS, ctx_size=CTX_SIZE, threads=THREADS).plan_options)


def fullest_worker_bytes(fresh: Server, plan: MemoryPlan) -> int:
    """A worker that has run no job, plus what becomes resident only when used: all its KV pages, recurrent states,
    checkpoints, scratch and the prompt store's buffers. Really filling them would take an hour."""
    unused_bytes = plan.kv_bytes + plan.state_bytes + plan.sizes.scratch_bytes + plan.store_bytes
    return int(worker_process(fresh).memory_info().rss) + unused_bytes
