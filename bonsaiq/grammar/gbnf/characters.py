"""The insides of literals and character sets."""

import re
from collections.abc import Iterable

from bonsaiq.grammar.gbnf.errors import GrammarError, quoted
from bonsaiq.grammar.gbnf.tree import CharSet, Literal

_LAST_CODE_POINT = 0x10FFFF
ANY_CHARACTER = CharSet(((0, _LAST_CODE_POINT),))
_NO_CHARACTER = CharSet(())

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_LITERAL_PART = re.compile(rf"({_ESCAPE})|[^\\]+", re.DOTALL)
_SET_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)

_ESCAPED = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_REGEX_ESCAPES = {
    "d": "[0-9]",
    "D": "[^0-9]",
    "w": "[a-zA-Z0-9_]",
    "W": "[^a-zA-Z0-9_]",
    "s": r"[ \t\r\n]",
    "S": r"[^ \t\r\n]",
}


def read_literal(text: str, start: int, end: int) -> Literal | CharSet:
    """The literal whose content, not empty, is text[start:end]."""
    parts = []
    encodable = True
    for part in _LITERAL_PART.finditer(text, start, end):
        if not part[1]:
            parts.append(part[0])
        elif (code := _code_point(part, 1)) > _LAST_CODE_POINT or 0xD800 <= code <= 0xDFFF:
            encodable = False
        else:
            parts.append(chr(code))
    return Literal("".join(parts)) if encodable else _NO_CHARACTER


def read_set(text: str, start: int, end: int) -> CharSet:
    """The set whose content, with any leading `^`, is text[start:end]."""
    negated = text[start] == "^"
    ranges = _merged(
        (_code_point(member, 1), min(_code_point(member, 2 if member[2] else 1), _LAST_CODE_POINT))
        for member in _SET_MEMBER.finditer(text, start + negated, end)
    )
    if negated:
        firsts = [0] + [last + 1 for _, last in ranges]
        lasts = [first - 1 for first, _ in ranges] + [_LAST_CODE_POINT]
        ranges = _merged(zip(firsts, lasts, strict=True))
    return CharSet(tuple(ranges))


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if first > last:
            continue
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged


def _code_point(match: re.Match[str], group: int) -> int:
    spelling = match[group]
    if len(spelling) == 1:
        return ord(spelling)
    if len(spelling) > 2:
        return int(spelling[2:], 16)
    if spelling[1] in _ESCAPED:
        return ord(_ESCAPED[spelling[1]])
    raise GrammarError(match.string, match.start(group), f"unknown escape {quoted(spelling)}", escape_hint(spelling[1]))


def escape_hint(letter: str) -> str:
    if letter in _HEX_DIGITS:
        return f"\\{letter} takes exactly {_HEX_DIGITS[letter]} hex digits"
    if letter in _REGEX_ESCAPES:
        return f"GBNF has no \\{letter}: write the set {_REGEX_ESCAPES[letter]}"
    if letter.isalnum():
        return r"the escapes are \xHH \uHHHH \UHHHHHHHH \t \r \n \\ \" \[ \] \-"
    return f"inside a literal or set, write {letter} without the backslash"
