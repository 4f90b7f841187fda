"""What wakes a lazy grammar. Patterns come from clients, so they run on RE2, whose time is linear in the text."""

import re
from collections.abc import Sequence
from typing import Any

import re2

from bonsaiq.grammar.gbnf.vocabulary import Vocabulary, single_token
from bonsaiq.protocol.constraint import Trigger
from bonsaiq.protocol.errors import InvalidRequest

MAX_TRIGGERS = 64
MAX_TRIGGER_CHARACTERS = 2048
MAX_PATTERN_STEPS = 5000  # RE2's instructions for all patterns together, which bound the work per byte of text

# The ECMAScript forms that RE2 spells otherwise. Other escapes and sets are matched only to step over them.
_ECMASCRIPT = re.compile(r"\\u([0-9a-fA-F]{4})|\\.|\[\^\]", re.DOTALL)


class Triggers:
    """Raises InvalidRequest for a trigger that could not work."""

    def __init__(self, triggers: Sequence[Trigger], vocabulary: Vocabulary) -> None:
        if len(triggers) > MAX_TRIGGERS:
            raise InvalidRequest(f"a grammar can have at most {MAX_TRIGGERS} triggers")
        self.tokens: set[int] = set()
        self._words: list[bytes] = []
        self._searches: list[Any] = []
        self._steps = 0
        for index, trigger in enumerate(triggers):
            try:
                self._add(trigger, vocabulary)
            except ValueError as error:
                raise InvalidRequest(f"grammar trigger {index}: {error}") from None

    def find(self, text: bytes, searched: int) -> int | None:
        """Where the grammar starts, if a word or pattern fires. None did in the first `searched` bytes."""
        starts = [text.find(word, max(0, searched - len(word) + 1)) for word in self._words]
        for search in self._searches:
            if match := search(text):
                groups = (match.span(group) for group in range(1, match.re.groups + 1))
                starts.append(next((start for start, end in groups if end > start), match.start()))
        return min((start for start in starts if start >= 0), default=None)

    def _add(self, trigger: Trigger, vocabulary: Vocabulary) -> None:
        value = trigger.value
        if trigger.kind == "token":
            if not isinstance(value, int) or not 0 <= value < len(vocabulary.pieces):
                raise ValueError(f"the token must be an id below {len(vocabulary.pieces)}")
            self.tokens.add(value)
        elif not isinstance(value, str) or not 0 < len(value) <= MAX_TRIGGER_CHARACTERS:
            raise ValueError(f"the value must be a text of 1 to {MAX_TRIGGER_CHARACTERS} characters")
        elif trigger.kind == "word":
            word = value.encode()
            token = single_token(vocabulary, value)
            # Text that merely spells a control token is not that token.
            if token is not None and token in vocabulary.control_tokens:
                self.tokens.add(token)
            else:
                self._words.append(word)
        else:
            pattern = _compile(value)
            self._steps += pattern.programsize
            if self._steps > MAX_PATTERN_STEPS:
                raise ValueError(f"the patterns compile to more than the limit of {MAX_PATTERN_STEPS} steps")
            self._searches.append(pattern.search if trigger.kind == "pattern" else pattern.fullmatch)


def _compile(pattern: str) -> Any:
    def respell(form: re.Match[str]) -> str:
        if form[1]:
            return f"\\x{{{form[1]}}}"
        return r"[\s\S]" if form[0] == "[^]" else form[0]

    options = re2.Options()
    options.log_errors = False
    options.max_mem = 1 << 20
    try:
        return re2.compile(_ECMASCRIPT.sub(respell, pattern).encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")[:100]
        raise ValueError(f"bad pattern: {reason!a}; look-around and back-references are not supported") from None
