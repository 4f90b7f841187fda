"""Prefill and decode beside the `llama-bench` program that `--llama-bench` names."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench import model_files
from bench.llama_bench import LlamaBench
from bench.servers import Server
from bench.speed.contenders import (
    THREADS,
    Contender,
    Lengths,
    Rates,
    Settings,
    complete,
    interleave,
    machine,
    our_server,
    steady_rate,
    through_http,
    token_times,
)
from bench.speed.rates import SMOLLM
from bench.speed.results import EIGHTH, Check, Comparison, Result
from bonsaiq.diagnostics.limits import Limits, StepShape, measure_limits, open_probe, step_cost
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.probe import Probe

PROMPT_TOKENS, ENOUGH_OF_THE_BANDWIDTH, FOUR_ROWS_TARGET = 256, 0.9, 0.9


@dataclass(frozen=True)
class Work:
    label: str
    # Ratios to reach in prefill and in decode, with any instruction set.
    targets: tuple[float, float]
    decode_steps: int
    # If set, the prompt is this long, decode follows it, and the peer's KV is q8 as ours is.
    long_prompt: int = 0


def eighth(settings: Settings) -> Result:
    return _compare_ternary(settings, Work(EIGHTH, (2, 1.5), decode_steps=32))


def smollm(settings: Settings) -> Result:
    return _compare(settings, Work(SMOLLM, (1.4, 1.3), decode_steps=64), model_files.smollm())


def q4_k_m(settings: Settings) -> Result:
    path = model_files.llama_1b("Q4_K_M", settings.peers)
    return _compare(settings, Work("Llama 1B shape, Q4_K_M", (1.4, 1.3), decode_steps=32), path)


def long_prompt(settings: Settings) -> Result:
    work = Work("SmolLM2-135M, 3,840 tokens", (1.4, 1.8), decode_steps=64, long_prompt=3840)
    return _compare(settings, work, model_files.smollm("135M"))


def deep_eighth(settings: Settings) -> Result:
    return _compare_ternary(settings, Work(f"{EIGHTH}, 16,384 tokens", (2, 1.8), decode_steps=32, long_prompt=16384))


WORKLOADS: Mapping[str, Callable[[Settings], Result]] = {
    "peer_eighth": eighth,
    "peer_smollm": smollm,
    "peer_q4_k_m": q4_k_m,
    "peer_long": long_prompt,
    "peer_deep": deep_eighth,
}


def _compare_ternary(settings: Settings, work: Work) -> Result:
    """The peer gets the type for which its ternary kernel is tuned."""
    theirs = model_files.bonsai_eighth("IQ2_BN" if _programs(settings)[0].is_ik else "TQ2_0")
    return _compare(settings, work, model_files.bonsai_eighth(), theirs)


def _programs(settings: Settings) -> list[LlamaBench]:
    """One for each of the first instruction sets."""
    if not settings.llama_benches:
        raise SystemExit("this workload needs a peer: give --llama-bench")
    return list(settings.llama_benches[: len(settings.instruction_sets)])


def _compare(settings: Settings, work: Work, path: Path, their_path: Path | None = None) -> Result:
    model = load_model(str(path))
    programs = dict(zip(settings.instruction_sets, _programs(settings), strict=False))
    lengths = Lengths(work.decode_steps, stream_steps=10, prompt_tokens=PROMPT_TOKENS)
    trials = ["long"] if work.long_prompt else ["prefill", "decode", *["streams"] * (work.label == EIGHTH)]
    probed: dict[str, list[Limits]] = {name: [] for name in programs}
    contenders: dict[str, Contender] = {}
    with ExitStack() as stack:
        for name, program in programs.items():
            probe = stack.enter_context(open_probe(THREADS, name))
            slots, ctx_size = lengths.streams if "streams" in trials else 1, work.long_prompt + 1024
            server = stack.enter_context(our_server(path, slots=slots, ctx_size=ctx_size, instruction_set=name))
            if work.long_prompt:
                contenders[f"limit {name}"] = _machine_on_a_long_prompt(probe, model, work, probed[name])
                contenders[name] = _ours_on_a_long_prompt(server, work)
            else:
                contenders[f"limit {name}"] = machine(probe, model, lengths, probed[name])
                contenders[name] = through_http(server, lengths)
            contenders[f"peer {name}"] = _peer(program, their_path or path, work)
        samples = interleave(contenders, trials, settings.rounds)

    return Result(
        comparisons=[
            Comparison(
                model=work.label,
                measure=measure,
                instruction_set=name,
                peer=program.name,
                our_samples=samples[name][measure],
                peer_samples=samples[f"peer {name}"][measure],
                limit_samples=samples[f"limit {name}"][measure],
                target=target,
                enough_share=ENOUGH_OF_THE_BANDWIDTH,
            )
            for name, program in programs.items()
            for measure, target in zip(("prefill", "decode"), work.targets, strict=True)
        ],
        checks=[_four_rows(samples["avx2"]["streams"], samples["limit avx2"]["streams"])]
        if "streams" in trials and "avx2" in programs
        else [],
        facts={"Program peer": ", ".join(dict.fromkeys(f"{p.name} {p.commit}" for p in programs.values()))},
        read_bytes_per_s=[limits.read_bytes_per_s for readings in probed.values() for limits in readings],
        multiply_adds_per_s={name: [limits.multiply_adds_per_s for limits in probed[name]] for name in probed},
    )


def _four_rows(ours: list[float], limits: list[float]) -> Check:
    rate = statistics.median(ours)
    share = rate / statistics.median(limits)
    return Check(
        what=f"{EIGHTH}: four streams with AVX2, tokens a second",
        figure=f"{rate:.1f} ({share:.0%} of the limit)",
        target=f"{FOUR_ROWS_TARGET:.0%}",
        met=share >= FOUR_ROWS_TARGET,
    )


def _peer(program: LlamaBench, path: Path, work: Work) -> Contender:
    setup = (path, "q8_0" if work.long_prompt else "f16", THREADS)

    def run(trial: str) -> Rates:
        rates = {}
        if trial in ("prefill", "long"):
            rates["prefill"] = program.prefill_rate(*setup, work.long_prompt or PROMPT_TOKENS)
        if trial in ("decode", "long"):
            rates["decode"] = program.decode_rate(*setup, work.decode_steps, work.long_prompt)
        return rates

    return run


def _ours_on_a_long_prompt(server: Server, work: Work) -> Contender:
    def run(_trial: str) -> Rates:
        stream = complete(server, work.long_prompt, work.decode_steps + 1)
        times = token_times(stream)
        return {"prefill": work.long_prompt / (times[0] - stream.sent_at), "decode": steady_rate(times)}

    return run


def _machine_on_a_long_prompt(probe: Probe, model: Model, work: Work, probed: list[Limits]) -> Contender:
    shapes = {"prefill": StepShape(1, work.long_prompt, 0), "decode": StepShape(1, 1, work.long_prompt)}

    def run(_trial: str) -> Rates:
        probed.append(limits := measure_limits(probe, passes=3))
        return {measure: limits.tokens_per_s(step_cost(model, "q8", shape)) for measure, shape in shapes.items()}

    return run
