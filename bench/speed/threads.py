"""What a second thread gains, and what too many threads lose."""

import os
import statistics
from contextlib import ExitStack
from pathlib import Path

from bench import model_files
from bench.speed.contenders import THREADS, Lengths, Settings, interleave, our_server, through_http
from bench.speed.rates import EIGHTH, EIGHTH_LENGTHS, SMOLLM, SMOLLM_LENGTHS
from bench.speed.results import Check, Result

TOO_MANY, DECODE_ROUNDS = 8, 5
GAIN_TARGET, KEPT_TARGET = 1.85, 0.7


def threads(settings: Settings) -> Result:
    return Result(
        checks=_scaling(settings.rounds + 2, EIGHTH, model_files.bonsai_eighth(), EIGHTH_LENGTHS)
        # Its prompt is read in a fifth of a second, which one hiccup of the machine can double.
        + _scaling(5 * settings.rounds, SMOLLM, model_files.smollm(), SMOLLM_LENGTHS)
    )


def _scaling(rounds: int, label: str, path: Path, lengths: Lengths) -> list[Check]:
    two_cores = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:THREADS]))]
    with ExitStack() as stack:
        contenders = {
            str(count): through_http(
                stack.enter_context(our_server(path, slots=2, threads=count, launcher=two_cores)), lengths
            )
            for count in (1, THREADS, TOO_MANY)
        }
        prefill = interleave(contenders, ["prefill"], rounds)
        del contenders["1"]
        decode = interleave(contenders, ["decode"], min(rounds, DECODE_ROUNDS))
    prefill_rates = {int(count): statistics.median(rates["prefill"]) for count, rates in prefill.items()}
    decode_rates = {int(count): statistics.median(rates["decode"]) for count, rates in decode.items()}

    gain = prefill_rates[THREADS] / prefill_rates[1]
    kept = [rates[TOO_MANY] / rates[THREADS] for rates in (prefill_rates, decode_rates)]
    return [
        Check(
            what=f"{label}: prefill on two threads over one",
            figure=f"{gain:.2f}×",
            target=f"{GAIN_TARGET}×",
            met=gain >= GAIN_TARGET,
        ),
        Check(
            what=f"{label}: speed kept by {TOO_MANY} threads on two cores",
            figure=f"{kept[0]:.0%} of prefill, {kept[1]:.0%} of decode",
            target=f"{KEPT_TARGET:.0%}",
            met=min(kept) >= KEPT_TARGET,
        ),
    ]
