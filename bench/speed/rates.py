"""Prefill, decode and four streams, beside llama.cpp's bare library."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench import model_files
from bench.speed.contenders import (
    THREADS,
    Contender,
    Lengths,
    Settings,
    interleave,
    library,
    machine,
    our_server,
    through_http,
)
from bench.speed.results import EIGHTH, Comparison, Result
from bonsaiq.diagnostics.limits import Limits, open_probe
from bonsaiq.models.load import load_model

SMOLLM = "SmolLM2-360M Q8_0"
EIGHTH_LENGTHS = Lengths(decode_steps=24, stream_steps=10)
SMOLLM_LENGTHS = Lengths(decode_steps=64, stream_steps=32)
DEPTH = 4096


@dataclass(frozen=True)
class Rival:
    """llama.cpp on one file. With several KV types, each measure takes the fastest."""

    name: str
    path: Path
    # Ratios to reach in each measure, by instruction set.
    targets: Mapping[str, Sequence[float]]
    kv_types: Sequence[str] = ("f16",)


def eighth(settings: Settings) -> Result:
    rivals = [
        Rival("TQ2_0", model_files.bonsai_eighth("TQ2_0"), {"avx512": (4, 1.7, 3.3), "avx2": (2, 1.25, 1.8)}),
        Rival("Q2_0", model_files.bonsai_eighth("Q2_0"), {"avx512": (3, 1.5, 3)}),
    ]
    return _compare(settings, EIGHTH, model_files.bonsai_eighth(), rivals, EIGHTH_LENGTHS)


def smollm(settings: Settings) -> Result:
    path = model_files.smollm()
    rival = Rival("Q8_0", path, {"avx512": (2.5, 1.3, 1.8), "avx2": (1.5, 1.1, 1.3)})
    return _compare(settings, SMOLLM, path, [rival], SMOLLM_LENGTHS)


def deep(settings: Settings) -> Result:
    path = model_files.smollm()
    rival = Rival("Q8_0", path, {"avx512": (2.5, 3), "avx2": (1.5, 2)}, kv_types=("f16", "q8_0"))
    lengths = Lengths(decode_steps=24, streams=1, depth=DEPTH)
    return _compare(settings, f"SmolLM2-360M, {DEPTH:,} deep", path, [rival], lengths)


def llama_1b(kind: str, settings: Settings) -> Result:
    path = model_files.llama_1b(kind, settings.peers)
    rival = Rival(kind, path, {"avx512": (1.5, 1.1, 1.3)})
    return _compare(settings, f"Llama 1B shape, {kind}", path, [rival], Lengths(decode_steps=24, stream_steps=12))


def granite_experts(settings: Settings) -> Result:
    return _compare_experts(settings, "Granite 1B-A400M", "Q8_0", model_files.granite_experts())


def qwen_experts(settings: Settings) -> Result:
    return _compare_experts(settings, "An eighth of Qwen3-30B-A3B", "Q4_K_M", model_files.qwen3_30b_eighth())


def _compare_experts(settings: Settings, model: str, kind: str, path: Path) -> Result:
    rival = Rival(kind, path, {"avx512": (2.5, 1.4, 2), "avx2": (1.8, 1.3, 1.6)})
    lengths = Lengths(decode_steps=48, stream_steps=24, prompt_tokens=512)
    return _compare(settings, f"{model}, {kind}", path, [rival], lengths)


def _compare(settings: Settings, label: str, path: Path, rivals: Sequence[Rival], lengths: Lengths) -> Result:
    model = load_model(str(path))
    best = settings.instruction_sets[0]
    matches = [
        (name, rival) for name in settings.instruction_sets for rival in rivals if name == best or name in rival.targets
    ]
    probed: dict[str, list[Limits]] = {name: [] for name, _ in matches}
    contenders: dict[str, Contender] = {}
    with ExitStack() as stack:
        for name in probed:
            probe = stack.enter_context(open_probe(THREADS, name))
            contenders[f"limit {name}"] = machine(probe, model, lengths, probed[name])
            server = our_server(path, slots=lengths.streams, ctx_size=lengths.depth + 1024, instruction_set=name)
            contenders[name] = through_http(stack.enter_context(server), lengths)
            for rival in (rival for its_set, rival in matches if its_set == name):
                for kv_type in rival.kv_types:
                    peer = library(settings.peer_python(name), rival.path, kv_type, lengths)
                    contenders[f"{rival.name} {kv_type} {name}"] = stack.enter_context(peer)
        samples = interleave(
            contenders, ["deep"] if lengths.depth else ["prefill", "decode", "streams"], settings.rounds
        )

    def comparison(instruction_set: str, rival: Rival, index: int, measure: str) -> Comparison:
        by_kv_type = {kv: samples[f"{rival.name} {kv} {instruction_set}"][measure] for kv in rival.kv_types}
        fastest = max(by_kv_type, key=lambda kv_type: statistics.median(by_kv_type[kv_type]))
        targets = rival.targets.get(instruction_set)
        return Comparison(
            model=label,
            measure=measure,
            instruction_set=instruction_set,
            peer=f"{fastest} KV" if len(by_kv_type) > 1 else rival.name,
            our_samples=samples[instruction_set][measure],
            peer_samples=by_kv_type[fastest],
            limit_samples=samples[f"limit {instruction_set}"][measure],
            target=targets[index] if targets else None,
        )

    return Result(
        comparisons=[
            comparison(name, rival, index, measure)
            for name, rival in matches
            for index, measure in enumerate(samples[name])
        ],
        facts={"Library peer": f"{settings.peers.library_version()}, compiled for this CPU"},
        read_bytes_per_s=[limits.read_bytes_per_s for readings in probed.values() for limits in readings],
        multiply_adds_per_s={name: [limits.multiply_adds_per_s for limits in probed[name]] for name in probed},
    )
