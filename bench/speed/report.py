"""Results as Markdown, and their places in the docs."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

from bench.speed.results import EIGHTH, Check, Comparison, Result

MEASURES = {"prefill": "Prefill", "decode": "Decode", "streams": "Four streams"}


def rate_text(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.{0 if tokens_per_s >= 100 else 1}f}"


def by_instruction_set(results: Iterable[Result]) -> list[list[Comparison]]:
    """The CPU's best comes first."""
    groups: dict[str, list[Comparison]] = {}
    for result in results:
        for comparison in result.comparisons:
            groups.setdefault(comparison.instruction_set, []).append(comparison)
    return list(groups.values())


def against_the_fastest(comparisons: Iterable[Comparison]) -> dict[str, dict[str, Comparison]]:
    """By model and measure, the one that we lead by least: only ratios compare across runs."""
    models: dict[str, dict[str, Comparison]] = {}
    for comparison in comparisons:
        measures = models.setdefault(comparison.model, {})
        if comparison.ratio <= measures.get(comparison.measure, comparison).ratio:
            measures[comparison.measure] = comparison
    return models


def sections(results: Sequence[Result]) -> dict[str, str]:
    best, *others = by_instruction_set(results) or [[]]
    return {
        "setup": _setup(results),
        "whole": "".join(_whole(result.whole_27b) for result in results if result.whole_27b),
        "headline": _headline(best),
        "rates": _rates(best),
        "avx2": _rates(others[0] if others else []),
        "checks": _checks([check for result in results for check in result.checks]),
    }


def fill_in(page: str, texts: Mapping[str, str]) -> str:
    """Replaces what stands between `<!-- speed:NAME -->` and `<!-- /speed -->`."""
    return re.sub(
        r"(<!-- speed:(\w+) -->\n).*?(<!-- /speed -->)",
        lambda block: f"{block[1]}{texts[block[2]] or 'Not measured on this machine.'}\n{block[3]}",
        page,
        flags=re.DOTALL,
    )


def _setup(results: Sequence[Result]) -> str:
    facts: dict[str, dict[str, None]] = {}
    products: dict[str, list[float]] = {}
    for result in results:
        for name, value in result.facts.items():
            facts.setdefault(name, {})[value] = None
        for name, samples in result.multiply_adds_per_s.items():
            products.setdefault(name, []).extend(samples)
    rows = [(name, "; ".join(values)) for name, values in facts.items()]
    if reads := [sample for result in results for sample in result.read_bytes_per_s]:
        rows.append(("Read bandwidth", _spread(reads, "GB/s", decimals=1)))
    rows += [(f"Product rate, {name}", _spread(samples, "GMAC/s", decimals=0)) for name, samples in products.items()]
    return _table(("Setup", ""), rows)


def _spread(samples: Sequence[float], unit: str, decimals: int) -> str:
    low, middle, high = (f"{pick(samples) / 1e9:.{decimals}f}" for pick in (min, statistics.median, max))
    return f"{middle} {unit} (from {low} to {high})"


def _whole(rates: Mapping[str, float]) -> str:
    decode, prefill = rates["decode"], rates["prefill"]
    return (
        f"On two cores the whole 27B writes **{decode:.1f} tokens a second** and reads {prefill:.1f}, so a first prompt"
        f" of 9,000 tokens takes\nat least **{9000 / prefill // 60:.0f} minutes**."
    )


def _headline(comparisons: Sequence[Comparison]) -> str:
    def cell(comparison: Comparison | None) -> str:
        return f"{rate_text(comparison.ours)} ({comparison.ratio:.1f}×)" if comparison else ""

    rows = [
        (model, *(cell(measures.get(measure)) for measure in MEASURES))
        for model, measures in against_the_fastest(comparisons).items()
        if not model.startswith(EIGHTH)  # no user gets its rates
    ]
    return _table(("Tokens a second (over the fastest peer)", *MEASURES.values()), rows)


def _rates(comparisons: Sequence[Comparison]) -> str:
    rows = [
        (
            c.model,
            MEASURES[c.measure],
            f"{rate_text(c.ours)} ({c.share:.0%})",
            f"{rate_text(c.theirs)} ({c.theirs / c.limit:.0%}), {c.peer}",
            rate_text(c.limit),
            f"{c.ratio:.2f}×",
            f"{c.target:g}×, {c.verdict}" if c.target else "",
        )
        for c in comparisons
    ]
    return _table(("Model", "Measure", "bonsaiq", "Peer", "Limit", "Ratio", "Target"), rows)


def _checks(checks: Sequence[Check]) -> str:
    rows = [(check.what, check.figure, check.target and f"{check.target}, {check.verdict}") for check in checks]
    return _table(("Measure", "Figure", "Target"), rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
