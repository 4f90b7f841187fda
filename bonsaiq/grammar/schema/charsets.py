"""Sets of code points, as sorted, disjoint, inclusive ranges. Surrogates are in no set."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
import re2

CharSet = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
ALL: CharSet = ((0, 0xD7FF), (0xE000, LAST))


def union(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def invert(chars: CharSet) -> CharSet:
    gaps, start = [], 0
    for low, high in union([*chars, (0xD800, 0xDFFF), (LAST + 1, LAST + 1)]):
        if low > start:
            gaps.append((start, low - 1))
        start = high + 1
    return tuple(gaps)


def minus(chars: CharSet, removed: CharSet) -> CharSet:
    return invert(invert(chars) + removed)


def of(text: str) -> CharSet:
    return union((ord(char), ord(char)) for char in text)


def contains(chars: CharSet, point: int) -> bool:
    index = bisect_right(chars, (point, LAST))
    return index > 0 and point <= chars[index - 1][1]


def size(chars: CharSet) -> int:
    return sum(high - low + 1 for low, high in chars)


# The classes of ECMA-262, the dialect that JSON Schema names.
DIGIT: CharSet = ((0x30, 0x39),)
WORD = union([*DIGIT, (0x41, 0x5A), (0x61, 0x7A), *of("_")])
LINE_END = of("\n\r\u2028\u2029")
SPACE = union([*LINE_END, *of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)])

_LONG_NAMES = {
    "Letter": "L",
    "Lowercase_Letter": "Ll",
    "Uppercase_Letter": "Lu",
    "Mark": "M",
    "Number": "N",
    "Decimal_Number": "Nd",
    "digit": "Nd",
    "Punctuation": "P",
    "Symbol": "S",
    "Separator": "Z",
}


@lru_cache(maxsize=256)
def unicode_property(name: str) -> CharSet | None:
    """A general category or a script, read out of RE2's tables. None if there is no such name."""
    kind, _, name = name.rpartition("=")
    if kind not in ("", "Script", "sc", "General_Category", "gc") or not name.isidentifier():
        return None
    options = re2.Options()
    options.log_errors = False
    try:
        runs = re2.compile(rf"\p{{{_LONG_NAMES.get(name, name)}}}+".encode(), options)
    except re2.error:
        return None
    texts = (match.group().decode() for match in runs.finditer(_every_character()))
    return minus(union((ord(text[0]), ord(text[-1])) for text in texts), ())


@cache
def _every_character() -> bytes:
    points = np.concatenate([np.arange(low, high + 1, dtype="<u4") for low, high in ALL])
    return points.tobytes().decode("utf-32-le").encode()


def other_case(chars: CharSet) -> list[tuple[int, int]]:
    """The other-case partners of the letters in `chars`."""
    pairs = _case_pairs()
    return [
        (partner, partner)
        for low, high in chars
        for _, partner in pairs[bisect_left(pairs, (low, 0)) : bisect_left(pairs, (high + 1, 0))]
    ]


@cache
def _case_pairs() -> list[tuple[int, int]]:
    swapped = ((char, char.swapcase()) for char in map(chr, range(0x20000)))
    return [(ord(a), ord(b)) for a, b in swapped if a != b and len(b) == 1 and b.swapcase() == a]
