"""What split prefill costs where it cannot help: on a busy fleet, and when a worker fails.

python -m bench.split_costs [--rounds 3] [--tokens 3072]
"""

import argparse
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

from bench.model_files import smollm
from bench.split_fleet import PinnedFleet
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.worker.cache.store.recording import PROGRESS_TOKENS
from tests.support.redis_server import wait_until

CLIENTS, REQUESTS, PROMPT_TOKENS, REPLY_TOKENS = 8, 12, 640, 16
LIGHT_EVERY_S = 0.3
LEASE_S = 2
FAULTS = [("partner", signal.SIGSTOP), ("partner", signal.SIGKILL), ("owner", signal.SIGKILL)]


def flood(fleet: PinnedFleet) -> tuple[float, float]:
    """Tokens a second for two tenants' long prompts, and the median seconds of a third's short requests meanwhile."""
    began, light_s = time.perf_counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        jobs = [pool.submit(fleet.complete, PROMPT_TOKENS, REPLY_TOKENS, f"flood{n % 2}") for n in range(REQUESTS)]
        while wait(jobs, LIGHT_EVERY_S).not_done:
            light_s.append(fleet.complete(4, 4, "light")[0])
        for job in jobs:
            job.result()
    return REQUESTS * (PROMPT_TOKENS + REPLY_TOKENS) / (time.perf_counter() - began), statistics.median(light_s)


def compare_busy_fleets(model: Path, rounds: int) -> None:
    with ExitStack() as stack:
        fleets = {mode: stack.enter_context(PinnedFleet(model, 1024)) for mode in ("off", "auto")}
        for mode, fleet in [*fleets.items()] * 2:
            fleet.add_worker("--split-prefill", mode)
        samples: dict[str, list[tuple[float, float]]] = {mode: [] for mode in fleets}
        for number in range(rounds):
            for mode in sorted(fleets, reverse=number % 2 == 1):
                samples[mode].append(flood(fleets[mode]))
    for mode, found in samples.items():
        rates, waits_s = zip(*found, strict=True)
        print(
            f"Busy, --split-prefill {mode}: {statistics.median(rates):.0f} tokens a second (from {min(rates):.0f} to "
            f"{max(rates):.0f}); a light tenant's request takes {statistics.median(waits_s):.2f} s"
        )


def first_token_despite(fleet: PinnedFleet, tokens: int, role: str, signum: signal.Signals, after_s: float) -> float:
    def line() -> dict[str, str] | None:
        for owner in fleet.workers:
            if partner := fleet.redis.client.srandmember(f"{OWN_PREFIX}partners:{owner.name}"):
                return {"owner": owner.name, "partner": partner.decode()}
        return None

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fleet.complete, tokens)
        time.sleep(after_s)
        name = wait_until(line, "a line", timeout_s=after_s)[role]
        (victim,) = (worker for worker in fleet.workers if worker.name == name)
        victim.signal(signum)
        seconds, _ = reply.result()
    victim.signal(signal.SIGKILL)
    victim.wait()
    return seconds


def time_faults(model: Path, tokens: int) -> None:
    with PinnedFleet(model, tokens + 64) as fleet:
        fleet.add_worker("--lease", LEASE_S)
        fleet.complete(PROMPT_TOKENS)
        alone_s, _ = fleet.complete(tokens)
        bound_s = alone_s * (1 + PROGRESS_TOKENS / tokens) + LEASE_S
        print(f"{tokens:,} tokens alone: {alone_s:.1f} s; with a lease and {PROGRESS_TOKENS} more: {bound_s:.1f} s")
        for role, signum in FAULTS:
            fleet.add_worker("--lease", LEASE_S)
            seconds = first_token_despite(fleet, tokens, role, signum, alone_s / 4)
            print(f"  {signum.name} to the {role}: {seconds:.1f} s ({'met' if seconds <= bound_s else 'MISSED'})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="of the busy fleet; 0 leaves it out")
    parser.add_argument("--tokens", type=int, default=3072, help="of the prompt that meets a fault")
    args = parser.parse_args()
    model = smollm("135M")
    if args.rounds:
        compare_busy_fleets(model, args.rounds)
    time_faults(model, args.tokens)


if __name__ == "__main__":
    main()
