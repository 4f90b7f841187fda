"""The first token of a long prompt from one worker and from two, each on its own core; then larger fleets, simulated.

    python -m bench.split_prefill [--tokens 2048] [--runs 3] [--no-link]

The link of 1 Gbit/s joins network namespaces that this makes for itself, with `unshare`, `nsenter`, `ip` and `tc`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bench import split_simulation
from bench.model_files import bonsai_eighth
from bench.split_fleet import PinnedFleet, two_cores
from bench.split_simulation import GIGABIT, Costs, speed_up
from bonsaiq.queue.connection import connect
from bonsaiq.queue.wire import Wire
from tests.support.bonsai_shape import LAYERS
from tests.support.redis_server import RedisServer, free_port, wait_until

TARGETS = {"one machine": 1.75, "1 Gbit/s": 1.65}
AIMS = {4: 3.4, 8: 6, 16: 10}
_SHAPED = "tbf rate 1gbit burst 128kb latency 50ms"
_WARM_UP_TOKENS = 128


def _run(*commands: str, inside: Sequence[str] = ()) -> None:
    for command in commands:
        subprocess.run([*inside, *command.split()], check=True)


@contextmanager
def _namespace(number: int) -> Iterator[tuple[list[str], str]]:
    """How to run a command in a new one, and this one's address from there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        inside, near, net = ["nsenter", "--target", str(holder.pid), "--net"], f"to{number}", f"10.0.{number}"
        _run(f"ip link add {near} type veth peer name eth0 netns {holder.pid}")
        for device, address, where in ((near, f"{net}.1", []), ("eth0", f"{net}.2", inside)):
            commands = (f"ip address add {address}/24 dev {device}", f"ip link set {device} up")
            _run(*commands, f"tc qdisc add dev {device} root {_SHAPED}", inside=where)
        yield inside, f"{net}.1"


def first_tokens_s(model: Path, tokens: int, runs: int, counts: Sequence[int], *, linked: bool) -> list[float]:
    """The median for each number of workers. The prompt store and all else is as by default."""
    port = free_port()
    options = ("--port", port, "--protected-mode", "no") if linked else ()
    with PinnedFleet(model, tokens + 64, options) as fleet:

        def first_token_s() -> float:
            seconds, timings = fleet.complete(tokens)
            if timings["prefill_workers"] != len(fleet.workers):
                raise SystemExit(f"{timings['prefill_workers']} of {len(fleet.workers)} workers read the prompt")
            return seconds

        medians = []
        for count in counts:
            for number in range(len(fleet.workers), count):
                inside, host = fleet.enter_context(_namespace(number)) if linked else ([], None)
                fleet.add_worker(*("--redis-url", f"redis://{host}:{port}") * linked, inside=inside)
            fleet.complete(_WARM_UP_TOKENS)
            medians.append(statistics.median(first_token_s() for _ in range(runs)))
        return medians


def wire_byte_s() -> float:
    """Processor time at one end."""
    message, count = bytes(2**20), 64
    with RedisServer() as redis, closing(Wire(connect(redis.url), 60)) as a, closing(Wire(connect(redis.url), 60)) as b:
        wait_until(lambda: a.is_listening and b.is_listening)
        began = time.process_time()
        for _ in range(count):
            a.send(b.address, message)
            b.receive(60)
        return (time.process_time() - began) / (2 * count * len(message))


def print_simulation(costs: Costs, tokens: int, measured: dict[str, float]) -> None:
    print("\nThe simulation, checked against those runs:")
    for name, ratio in measured.items():
        simulated, _ = speed_up(costs, LAYERS // 8, tokens, 2, GIGABIT if name == "1 Gbit/s" else 10 * GIGABIT)
        print(f"  {name}: {simulated:.2f} simulated, {ratio:.2f} measured")
    rate = 8192 / costs.seconds(range(LAYERS), range(8192), LAYERS)
    print("\nSIMULATED: the whole 27B and 8,192 tokens, as times one worker's speed")
    print(f"| Each worker reads | Redis's link | {' | '.join(f'{count} workers' for count in AIMS)} |")
    print("|---" * (2 + len(AIMS)) + "|")
    for times, gigabits in ((1, 1), (8, 1), (8, 10)):
        found = (speed_up(costs.quicker(times), LAYERS, 8192, count, gigabits * GIGABIT) for count in AIMS)
        cells = " | ".join(f"{ratio:.1f} ({len(plan.layers)} used)" for ratio, plan in found)
        print(f"| {times * rate:.1f} tokens a second | {gigabits} Gbit/s | {cells} |")
    print(f"The aims are {', '.join(map(str, AIMS.values()))}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-link", action="store_true", help="leave out the run across network namespaces")
    parser.add_argument("--linked", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    two_cores()
    model = bonsai_eighth()
    if args.linked:
        if any(json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))):
            raise SystemExit("--linked runs only in a new network namespace.")
        _run("ip link set lo up")
        print(*first_tokens_s(model, args.tokens, args.runs, [2], linked=True))
        return
    alone_s, together_s = first_tokens_s(model, args.tokens, args.runs, [1, 2], linked=False)
    print(f"An eighth of the 27B, {args.tokens:,} tokens. One worker: {alone_s:.2f} s")
    ratios = {}

    def report(name: str, seconds: float) -> None:
        """At once, since a machine may refuse the namespaces that come next."""
        ratio = ratios[name] = alone_s / seconds
        verdict = "met" if ratio >= TARGETS[name] else "MISSED"
        print(f"  two, {name}: {seconds:.2f} s, {ratio:.2f} times as fast (target {TARGETS[name]}: {verdict})")

    report("one machine", together_s)
    if not args.no_link:
        again = [sys.executable, "-m", "bench.split_prefill", *sys.argv[1:], "--linked"]
        report("1 Gbit/s", float(subprocess.check_output(["unshare", "--map-root-user", "--net", *again])))
    print_simulation(split_simulation.measure(model, wire_byte_s()), args.tokens, ratios)


if __name__ == "__main__":
    main()
