"""Follows a reply through its thought, its answer and its calls. The worker and the API run the same tracker."""

import copy
import enum
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple, Self

from bonsaiq.protocol.generation import Generation
from bonsaiq.protocol.markup import Marker
from bonsaiq.text.detokenizer import STAND_INS, Detokenizer
from bonsaiq.text.tokenizer import Tokenizer

# Models leave a blank line between thought and answer. Tokens of newlines alone, up to this many newlines, may follow
# the thought without being part of the answer.
MAX_GAP_NEWLINES = 2


class Phase(enum.Enum):
    # Before anything shows whether the reply thinks.
    OPENING = enum.auto()
    THOUGHT = enum.auto()
    # Where no thought can come any more, and the answer has not begun.
    GAP = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


UNDECIDED = (Phase.OPENING, Phase.GAP)


class Piece(NamedTuple):
    """A stretch of the reply. Markup around a thought or an answer has no phase; a call keeps its markup."""

    phase: Phase | None
    text: str


class Awaited(NamedTuple):
    """A marker that the next token could continue. Its next part is a token or a text."""

    marker: Marker
    leads_to: Phase
    next_part: int | str
    is_last_part: bool


class _Markers:
    """Those that count in one phase, each as text with stand-ins for its tokens."""

    def __init__(self, targets: dict[str, tuple[Marker, Phase]]) -> None:
        self.targets = targets
        # Where one marker begins another, the shorter wins.
        self._sorted: list[str] = []
        for text in sorted(targets):
            if not (self._sorted and text.startswith(self._sorted[-1])):
                self._sorted.append(text)

    def beginning(self, text: str) -> str | None:
        """The marker that `text` begins with."""
        index = bisect_right(self._sorted, text)
        return self._sorted[index - 1] if index and text.startswith(self._sorted[index - 1]) else None

    def continuing(self, text: str) -> Iterator[str]:
        """The markers that begin with `text`."""
        later = map(self._sorted.__getitem__, range(bisect_left(self._sorted, text), len(self._sorted)))
        return takewhile(lambda marker: marker.startswith(text), later)

    def first(self, text: str, starts: Iterable[int]) -> int | None:
        """The first of `starts` where a marker stands, whole or as far as the text goes."""
        return next((at for at in starts if self.beginning(text[at:]) or any(self.continuing(text[at:]))), None)


