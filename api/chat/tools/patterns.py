"""A call's markup is written once, as patterns. From them come its grammar, its parser and its text in a history.

A pattern is text with these placeholders:

    @name@  the tool's name      @id@   an id that the model makes up     @nl@   up to two newlines
    @key@   an argument's name   @gap@  a little white space, or none     @cut@  nothing; a lexeme ends here
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.protocol.markup import Marker

NAME, KEY = "@name@", "@key@"

_PLACEHOLDER = re.compile("(@(?:name|key|id|nl|gap|cut)@)")
_FREE = {"@id@": "[A-Za-z0-9]{1,9}", "@nl@": r"\n{0,2}", "@gap@": r"\n{0,2} {0,12}"}
_WRITTEN = {"@id@": "0", "@nl@": "\n", "@gap@": "", "@cut@": ""}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def written(pattern: str, word: str = "") -> str:
    """Its usual text, with `word` as the name or key."""
    return _PLACEHOLDER.sub(lambda match: _WRITTEN.get(match[0], word), pattern)


def fixed_start(pattern: str) -> str:
    """As much of it as has only one spelling."""
    return re.split("|".join(_FREE), pattern)[0]


def marker_as_text(marker: Marker) -> str:
    """With each token as text that no markup begins like."""
    return "".join(part if isinstance(part, str) else f"\ufdd0{part};" for part in marker)


def as_regex(pattern: str, word: str = "", *, any_spacing: bool = False) -> str:
    """For Python's `re`, with the regex `word` as the name or key."""

    def text(part: str) -> str:
        return r"\s*".join(map(re.escape, re.split(r"\s+", part))) if any_spacing else re.escape(part)

    holes = _FREE | {NAME: word, KEY: word, "@cut@": ""}
    return "".join(holes[part] if part in holes else text(part) for part in _PLACEHOLDER.split(pattern))


def text_without(regexes: Regexes, marker: str) -> Regex:
    """For a marker whose first character comes only once in it.

    Spelled without a negation: beside a large `maxLength`, llguidance would run out of work proving one empty.
    """
    first = marker[0]

    def other_than(chars: str) -> Regex:
        return regexes.chars(charsets.invert(charsets.of(chars)))

    plain = regexes.repeat(other_than(first), 0, None)
    false_starts = regexes.alt(
        regexes.seq(
            regexes.text(marker[:length]), regexes.optional(regexes.seq(other_than(first + marker[length]), plain))
        )
        for length in range(1, len(marker))
    )
    return regexes.seq(plain, regexes.repeat(false_starts, 0, None))


class Spelling:
    """Patterns in one model's vocabulary, where some of the markup is tokens that text cannot spell."""

    def __init__(self, tokens: Mapping[str, int], end_tokens: Iterable[int] = ()) -> None:
        self._tokens = tokens
        self._end_tokens = frozenset(end_tokens)
        longest_first = sorted(tokens, key=len, reverse=True)
        self._finder = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def marker(self, pattern: str, word: str = "") -> Marker:
        return tuple(part if isinstance(part, int) else written(part, word) for part in self._parts(pattern))

    def lark(self, pattern: str, word: str = "") -> str:
        """An expression that matches it. The text between two tokens is one lexeme, since the lexer never goes back.

        It stops before an end token, which ends the reply in its stead.
        """
        items: list[str] = []
        for part in takewhile(lambda part: part not in self._end_tokens, self._parts(pattern)):
            if isinstance(part, int):
                items.append(f"token_{part}")
            else:
                items += [_lexeme(run, word) for run in part.split("@cut@") if run]
        return " ".join(items) or '""'

    def around(self, regexes: Regexes, lead: str, inside: Regex, end: str) -> tuple[str, Regex, str]:
        """Raw text between two markers, as one lexeme with any text beside it, and the Lark before and after that."""
        before, after = self._finder.split(lead), self._finder.split(end)
        raw = regexes.both(inside, text_without(regexes, end))
        lexeme = regexes.seq(regexes.text(before[-1]), raw, regexes.text(after[0]))
        first, last = "".join(before[:-1]), "".join(after[1:])
        return first and self.lark(first), lexeme, last and self.lark(last)

    def token_rules(self, *, as_text: bool = False) -> str:
        """The rules that `lark` refers to. `as_text` is for a matcher that has no vocabulary."""
        return "".join(
            f"token_{token}: {literal(marker_as_text((token,))) if as_text else f'<[{token}]>'}\n"
            for token in self._tokens.values()
        )

    def _parts(self, pattern: str) -> list[int | str]:
        return [self._tokens.get(part, part) for part in self._finder.split(pattern) if part]


def _lexeme(pattern: str, word: str) -> str:
    if fixed_start(pattern) == pattern:
        return literal(written(pattern, word))

    def escaped(text: str) -> str:
        return "".join(char if char.isascii() and char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)

    return f"/{''.join(_FREE.get(part) or escaped(written(part, word)) for part in _PLACEHOLDER.split(pattern))}/"
