"""Reads a regular expression: ECMA-262, and the spellings of Python and Rust that cannot be mistaken for it."""

from dataclasses import dataclass
from typing import NamedTuple

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.charsets import CharSet
from bonsaiq.grammar.schema.limits import MAX_PATTERN_CHARACTERS, MAX_PATTERN_DEPTH
from bonsaiq.grammar.schema.regex import Kind, Regex, Regexes

_MAX_COUNT = 1_000_000
_MAX_UNROLLED = 16
_CLASSES = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.SPACE}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v"}
_ANCHORS = {"^": "^", "$": "$", r"\A": "^", r"\Z": "$", r"\z": "$", r"\b": "b", r"\B": "B"}


class PatternError(Exception):
    """The pattern is malformed, or is not a regular language that we can build."""


@dataclass(frozen=True)
class _Context:
    """A piece whose meaning depends on the text around it. Every other piece is a Regex at once."""

    operator: str  # an anchor, a lookahead (= or !), a sequence, a choice (|) or an open repeat (*)
    parts: tuple["Regex | _Context", ...] = ()


_Piece = Regex | _Context


class _Rest(NamedTuple):
    """What the rest of the text may be, by what stands before it."""

    at_start: Regex
    after_word: Regex
    after_other: Regex


def parse_pattern(regexes: Regexes, pattern: str, *, search: bool) -> Regex:
    """The texts that hold a match (`search`), or that are one."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise PatternError(f"it is longer than the limit of {MAX_PATTERN_CHARACTERS:,} characters")
    margin = regexes.anything if search else regexes.empty
    whole = _Context("sequence", (margin, _Parser(regexes, pattern).parse()))
    return _resolve(regexes, whole, _Rest(margin, margin, margin)).at_start


def _resolve(regexes: Regexes, piece: _Piece, rest: _Rest) -> _Rest:
    """Put `piece` before `rest`. Going from right to left turns each assertion into a condition on a known rest."""
    regexes.budget.spend(4)
    if isinstance(piece, Regex):
        return _prepend(regexes, piece, rest)
    anything = regexes.anything
    match piece.operator:
        case "sequence":
            for part in reversed(piece.parts):
                rest = _resolve(regexes, part, rest)
            return rest
        case "|":
            options = [_resolve(regexes, part, rest) for part in piece.parts]
            return _Rest(*map(regexes.alt, zip(*options, strict=True)))
        case "^":
            return _Rest(rest.at_start, regexes.nothing, regexes.nothing)
        case "$":
            ahead = _Rest(regexes.empty, regexes.empty, regexes.empty)
        case "b" | "B":
            word = regexes.seq(regexes.chars(charsets.WORD), anything)
            ahead = _Rest(word, regexes.negate(word), word)
        case "=" | "!":
            ahead = _resolve(regexes, piece.parts[0], _Rest(anything, anything, anything))
        case _:
            return _resolve_guarded_run(regexes, piece.parts[0], rest)
    if piece.operator in "B!":
        ahead = _Rest(*map(regexes.negate, ahead))
    return _Rest(*map(regexes.both, ahead, rest))


def _resolve_guarded_run(regexes: Regexes, body: _Piece, rest: _Rest) -> _Rest:
    """`((?!x).)*$`, the usual way to say that x occurs nowhere."""
    match body:
        case _Context("sequence", (_Context("!", (Regex(nullable=False) as banned,)), Regex(kind=Kind.CHARS) as char)):
            if all(option is regexes.empty for option in rest):
                holding = regexes.seq(regexes.anything, banned, regexes.anything)
                run = regexes.both(regexes.repeat(char, 0, None), regexes.negate(holding))
                return _Rest(run, run, run)
    raise PatternError("an anchor or a lookahead inside a repeated group is not supported")


def _prepend(regexes: Regexes, item: Regex, rest: _Rest) -> _Rest:
    if rest.at_start is rest.after_word is rest.after_other:
        whole = regexes.seq(item, rest.at_start)
        return _Rest(whole, whole, whole)
    if rest.after_word is rest.after_other:
        moved = regexes.seq(regexes.sized(item, 1, None), rest.after_other)
    else:
        endings = ((charsets.WORD, rest.after_word), (charsets.invert(charsets.WORD), rest.after_other))
        moved = regexes.alt(
            regexes.seq(regexes.both(item, regexes.seq(regexes.anything, regexes.chars(last))), after)
            for last, after in endings
        )
    return _Rest(*(regexes.alt([moved, unmoved]) if item.nullable else moved for unmoved in rest))


class _Parser:
    def __init__(self, regexes: Regexes, pattern: str) -> None:
        self._regexes = regexes
        self._pattern = pattern
        self._at = 0
        self._flags = ""

    def parse(self) -> _Piece:
        piece = self._choice(0)
        if self._at < len(self._pattern):
            raise self._error("this ) closes nothing")
        return piece

    def _error(self, reason: str) -> PatternError:
        return PatternError(f"{reason} (at character {min(self._at + 1, len(self._pattern))})")

    def _sees(self, *texts: str) -> bool:
        return self._pattern.startswith(texts, self._at)

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _next(self, unfinished: str) -> str:
        if self._at == len(self._pattern):
            raise self._error(unfinished)
        self._at += 1
        return self._pattern[self._at - 1]

    def _until(self, closer: str) -> str:
        end = self._pattern.find(closer, self._at)
        if end < 0:
            raise self._error(f"a {closer} is missing")
        text, self._at = self._pattern[self._at : end], end + 1
        return text

    def _choice(self, depth: int) -> _Piece:
        if depth > MAX_PATTERN_DEPTH:
            raise self._error(f"groups are nested deeper than the limit of {MAX_PATTERN_DEPTH}")
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        plain = [option for option in options if isinstance(option, Regex)]
        if len(options) == 1:
            return options[0]
        return self._regexes.alt(plain) if len(plain) == len(options) else _Context("|", tuple(options))

    def _sequence(self, depth: int) -> _Piece:
        pieces: list[_Piece] = []
        run: list[Regex] = []
        while self._at < len(self._pattern) and not self._sees("|", ")"):
            self._regexes.budget.spend(6)
            piece = self._repeated(self._atom(depth))
            if isinstance(piece, Regex):
                run.append(piece)
            else:
                pieces += [self._regexes.seq(*run), piece] if run else [piece]
                run = []
        if run or not pieces:
            pieces.append(self._regexes.seq(*run))
        return pieces[0] if len(pieces) == 1 else _Context("sequence", tuple(pieces))

    def _repeated(self, piece: _Piece) -> _Piece:
        counts = self._counts()
        if counts is None:
            return piece
        self._take("?")  # lazy or greedy, the same texts match
        if self._counts():
            raise self._error("a possessive or doubled quantifier is not supported")
        low, high = counts
        if isinstance(piece, Regex):
            return self._regexes.repeat(piece, low, high)
        if max(low, high or 0) > _MAX_UNROLLED:
            raise self._error("an anchor or a lookahead inside a repeated group is not supported")
        maybe = _Context("|", (piece, self._regexes.empty))
        more = (_Context("*", (piece,)),) if high is None else (maybe,) * (high - low)
        return _Context("sequence", (piece,) * low + more)

    def _counts(self) -> tuple[int, int | None] | None:
        if not self._sees("*", "+", "?", "{"):
            return None
        for sign, counts in (("*", (0, None)), ("+", (1, None)), ("?", (0, 1))):
            if self._take(sign):
                return counts
        inside, closed, _ = self._pattern[self._at + 1 : self._at + 64].partition("}")
        first, comma, second = inside.partition(",")
        if not (closed and inside.isascii() and (first + second).isdigit()):
            return None  # a brace that opens no count is an ordinary character
        if not first:
            raise self._error(f"dialects disagree on {{{inside}}}; write {{0{inside}}}")
        low, high = int(first), int(second) if second else None if comma else int(first)
        if high is not None and high < low:
            raise self._error(f"the counts in {{{inside}}} are out of order")
        if max(low, high or 0) > _MAX_COUNT:
            raise self._error(f"a count is above the limit of {_MAX_COUNT:,}")
        self._at += len(inside) + 2
        return low, high

    def _atom(self, depth: int) -> _Piece:
        if self._sees("^", "$", "\\"):
            for spelling, anchor in _ANCHORS.items():
                if self._take(spelling):
                    return _Context(anchor)
        if self._counts():
            raise self._error("there is nothing to repeat")
        match char := self._next(""):
            case "(":
                return self._group(depth)
            case "[":
                chars = self._class()
            case ".":
                chars = charsets.ALL if "s" in self._flags else charsets.invert(charsets.LINE_END)
            case "\\":
                chars = self._cased(self._escape())
            case _:
                return self._regexes.chars(self._cased(((ord(char), ord(char)),)))
        self._regexes.budget.spend(4 + 2 * len(chars))
        return self._regexes.chars(charsets.minus(chars, ()))

    def _group(self, depth: int) -> _Piece:
        outer_flags, lookahead = self._flags, ""
        if self._sees("?<=", "?<!"):
            raise self._error("a lookbehind is not supported")
        if self._take("?<") or self._take("?P<"):
            self._until(">")
        elif self._take("?=") or self._take("?!"):
            lookahead = self._pattern[self._at - 1]
        elif self._take("?"):
            while (flag := self._next("a ) is missing")) not in ":)":
                if flag not in "isu":
                    raise self._error(f"(?{flag} is not supported; the flags are i and s")
                self._flags += flag
            if flag == ")":
                return self._regexes.empty
        piece = self._choice(depth + 1)
        self._next("a ) is missing")
        self._flags = outer_flags
        return _Context(lookahead, (piece,)) if lookahead else piece

    def _class(self) -> CharSet:
        negated = self._take("^")
        if self._sees("]"):
            raise self._error(r"dialects disagree on a ] that comes first in a class; write \] or [\s\S]")
        ranges: list[tuple[int, int]] = []
        while not self._take("]"):
            if self._sees("[:") and self._pattern[self._at + 2 : self._at + 10].partition(":]")[0].isalpha():
                raise self._error("a POSIX class such as [:alpha:] is not supported")
            member = self._member()
            if self._sees("-") and not self._sees("-]") and charsets.size(member) == 1:
                self._at += 1
                last = self._member()
                if charsets.size(last) > 1:
                    member += charsets.of("-") + last
                elif last < member:
                    raise self._error("the ends of a range are out of order")
                else:
                    member = ((member[0][0], last[0][0]),)
            self._regexes.budget.spend(3 + len(member))
            ranges += member
        chars = self._cased(charsets.union(ranges))
        return charsets.invert(chars) if negated else chars

    def _member(self) -> CharSet:
        if self._take(r"\b"):
            return charsets.of("\b")
        char = self._next("a ] is missing")
        return self._escape() if char == "\\" else charsets.of(char)

    def _cased(self, chars: CharSet) -> CharSet:
        if "i" not in self._flags:
            return chars
        partners = charsets.other_case(chars)
        self._regexes.budget.spend(len(partners) + len(chars))
        return charsets.union([*chars, *partners])

    def _escape(self) -> CharSet:
        char = self._next("the pattern ends in a backslash")
        if char in "dwsDWSpP":
            chars = _CLASSES.get(char.lower()) or self._property()
            return charsets.invert(chars) if char.isupper() else chars
        if char in "xuU":
            point = self._hexadecimal({"x": 2, "u": 4, "U": 8}[char])
            if 0xD800 <= point < 0xDC00 and self._pattern[self._at : self._at + 3].lower() == r"\ud":
                self._at += 2
                if (second := self._hexadecimal(4)) < 0xDC00:
                    raise self._error("this is not a surrogate pair")
                point = 0x10000 + (point - 0xD800 << 10) + second - 0xDC00
            return ((point, point),)
        following = self._pattern[self._at : self._at + 1]
        if char == "c" and following.isascii() and following.isalpha():
            return charsets.of(chr(ord(self._next("")) % 32))
        if char == "0" and not following.isdigit():
            return charsets.of("\0")
        if char in "123456789k":
            raise self._error("a backreference is not supported")
        if char.isascii() and char.isalnum() and char not in _CONTROLS:
            raise self._error(rf"\{char} is not a known escape")
        return charsets.of(_CONTROLS.get(char, char))

    def _property(self) -> CharSet:
        name = self._until("}") if self._take("{") else self._next("a property name is missing")
        self._regexes.budget.spend(5_000)  # the first use of a name scans all of Unicode
        chars = charsets.unicode_property(name)
        if not chars:
            raise self._error(rf"\p{{{name[:40]}}} is not supported; general categories and scripts are")
        return chars

    def _hexadecimal(self, width: int) -> int:
        digits = (
            self._until("}") if self._take("{") else "".join(self._next("a digit is missing") for _ in range(width))
        )
        if not digits or digits.strip("0123456789abcdefABCDEF") or int(digits, 16) > charsets.LAST:
            raise self._error("this is not a hexadecimal code point")
        return int(digits, 16)
