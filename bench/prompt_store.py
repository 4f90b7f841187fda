"""What the prompt store gains, and what it costs.

    python -m bench.prompt_store [--size 27b|eighth|135M] [--tokens 2048] [--stores folder s3]

For each kind of store, one server reads a prompt cold, and a second finds it stored. A few percent would drown in the
engine's noise, so the cost is taken from timers: the `store` stage of the steps, plus the processor time of all threads
beside the engine's, as if that held it up too. Streams that decode share those steps, and so lose the same part. The S3
server, which `make test-s3` unpacks, runs on the same cores and is not counted.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from bench import model_files
from bench.peers import BUILD
from bench.servers import Server, bonsaiq_server
from bench.speed.contenders import THREADS
from bench.speed.real_size import worker_peak_bytes, worker_process
from bonsaiq.models.load import load_model
from bonsaiq.worker.cache.store.addresses import PAGE, Chain
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.objects import Folder
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.config import Sizing
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support.s3_server import BUCKET, S3Server

MODELS = {
    "27b": model_files.bonsai_full,
    "eighth": model_files.bonsai_eighth,
    "135M": lambda: model_files.smollm("135M"),
}
LEAST_GAIN, MOST_COST, MOST_LOOK_UP_GROWTH = 50, 0.03, 1.5
REPLY_TOKENS = 16


def check(what: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'} {what}", flush=True)
    return met


def metric(server: Server, name: str) -> dict[str, float]:
    return server.worker_metric(f"bonsaiq_worker_{name}")


def first_token(server: Server, prompt: list[int]) -> tuple[float, list[object]]:
    """Seconds until it comes, and the whole reply."""
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": 1, "logprobs": 3}
    stream = server.stream("/v1/completions", body)
    events = [(at, event["choices"][0]["logprobs"]) for at, event in stream.events if event["choices"]]
    timed = [(at, logprobs) for at, logprobs in events if logprobs]
    return timed[0][0] - stream.sent_at, [value for _, logprobs in timed for value in logprobs["token_logprobs"]]


def side_threads_s(server: Server) -> float:
    """The processor time of the worker's threads, less the step's own and the engine's, which are the busiest."""
    worker = worker_process(server)
    times = sorted(thread.user_time + thread.system_time for thread in worker.threads() if thread.id != worker.pid)
    return float(sum(times[: len(times) - (THREADS - 1)]))


def once_written(server: Server) -> None:
    before = None
    while (written := metric(server, "store_written_bytes_total")) != before:
        before = written
        time.sleep(2)


def measure(model: Path, kind: str, tokens: int) -> bool:
    prompt = random.Random(0).choices(range(10, 700), k=tokens)
    sizing = Sizing(slots=2, ctx_size=tokens + 2 * REPLY_TOKENS, threads=THREADS)
    planned = plan_memory(load_model(str(model)), **sizing.plan_options).total_bytes
    with contextlib.ExitStack() as stack:
        url, variables = stack.enter_context(tempfile.TemporaryDirectory(dir=BUILD)), {}
        if kind == "s3":
            url, variables = f"s3://{BUCKET}", stack.enter_context(S3Server(BUILD)).variables
        flags = ["--ctx-size", sizing.ctx_size, "--threads", THREADS, "--cache-store", url, "--cache-store-secret", "s"]
        with bonsaiq_server(model, *flags, environment=variables) as server:
            first_token(server, prompt[-32:])  # so that the engine's threads are the busiest
            before_s, warm_up_s = side_threads_s(server), metric(server, "step_seconds_sum")[""]
            cold_s, cold_reply = first_token(server, prompt)
            once_written(server)
            steps_s = metric(server, "step_seconds_sum")[""] - warm_up_s
            stage_s, write_s = metric(server, "stage_seconds_total")["store"], side_threads_s(server) - before_s
            written, peak = metric(server, "store_written_bytes_total")[""], worker_peak_bytes(server)
        with bonsaiq_server(model, *flags, environment=variables) as server:
            first_token(server, prompt[:8])  # the API loads the model's tokenizer at its first request
            stored_s, reply = first_token(server, prompt)
            found, peak = metric(server, "cache_hit_tokens_total")["store"], max(peak, worker_peak_bytes(server))
    gain, cost = cold_s / stored_s, (stage_s + write_s) / steps_s
    return all(
        [
            check(
                f"{kind}: first token in {stored_s:.2f} s, cold {cold_s:.1f} s: {gain:.0f} times sooner",
                gain >= LEAST_GAIN,
            ),
            check(
                f"{kind}: {found:.0f} of {tokens} tokens found, and the same reply", reply == cold_reply and found > 0
            ),
            check(
                f"{kind}: writing {written / 1e6:.0f} MB took {stage_s:.2f} s of the steps and {write_s:.2f} s beside "
                f"them, {cost:.1%} of their {steps_s:.1f} s",
                cost < MOST_COST,
            ),
            check(f"{kind}: peak memory {peak / 1e9:.2f} GB of {planned / 1e9:.2f} GB planned", peak <= planned),
        ]
    )


def look_up_ms() -> list[float]:
    """Among 1,000 and 10,000 entries that all go on from the prompt's own first page, which is the worst case."""

    def chain(number: int) -> Chain:
        return Chain(bytes(32), "tenant", [0] * 64 + [number] * 2000)

    medians = []
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as folder,
        contextlib.closing(Store(Folder(Path(folder)), "", Health(), size=10**9, ttl_s=3600)) as store,
    ):
        store.write(chain(0).address(64), deque([(PAGE, b"page")])).result()
        for numbers in (range(1, 1000), range(1000, 10_000)):
            for number in numbers:
                store.write(chain(number).address(65 + number % 64), deque([(PAGE, b"page")])).result()
            times = []
            for number in range(10**5, 10**5 + 100):
                began = time.perf_counter()
                store.find(chain(number), PAGE, 0, 0, 2000).result()
                times.append(1000 * (time.perf_counter() - began))
            medians.append(statistics.median(times))
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", choices=MODELS, default="27b")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--stores", nargs="*", choices=["folder", "s3"], default=["folder", "s3"])
    options = parser.parse_args()

    BUILD.mkdir(exist_ok=True)
    results = [measure(MODELS[options.size](), kind, options.tokens) for kind in options.stores]
    few, many = look_up_ms()
    results.append(
        check(
            f"a miss takes {few:.1f} ms among 1,000 entries, {many:.1f} ms among 10,000",
            many < MOST_LOOK_UP_GROWTH * few,
        )
    )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
