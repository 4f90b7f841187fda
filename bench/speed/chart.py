"""An SVG chart with a pair of bars for each model and measure. A bar's track is the machine's limit."""

from collections.abc import Iterator, Sequence
from html import escape

from bench.speed.report import MEASURES, against_the_fastest, rate_text
from bench.speed.results import Comparison

_MARGIN, _LABELS, _COLUMN, _TRACK = 20, 250, 260, 150
_TOP, _ROW, _BAR = 104, 54, 16
_OURS, _THEIRS, _EMPTY, _INK, _FAINT = "#2e7d4f", "#8c959f", "#eaeef2", "#1f2328", "#59636e"


def chart(comparisons: Sequence[Comparison], subtitle: str) -> str:
    models = against_the_fastest(comparisons)
    width, height = 2 * _MARGIN + _LABELS + _COLUMN * len(MEASURES), _TOP + _ROW * len(models) + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12" role="img">',
        "<title>Tokens a second: bonsaiq beside the fastest peer</title>",
        _box(0, 0, width, height, "#ffffff"),
        _text(_MARGIN, 32, "Tokens a second, beside the fastest peer", size=17, bold=True),
        _text(_MARGIN, 52, subtitle, _FAINT),
    ]
    lefts = {measure: _MARGIN + _LABELS + index * _COLUMN for index, measure in enumerate(MEASURES)}
    parts += (_text(left, _TOP - 14, MEASURES[measure], size=13, bold=True) for measure, left in lefts.items())
    for index, (model, measures) in enumerate(models.items()):
        top = _TOP + index * _ROW
        parts.append(_text(_MARGIN, top + _BAR + 5, model, size=13))
        for measure, comparison in measures.items():
            parts += _pair(lefts[measure], top, comparison)
    legend = {"bonsaiq, through HTTP": _OURS, "the fastest peer": _THEIRS, "this machine's limit": _EMPTY}
    for left, (label, colour) in zip(lefts.values(), legend.items(), strict=True):
        parts += _box(left, height - 30, 12, 12, colour), _text(left + 18, height - 20, label, _FAINT)
    return "\n".join([*parts, "</svg>\n"])


def _pair(left: int, top: int, comparison: Comparison) -> Iterator[str]:
    bars = (
        (comparison.ours, f"{rate_text(comparison.ours)} · {comparison.ratio:.1f}×", _OURS),
        (comparison.theirs, f"{rate_text(comparison.theirs)} · {comparison.peer_project}", _THEIRS),
    )
    for index, (rate, label, colour) in enumerate(bars):
        y = top + index * (_BAR + 2)
        yield _box(left, y, _TRACK, _BAR, _EMPTY)
        yield _box(left, y, _TRACK * min(1, rate / comparison.limit), _BAR, colour)
        yield _text(left + _TRACK + 6, y + _BAR - 4, label, _FAINT if index else _OURS, bold=not index)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'


def _text(x: float, y: float, text: str, colour: str = _INK, *, size: int = 12, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}" fill="{colour}" font-size="{size}"{weight}>{escape(text)}</text>'
