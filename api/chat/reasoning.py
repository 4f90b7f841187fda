"""Splits a thinking model's output into its thought and its answer, as the output arrives.

The split follows the tokens, as the worker's constraint does: a thought that merely spells `</think>` goes on. Text
never runs ahead of its tokens, so no text has to be held back in case it begins a tag.
"""

from collections.abc import Sequence

from bonsaiq.protocol.generation import MAX_GAP_NEWLINES, Reasoning
from bonsaiq.text.detokenizer import Detokenizer
from bonsaiq.text.tokenizer import Tokenizer


class ReasoningSplitter:
    def __init__(self, reasoning: Reasoning, tokenizer: Tokenizer) -> None:
        self._reasoning = reasoning
        self._pieces = tokenizer.pieces
        self._detokenizer = Detokenizer(tokenizer)
        self._chars_drawn = 0
        self._chars_seen = 0
        # Offsets into the text, each None until the tokens have shown it.
        self._thought_start: int | None = 0 if reasoning.start_token is None else None
        self._thought_end: int | None = None
        self._answer_start: int | None = None
        # Newlines that may still stand between thought and answer.
        self._gap_left = MAX_GAP_NEWLINES
        self.thought_tokens = 0
        self._has_thought = False
        self._held_space = ""

    def feed(self, tokens: Sequence[int], text: str) -> tuple[str, str]:
        """Returns the new (thought, answer) text. The result does not depend on how the output is cut into calls."""
        for token in tokens:
            if self._answer_start is None:
                self._locate(token)
        offset = self._chars_seen
        self._chars_seen += len(text)

        def index(position: int | None) -> int:
            return len(text) if position is None else max(0, position - offset)

        thought = text[index(self._thought_start) : index(self._thought_end)]
        return self._trim(thought), text[index(self._answer_start) :]

    def _locate(self, token: int) -> None:
        piece = self._pieces[token]
        if self._thought_start is None:
            if token == self._reasoning.start_token:
                self._thought_start = self._chars_drawn = len(piece.decode())
            else:
                self._thought_start = self._thought_end = self._answer_start = 0
        elif self._thought_end is None:
            self.thought_tokens += 1
            if token == self._reasoning.end_token:
                self._thought_end = self._chars_drawn + len(self._detokenizer.flush())
                self._chars_drawn = self._thought_end + len(piece.decode())
            else:
                self._chars_drawn += len(self._detokenizer.push(token))
        elif 0 < piece.count(b"\n") == len(piece) <= self._gap_left:
            self._gap_left -= len(piece)
            self._chars_drawn += len(piece)
        else:
            self._answer_start = self._chars_drawn

    def _trim(self, thought: str) -> str:
        """Strip the whole thought: white space waits until more of the thought follows it."""
        thought = self._held_space + thought if self._has_thought else thought.lstrip()
        kept = thought.rstrip()
        self._held_space = thought[len(kept) :]
        self._has_thought |= bool(kept)
        return kept
