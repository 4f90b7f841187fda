"""Prompts that ask for the code between a prefix and a suffix, in the vocabulary's fill-in-the-middle tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt
from bonsaiq.api.http.errors import prompt_too_long
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.text.infill import InfillMarkers

# Tokenising takes some hundred bytes for each character, so no more of a vast file is read than is needed.
_FIRST_CHARS = 1 << 17
# How many tokens a cut through a text may change, at most.
_TOKENS_PER_CUT = 64
# A character that no token joins to what follows it.
_LONER = "\u263a"


class OtherFile(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    model: ServedModel
    markers: InfillMarkers

    @classmethod
    def of(cls, model: ServedModel, field: str) -> "Infill":
        if model.text.infill is None:
            raise InvalidRequest(f"{field}: {model.card.name} has no fill-in-the-middle tokens, such as <|fim_prefix|>")
        return cls(model, model.text.infill)

    def whole(self, prefix: str, suffix: str) -> Prompt:
        self.model.refuse_vast_prompt(prefix + suffix)
        prompt = self._prompt([], self._encode(prefix), self._encode(suffix, as_start=False))
        if len(prompt.tokens) > self.model.route.context_limit:  # before the suffix is read again for other prefixes
            raise prompt_too_long(len(prompt.tokens), self.model.route.context_limit)
        return prompt

    def fitted(self, prefix: str, suffix: str, others: Sequence[OtherFile], room: int) -> Prompt:
        """Leaves out the earliest of the other files, and then what is furthest from the cursor, to fit `room`."""
        room = max(0, room - len(self._prompt([], [], []).tokens))
        before, after = self._nearest(prefix, room, is_prefix=True), self._nearest(suffix, room, is_prefix=False)
        if (left := room - len(before) - len(after)) < 0:
            after = after[: max(room // 4, room - len(before))]
            return replace(self._prompt([], before[max(0, len(before) + len(after) - room) :], after), truncated=True)

        opening, closing = self._project()
        files = self._latest(others, left - len(opening) - len(closing))
        if truncated := len(files) < len(others):
            # A share that does not depend on the cursor keeps the same files, and so the cache, from key to key.
            while sum(map(len, files)) > self.model.route.context_limit // 2:
                files.pop()
        context = [*opening, *(token for file in reversed(files) for token in file), *closing] if files else []
        return replace(self._prompt(context, before, after), truncated=truncated)

    def _prompt(self, context: list[int], before: list[int], after: list[int]) -> Prompt:
        markers = self.markers
        prefix, suffix = [markers.prefix, *before], [markers.suffix, *after]
        hole = [*suffix, *prefix] if markers.middle is None else [*prefix, *suffix, markers.middle]
        return Prompt(self.model.with_bos(context + hole), stop_tokens=markers.stops)

    def _project(self) -> tuple[list[int], list[int]]:
        """What stands before the other files, and between them and the one being edited. Clients name neither."""
        if self.markers.file is None:
            return [], []
        opening = [] if self.markers.project is None else [self.markers.project, *self._encode("project\n")]
        return opening, [self.markers.file, *self._encode("current\n")]

    def _latest(self, others: Sequence[OtherFile], room: int) -> list[list[int]]:
        """As many as fit, the last one first."""
        files = []
        for name, text in reversed(others):
            if self.markers.file is None:
                tokens = self._nearest(f"--- {name} ---\n{text}\n\n", room, is_prefix=True)
            else:
                tokens = [self.markers.file, *self._nearest(f"{name}\n{text}", room, is_prefix=True)]
            if (room := room - len(tokens)) < 0:
                break
            files.append(tokens)
        return files

    def _nearest(self, text: str, room: int, *, is_prefix: bool) -> list[int]:
        """All of its tokens, or more than `room` of those at the cursor."""
        chars = _FIRST_CHARS
        while True:
            tokens = self._encode(text[-chars:] if is_prefix else text[:chars], as_start=is_prefix)
            if chars >= len(text) or len(tokens) > room + _TOKENS_PER_CUT:
                return tokens
            chars *= 2

    def _encode(self, text: str, *, as_start: bool = True) -> list[int]:
        """A file may spell the markers, which some vocabularies do not count as control tokens."""
        tokenizer, markers = self.model.tokenizer, self.markers.all
        tokens = tokenizer.encode(text, parse_special=False)
        if not as_start and tokenizer.decode(tokens) == f" {text}":
            # SentencePiece begins a text with a space, which would change the indentation after the cursor.
            lead = len(tokenizer.encode(_LONER, parse_special=False))
            tokens = tokenizer.encode(_LONER + text, parse_special=False)[lead:]
        spelled = (tokenizer.byte_by_byte(tokenizer.pieces[token]) if token in markers else [token] for token in tokens)
        return [token for run in spelled for token in run]
