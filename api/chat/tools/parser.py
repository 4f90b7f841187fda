"""Reads tool calls as they arrive. The worker holds them to the grammar, though they may break off anywhere."""

import secrets
from dataclasses import dataclass

from bonsaiq.api.chat.tools.grammar import CallGrammar
from bonsaiq.api.chat.tools.stream import Step, Stream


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
    """Takes the text from the first call's marker on. The result does not depend on how that is cut."""

    def __init__(self, grammar: CallGrammar) -> None:
        self._grammar = grammar
        # Slow to compile for many tools, so not left to the first `feed`, which runs on the event loop.
        self._head = grammar.syntax.head_regex(grammar.arguments)
        self._stream = Stream()
        # Each call that the text now being fed has touched: whether it began in it, and its arguments.
        self._news: dict[Call, tuple[bool, list[str]]] = {}
        self.calls: list[Call] = []
        self._steps = self._read_calls()

    def feed(self, text: str) -> list[CallDelta]:
        """The parts of calls that are now certain."""
        self._stream.buffer += text
        next(self._steps)
        news, self._news = self._news, {}
        return [CallDelta(call, "".join(parts), is_first) for call, (is_first, parts) in news.items()]

    def _read_calls(self) -> Step:
        syntax, arguments = self._grammar.syntax, self._grammar.arguments
        while True:
            match = yield from self._stream.find(self._head)
            name = next(filter(None, match.groups()))
            self.calls.append(Call(len(self.calls), f"call_{secrets.token_hex(12)}", name))
            self._news[self.calls[-1]] = (True, [])
            yield from syntax.arguments.read(self._stream, arguments[name], self._add_arguments)

    def _add_arguments(self, text: str) -> None:
        if text:
            self._news.setdefault(self.calls[-1], (False, []))[1].append(text)