class PhaseTracker:
    """The pieces add up to the reply's text, in which markers are spelled even if they are control tokens.

    Text that may yet become a marker is held back.
    """

    def __init__(self, generation: Generation, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._stand_ins = dict(zip(generation.marker_tokens(), STAND_INS, strict=False))
        self._tokens = {stand_in: token for token, stand_in in self._stand_ins.items()}
        self._spellings = {ord(stand_in): tokenizer.decode([token]) for stand_in, token in self._tokens.items()}
        # Outside a marker, a control token has no text.
        self._plain = self._spellings | {
            ord(stand_in): "" for stand_in, token in self._tokens.items() if token in tokenizer.control_tokens
        }
        self.end_tokens = frozenset(end_tokens).difference(self._stand_ins)
        self._markers = self._tables(generation)

        reasoning = generation.reasoning
        self.phase = Phase.ANSWER if generation.answer.prefill else Phase.OPENING
        if reasoning is not None and not reasoning.starts:
            self.phase = Phase.THOUGHT
        self.held = ""
        self.gap_left = 0
        # Those that close it included.
        self.thought_tokens = 0
        self.call_start: Marker = ()

    def accept(self, token: int) -> list[Piece]:
        """What the token makes certain. An end token adds nothing."""
        if token in self.end_tokens:
            return []
        self.thought_tokens += self.phase is Phase.THOUGHT
        if self.phase is Phase.CALL and token in self._tokenizer.control_tokens:
            return [Piece(Phase.CALL, self._detokenizer.flush() + self._tokenizer.decode([token]))]
        stand_in = self._stand_ins.get(token)
        text = self.held + (self._detokenizer.flush() + stand_in if stand_in else self._detokenizer.push(token))
        if not text and self.phase in UNDECIDED:
            self.phase = Phase.ANSWER
        self.held = ""
        pieces: list[Piece] = []
        while text:
            text = self._read(text, token, pieces)
        return pieces

    def flush(self) -> list[Piece]:
        """At the end of the reply: what was held back."""
        text, self.held = self.held + self._detokenizer.flush(), ""
        if text[:1] in self._tokens:
            # A marker was cut off, and what there is of it is no text.
            return [Piece(None, text.translate(self._spellings))]
        return [self._piece(Phase.ANSWER if self.phase in UNDECIDED else self.phase, text)] if text else []

    def awaited(self) -> Iterator[Awaited]:
        """The markers that have begun. Where the phase is undecided, also those that could begin."""
        markers = self._markers[self.phase]
        for start in (0,) if self.phase in UNDECIDED else range(len(self.held)):
            for text in markers.continuing(self.held[start:]):
                rest = text[len(self.held) - start :]
                part = self._next_part(rest)
                yield Awaited(*markers.targets[text], part, len(rest) == (len(part) if isinstance(part, str) else 1))

    @property
    def is_closing(self) -> bool:
        """Whether the thought's end has begun with a token that means nothing else."""
        return self.phase is Phase.THOUGHT and self.held[:1] in self._tokens

    def closing_token(self) -> int:
        """The token that takes the thought furthest toward its end."""
        [end] = self._markers[Phase.THOUGHT].targets
        part = self._next_part(end[len(self.held) :])
        return part if isinstance(part, int) else self._tokenizer.tokens_within(part)[-1]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._detokenizer = copy.copy(self._detokenizer)
        return twin

    def _tables(self, generation: Generation) -> dict[Phase, _Markers]:
        def table(markers: Iterable[Marker], target: Phase) -> dict[str, tuple[Marker, Phase]]:
            texts = {
                marker: [self._stand_ins[part] if isinstance(part, int) else part for part in marker]
                for marker in markers
            }
            return {"".join(parts): (marker, target) for marker, parts in texts.items()}

        reasoning, answer = generation.reasoning, generation.answer
        calls = table(answer.call_starts, Phase.CALL)
        before_answer = table(answer.wrappers, Phase.GAP) | ({} if answer.text_first else calls)
        # What a constraint has shaped stays as it is.
        is_free = generation.constraint is None or answer.text_is_free
        in_answer = table(answer.wrappers if is_free else (), Phase.ANSWER) | (calls if answer.text_first else {})
        return {
            Phase.OPENING: _Markers(before_answer | table(reasoning.starts if reasoning else (), Phase.THOUGHT)),
            Phase.THOUGHT: _Markers(table([reasoning.end] if reasoning else (), Phase.GAP)),
            Phase.GAP: _Markers(before_answer),
            Phase.ANSWER: _Markers(in_answer),
            Phase.CALL: _Markers({}),
        }

    def _read(self, text: str, token: int, pieces: list[Piece]) -> str:
        """Takes `text` up to the next change of phase, and returns the rest."""
        if self.phase is Phase.GAP and self._is_gap(text, token):
            self.gap_left -= len(text)
            pieces.append(Piece(None, text))
            return ""
        markers = self._markers[self.phase]
        start = markers.first(text, (0,) if self.phase in UNDECIDED else range(len(text) if markers.targets else 0))
        if start is None and self.phase in UNDECIDED:
            self.phase = Phase.ANSWER
            return text
        if start != 0:
            pieces.append(self._piece(self.phase, text[:start]))
            return "" if start is None else text[start:]
        if (found := markers.beginning(text)) is None:
            self.held = text
            return ""
        self.gap_left = MAX_GAP_NEWLINES if self.phase is Phase.THOUGHT else 0
        marker, self.phase = markers.targets[found]
        if self.phase is Phase.CALL:
            self.call_start = marker
        pieces.append(Piece(Phase.CALL if self.phase is Phase.CALL else None, found.translate(self._spellings)))
        return text[len(found) :]

    def _is_gap(self, text: str, token: int) -> bool:
        return len(text) <= self.gap_left and not text.strip("\n") and self._tokenizer.pieces[token].endswith(b"\n")

    def _piece(self, phase: Phase, text: str) -> Piece:
        return Piece(phase, text.translate(self._spellings if phase is Phase.CALL else self._plain))

    def _next_part(self, rest: str) -> int | str:
        if rest[0] in self._tokens:
            return self._tokens[rest[0]]
        return "".join(takewhile(lambda char: char not in self._tokens, rest))
