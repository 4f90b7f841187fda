"""Reads one reply to a chat, as it arrives, into its thought, its text and its tool calls."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.grammar import CallGrammar
from bonsaiq.api.chat.tools.parser import Call, CallDelta, CallParser
from bonsaiq.protocol.generation import Generation
from bonsaiq.text.phases import Phase, PhaseTracker, Piece


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyReader:
    """The result does not depend on how the reply is cut into calls of `feed`.

    The tokens show where each part lies. The worker's text, which a stop string delays or cuts, shows how far to go.
    """

    def __init__(
        self, model: ServedModel, generation: Generation, grammar: CallGrammar | None, *, raw_thought: bool = False
    ) -> None:
        """With `raw_thought`, the thought and its markup stay in the content."""
        self._phases = PhaseTracker(generation, model.tokenizer, model.card.end_tokens)
        self._parser = grammar and CallParser(grammar)
        self._raw_thought = raw_thought
        self._pieces: deque[Piece] = deque()
        self._unread_chars = 0
        self._has_thought = False
        # White space waits for what follows: at the end of a thought, and before a call, it only sets things apart.
        self._thought_space = self._content_space = ""

    @property
    def thought_tokens(self) -> int:
        return self._phases.thought_tokens

    @property
    def calls(self) -> list[Call]:
        return self._parser.calls if self._parser else []

    def feed(self, tokens: Sequence[int], text: str) -> Parts:
        for token in tokens:
            self._pieces += self._phases.accept(token)
        self._unread_chars += len(text)
        return self._read()

    def flush(self) -> Parts:
        """At the end: what was still held back."""
        self._pieces += self._phases.flush()
        parts = self._read()
        parts.content += self._content_space
        return parts

    def _read(self) -> Parts:
        parts, calls = Parts(), ""
        for phase, text in self._certain_pieces():
            if phase is Phase.CALL:
                self._content_space = ""
                calls += text
            elif phase is Phase.ANSWER and self._parser:
                text = self._content_space + text
                parts.content += text.rstrip()
                self._content_space = text[len(text.rstrip()) :]
            elif phase is Phase.ANSWER or self._raw_thought:
                parts.content += text
            elif phase is Phase.THOUGHT:
                text = self._thought_space + text if self._has_thought else text.lstrip()
                parts.reasoning += text.rstrip()
                self._thought_space = text[len(text.rstrip()) :]
                self._has_thought |= bool(text)
        if self._parser and calls:
            parts.calls = self._parser.feed(calls)
        return parts

    def _certain_pieces(self) -> Iterator[Piece]:
        while self._pieces and self._unread_chars:
            phase, text = self._pieces.popleft()
            if len(text) > self._unread_chars:
                self._pieces.appendleft(Piece(phase, text[self._unread_chars :]))
                text = text[: self._unread_chars]
            self._unread_chars -= len(text)
            yield Piece(phase, text)
