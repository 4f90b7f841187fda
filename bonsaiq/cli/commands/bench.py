"""bonsaiq bench"""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from bonsaiq.cli.settings import with_flags
from bonsaiq.diagnostics.benchmark import Rate, Report, run_benchmark
from bonsaiq.models.load import load_model
from bonsaiq.settings import Flag
from bonsaiq.worker.config import KvTypeFlag, ModelFlag, ThreadsFlag

_STAGE_HEADINGS = {"delta_net": "DeltaNet"}

app = typer.Typer(add_completion=False)


@app.command()
@with_flags
def bench(
    model: ModelFlag,
    threads: ThreadsFlag = None,
    kv_type: KvTypeFlag = "q8",
    streams: Annotated[int, Flag("Sequences in a batched step.", min=1, max=256)] = 4,
    depth: Annotated[int, Flag("Tokens already in each context.", min=0, max=2**24)] = 0,
    seconds: Annotated[float, Flag("How long each workload repeats.", min=0, max=3600)] = 3,
    as_json: Annotated[bool, typer.Option("--json", envvar="BONSAIQ_JSON", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure a model's prefill, decode and batched rates, each beside this machine's limit."""
    described = load_model(model, mmproj="none")
    with Console(stderr=True).status("Planning", refresh_per_second=1, spinner="line") as status:
        report = run_benchmark(
            described,
            threads=threads,
            kv_type=kv_type,
            streams=streams,
            depth=depth,
            seconds=seconds,
            announce=status.update,
        )
    if as_json:
        typer.echo(json.dumps(asdict(report), indent=2))
    else:
        _show(report)


def _show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    limits, depth = report.limits, report.rates[0].shape.depth
    lines = [
        f"Model    {report.model}: {report.weight_bytes / 1e6:,.0f} MB of weights, loaded in {report.load_s:.1f} s",
        f"Engine   {report.instruction_set}, {_count(report.threads, 'thread')}, {report.kv_type} KV"
        + (f", {_count(depth, 'token')} deep" if depth else ""),
        f"Machine  reads {limits.read_bytes_per_s / 1e9:.1f} GB/s, "
        f"multiplies {limits.multiply_adds_per_s / 1e9:.0f} GMAC/s",
    ]
    console.print("\n".join(lines), end="\n\n", soft_wrap=True)

    rates = _table("Workload", "Tokens/s", "Limit", "Share", "Bound by", "Steps")
    for rate in report.rates:
        speeds = (f"{speed:,.1f}" for speed in (rate.tokens_per_s, rate.limit_tokens_per_s))
        share = f"{rate.tokens_per_s / rate.limit_tokens_per_s:.0%}"
        rates.add_row(_label(rate), *speeds, share, rate.bound, f"{rate.steps:,}")
    console.print(rates, "")

    stages = [stage for stage in report.rates[0].stage_s if any(rate.stage_s[stage] for rate in report.rates)]
    times = _table("ms a step", *(_STAGE_HEADINGS.get(stage, stage.capitalize()) for stage in stages), "Total")
    for rate in report.rates:
        parts_s = [rate.stage_s[stage] for stage in stages]
        times.add_row(_label(rate), *(f"{1000 * part_s:,.1f}" for part_s in [*parts_s, sum(parts_s)]))
    console.print(times)
    if any(rate.bound == "memory" and rate.tokens_per_s > rate.limit_tokens_per_s for rate in report.rates):
        console.print("\nA share over 100% means that the caches hold part of the model, or that the load varied.")


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _label(rate: Rate) -> str:
    if rate.workload == "prefill":
        return f"Prefill, {rate.shape.tokens} tokens"
    return f"{rate.workload.capitalize()}, {_count(rate.shape.sequences, 'stream')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
