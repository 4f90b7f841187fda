"""Times bonsaiq beside llama.cpp and the machine's limits. Run it on an idle machine."""

import argparse
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from bench.llama_bench import LlamaBench
from bench.peers import BUILD, Peers, add_peer_options
from bench.speed import program_peer, rates
from bench.speed.chart import chart
from bench.speed.chat import chat
from bench.speed.contenders import THREADS, Settings
from bench.speed.overhead import overhead
from bench.speed.real_size import real_size
from bench.speed.report import by_instruction_set, fill_in, sections
from bench.speed.results import Result
from bench.speed.threads import threads
from bonsaiq.native.engine import instruction_sets

ROOT, SAVED = BUILD.parent, BUILD / "speed"
PUBLISHED_ROUNDS = 3
# In CPUs. On a busy machine llama.cpp's threads wait for each other, and our ratios would flatter us tenfold.
TOLERATED_LOAD = 0.25
WORKLOADS: dict[str, Callable[[Settings], Result]] = {
    "eighth": rates.eighth,
    "smollm": rates.smollm,
    "deep": rates.deep,
    "q4_k_m": partial(rates.llama_1b, "Q4_K_M"),
    "q4_0": partial(rates.llama_1b, "Q4_0"),
    "granite_experts": rates.granite_experts,
    "qwen_experts": rates.qwen_experts,
    "chat": chat,
    "overhead": overhead,
    "threads": threads,
    "real_size": real_size,
    **program_peer.WORKLOADS,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"by default all, the peer_ ones only with --llama-bench: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--rounds", type=int, default=PUBLISHED_ROUNDS)
    parser.add_argument("--no-avx2", action="store_true", help="on an AVX-512 CPU, leave out the AVX2 kernels")
    parser.add_argument("--saved", action="store_true", help="run nothing, and use the last result of each workload")
    parser.add_argument("--publish", action="store_true", help="write all workloads' last results into the docs")
    parser.add_argument(
        "--llama-bench",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="any build of it, for the peer_ workloads; on an AVX-512 CPU, a second one is the build for AVX2",
    )
    add_peer_options(parser)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {unknown.pop()}; there are {', '.join(WORKLOADS)}")
    for path in options.llama_bench:
        if not path.is_file():
            parser.error(f"--llama-bench {path} is not a file")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def cpu_name() -> str:
    names = re.findall(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return re.sub(r"\((R|TM)\)", "", names[0]) if names else platform.machine()


def others_cpu_s() -> float:
    """A running total. A child counts as ours only once it has ended."""
    machine, ours = psutil.cpu_times(), os.times()
    return float(machine.user + machine.nice + machine.system - sum(ours[:4]))


def run(name: str, settings: Settings) -> None:
    print(f"Running {name}", file=sys.stderr)
    began, others_before_s = time.perf_counter(), others_cpu_s()
    result = WORKLOADS[name](settings)
    seconds = time.perf_counter() - began
    result.other_load = max(0, others_cpu_s() - others_before_s) / seconds
    cpu = f"{cpu_name()}, {len(os.sched_getaffinity(0))} CPUs, {settings.instruction_sets[0]}"
    result.facts = {"CPU": cpu, "Threads": str(THREADS), "Rounds": str(settings.rounds), **result.facts}
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{name}.json").write_text(result.model_dump_json(indent=1))
    warning = ", so its figures mean little" if result.other_load > TOLERATED_LOAD else ""
    print(f"  took {seconds:.0f} s; others kept {result.other_load:.2f} CPUs busy{warning}", file=sys.stderr)


def saved(name: str) -> Result:
    path = SAVED / f"{name}.json"
    if not path.exists():
        raise SystemExit(f"{name} has no result yet: run `python -m bench.speed {name}`")
    return Result.model_validate_json(path.read_text())


def publish() -> None:
    optional = {name for name in program_peer.WORKLOADS if not (SAVED / f"{name}.json").exists()}
    results = {name: saved(name) for name in WORKLOADS if name not in optional}
    for name, result in results.items():
        if int(result.facts["Rounds"]) < PUBLISHED_ROUNDS:
            raise SystemExit(f"the last run of {name} had fewer than {PUBLISHED_ROUNDS} rounds: run it again")
        if result.other_load > TOLERATED_LOAD:
            raise SystemExit(f"the last run of {name} shared the machine: run it again")
    texts = sections(list(results.values()))
    for page in (ROOT / "docs/performance.md", ROOT / "README.md"):
        page.write_text(fill_in(page.read_text(), texts))
    subtitle = f"{cpu_name()}, {THREADS} threads; speculation and prompt cache off"
    (ROOT / "docs/speed.svg").write_text(chart(by_instruction_set(results.values())[0], subtitle))


def main() -> None:
    options = parse_options()
    names = options.workloads or [
        name for name in WORKLOADS if options.llama_bench or name not in program_peer.WORKLOADS
    ]
    best = instruction_sets()[0]
    timed_sets = [best, "avx2"] if best == "avx512" and not options.no_avx2 else [best]
    for name in [] if options.saved else names:
        run(name, Settings(Peers.of(options), options.rounds, timed_sets, list(map(LlamaBench, options.llama_bench))))

    texts = sections([saved(name) for name in names])
    titles = {"setup": "", "rates": "Tokens a second (share of the limit)\n", "avx2": "With AVX2 alone\n", "checks": ""}
    for section, title in titles.items():
        if texts[section]:
            print(f"\n{title}{texts[section]}")
    if options.publish:
        publish()


if __name__ == "__main__":
    main()
