"""What gets timed: bonsaiq through HTTP, llama.cpp's library, and the machine itself, each on the same trials."""

import itertools
import json
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.llama_bench import LlamaBench
from bench.peers import Peers
from bench.servers import Json, Server, Stream, Word, bonsaiq_server
from bonsaiq.diagnostics.limits import Limits, StepShape, measure_limits, step_cost
from bonsaiq.models.description import Model
from bonsaiq.native.probe import Probe

THREADS = 2
# Streams begin a step or two apart, and only the time in which all run is counted.
_SPARE_STEPS = 4

# Tokens a second, by measure.
Rates = dict[str, float]
# Runs the trial "prefill", "decode", "streams", or "deep", which gives both prefill and decode.
Contender = Callable[[str], Rates]
# By contender and measure, one for each round.
Samples = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Settings:
    peers: Peers
    rounds: int
    # The CPU's best, and after AVX-512 also AVX2.
    instruction_sets: Sequence[str]
    # Built for those instruction sets, in their order.
    llama_benches: Sequence[LlamaBench] = ()

    def peer_python(self, instruction_set: str) -> Path:
        """The one whose llama.cpp is compiled for the same instructions."""
        return self.peers.python() if instruction_set == self.instruction_sets[0] else self.peers.avx2_python()


@dataclass(frozen=True)
class Lengths:
    decode_steps: int
    stream_steps: int = 0
    prompt_tokens: int = 128
    streams: int = 4
    depth: int = 0


def interleave(contenders: Mapping[str, Contender], trials: Sequence[str], rounds: int) -> Samples:
    """All take their turn at a trial before the next begins, since the machine's speed drifts."""
    samples: Samples = {name: defaultdict(list) for name in contenders}
    for index in range(rounds):
        for trial in trials:
            for name in reversed(list(contenders)) if index % 2 else contenders:
                for measure, rate in contenders[name](trial).items():
                    samples[name][measure].append(rate)
    return samples


@contextmanager
def our_server(
    path: Path,
    *,
    slots: int,
    ctx_size: int = 1024,
    threads: int = THREADS,
    instruction_set: str = "",
    environment: Mapping[str, str] | None = None,
    launcher: Sequence[Word] = (),
) -> Iterator[Server]:
    """Without speculation, and warmed up by one reply."""
    flags = ("--slots", slots, "--ctx-size", ctx_size, "--threads", threads)
    variables = {"BONSAIQ_DRAFT": "0", "BONSAIQ_ISA": instruction_set, **(environment or {})}
    with bonsaiq_server(path, *flags, environment=variables, launcher=launcher) as server:
        complete(server, prompt_tokens=16, reply_tokens=3)
        yield server


def made_up_prompt(tokens: int, seed: int) -> list[int]:
    return [(37 * position + seed) % 740 for position in range(tokens)]


def complete(server: Server, prompt_tokens: int, reply_tokens: int, seed: int = 1, **fields: object) -> Stream:
    prompt = made_up_prompt(prompt_tokens, seed)
    body: Json = {"prompt": prompt, "n_predict": reply_tokens, "seed": seed, "ignore_eos": True, "cache_prompt": False}
    stream = server.stream("/completion", body | fields)
    if (received := len(token_times(stream))) != reply_tokens:
        raise RuntimeError(f"asked for {reply_tokens} tokens, but received {received}")
    return stream


def token_times(stream: Stream) -> list[float]:
    return [at for at, event in stream.events for _ in event["tokens"]]


def steady_rate(times: Sequence[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def combined_rate(streams: Sequence[Sequence[float]]) -> float:
    """Over the time in which every stream was decoding."""
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    return sum(steady_rate([at for at in times if start <= at <= end]) for times in streams)


def through_http(server: Server, lengths: Lengths) -> Contender:
    endings = itertools.count()

    def past_the_context(prompt_tokens: int, reply_tokens: int) -> Stream:
        """The deep context comes from the prompt cache. What follows it is new each time."""
        prompt = made_up_prompt(lengths.depth, 0) + made_up_prompt(prompt_tokens, next(endings))
        return complete(server, 0, reply_tokens, prompt=prompt, cache_prompt=True)

    def prefill_rate(stream: Stream) -> float:
        return lengths.prompt_tokens / (token_times(stream)[0] - stream.sent_at)

    def one_of_the_streams(seed: int) -> list[float]:
        return token_times(complete(server, 1, lengths.stream_steps + _SPARE_STEPS, seed))

    def run(trial: str) -> Rates:
        match trial:
            case "prefill":
                return {"prefill": prefill_rate(complete(server, lengths.prompt_tokens, 1))}
            case "decode":
                return {"decode": steady_rate(token_times(complete(server, 1, lengths.decode_steps + 1)))}
            case "streams":
                with ThreadPoolExecutor(lengths.streams) as clients:
                    return {"streams": combined_rate(list(clients.map(one_of_the_streams, range(lengths.streams))))}
            case _:
                stream = past_the_context(lengths.prompt_tokens, lengths.decode_steps + 1)
                if (cached := stream.events[-1][1]["timings"]["cache_n"]) != lengths.depth:
                    raise RuntimeError(f"{cached} tokens came from the cache, in place of {lengths.depth}")
                return {"prefill": prefill_rate(stream), "decode": steady_rate(token_times(stream))}

    if lengths.depth:
        past_the_context(1, 1)
    return run


@contextmanager
def library(python: Path, path: Path, kv_type: str, lengths: Lengths) -> Iterator[Contender]:
    settings = {"path": str(path), "kv_type": kv_type, "threads": THREADS} | asdict(lengths)
    command = [python, "-P", Path(__file__).with_name("library_peer.py"), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer() -> Rates:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise SystemExit(f"llama.cpp's library ended with {process.wait()} on {path}")
            return dict(json.loads(line))

        def run(trial: str) -> Rates:
            print(trial, file=process.stdin, flush=True)
            return answer()

        try:
            answer()
            yield run
        finally:
            process.kill()


def machine(probe: Probe, model: Model, lengths: Lengths, probed: list[Limits]) -> Contender:
    """The rates that the machine would allow. Each probe's reading is added to `probed`."""
    shapes = {
        "prefill": StepShape(1, lengths.prompt_tokens, lengths.depth),
        "decode": StepShape(1, 1, lengths.depth and lengths.depth + lengths.prompt_tokens),
        "streams": StepShape(lengths.streams, 1, 0),
    }

    def run(trial: str) -> Rates:
        probed.append(limits := measure_limits(probe, passes=3))
        measures = ("prefill", "decode") if trial == "deep" else (trial,)
        return {measure: limits.tokens_per_s(step_cost(model, "q8", shapes[measure])) for measure in measures}

    return run
