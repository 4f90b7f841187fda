"""Reads tool calls out of an answer as it arrives. The worker holds the answer to the grammar, so it is well formed,
though it may break off anywhere."""

import json
import secrets
from collections.abc import Callable, Generator
from dataclasses import dataclass

from bonsaiq.api.chat.tools.arguments import FUNCTION_END, KEY_START, VALUE_END, Arguments, ValueKind
from bonsaiq.api.chat.tools.grammar import FRAMES, CallGrammar
from bonsaiq.api.chat.tools.offer import CALL_START, CallSyntax
from bonsaiq.grammar.schema.engine import HEADER, TextMatcher

# A step of the parser, which yields whenever it needs more text.
_Step = Generator[None, None, None]


@dataclass(frozen=True)
class Call:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallDelta:
    call: Call
    # A stretch of the JSON text of its arguments.
    arguments: str
    is_first: bool = False


class CallParser:
    """The result does not depend on how the answer is cut into calls of `feed`."""

    def __init__(self, grammar: CallGrammar) -> None:
        self._grammar = grammar
        self._buffer = ""
        self._held_space = ""
        self._is_in_content = True
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self.calls: list[Call] = []
        self._steps = self._read_answer()

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        """The content and the parts of calls that are now certain."""
        self._buffer += text
        next(self._steps)
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas

    def flush(self) -> str:
        """At the end: content that was held back in case a call followed."""
        return self._held_space + self._buffer if self._is_in_content else ""

    def _read_answer(self) -> _Step:
        if self._grammar.has_preamble:
            yield from self._pass_until(CALL_START, self._add_content)
        else:
            while len(self._buffer) < len(CALL_START) and CALL_START.startswith(self._buffer):
                yield
            if not self._buffer.startswith(CALL_START):
                while True:
                    self._content.append(self._buffer)
                    self._buffer = ""
                    yield
        self._is_in_content = False

        before, between, after = FRAMES[self._grammar.syntax]
        while True:
            yield from self._take_until(before)
            name = yield from self._take_until(between)
            self.calls.append(Call(len(self.calls), f"call_{secrets.token_hex(12)}", name))
            self._deltas.append(CallDelta(self.calls[-1], "", is_first=True))
            if self._grammar.syntax is CallSyntax.JSON:
                yield from self._pass_until(after, self._add_arguments)
            else:
                yield from self._read_parameters(self._grammar.arguments[name])

    def _read_parameters(self, arguments: Arguments) -> _Step:
        self._add_arguments("{")
        separator = ""
        while (tag := (yield from self._take_until(">"))) + ">" != FUNCTION_END:
            yield from self._take_until("\n")
            key = tag.removeprefix(KEY_START)
            self._add_arguments(f"{separator}{_quoted(key)}:")
            yield from self._read_value(arguments.kinds.get(key) or arguments.kinds[None])
            yield from self._take_until("\n")
            separator = ","
        self._add_arguments("}")

    def _read_value(self, kind: ValueKind) -> _Step:
        if not kind.may_be_string:
            yield from self._pass_until(VALUE_END, self._add_arguments)
        elif not kind.json_rules:
            self._add_arguments('"')
            yield from self._pass_until(VALUE_END, lambda text: self._add_arguments(_quoted(text)[1:-1]))
            self._add_arguments('"')
        else:
            # Only the whole text shows which it is: 3 is a number if the schema allows that number.
            text = yield from self._take_until(VALUE_END)
            matcher = TextMatcher(f"{HEADER}start: {kind.rule}\n{kind.json_rules}")
            self._add_arguments(text if matcher.first_mismatch(text.encode()) is None else _quoted(text))

    def _pass_until(self, marker: str, receive: Callable[[str], None]) -> _Step:
        """Hands on text as soon as it cannot be part of `marker`, and drops the marker."""
        while (found := self._buffer.find(marker)) < 0:
            starts = range(max(0, len(self._buffer) - len(marker) + 1), len(self._buffer) + 1)
            certain = next(start for start in starts if marker.startswith(self._buffer[start:]))
            receive(self._buffer[:certain])
            self._buffer = self._buffer[certain:]
            yield
        receive(self._buffer[:found])
        self._buffer = self._buffer[found + len(marker) :]

    def _take_until(self, marker: str) -> Generator[None, None, str]:
        parts: list[str] = []
        yield from self._pass_until(marker, parts.append)
        return "".join(parts)

    def _add_content(self, text: str) -> None:
        """White space before a call only sets it apart."""
        text = self._held_space + text
        self._content.append(text.rstrip())
        self._held_space = text[len(self._content[-1]) :]

    def _add_arguments(self, text: str) -> None:
        if self._deltas and self._deltas[-1].call is self.calls[-1]:
            last = self._deltas.pop()
            self._deltas.append(CallDelta(last.call, last.arguments + text, last.is_first))
        elif text:
            self._deltas.append(CallDelta(self.calls[-1], text))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
