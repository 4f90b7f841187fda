"""A model as the API knows it: its card, and the text tools built from the card."""

from collections.abc import Sequence
from typing import Any

from bonsaiq.api.chat.formats.chat_format import ChatFormat, special_texts
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.template import NO_TEMPLATE
from bonsaiq.api.http.errors import prompt_too_long
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.routing import Route
from bonsaiq.text.infill import infill_markers
from bonsaiq.text.tokenizer import Tokenizer

# Tokenising takes some hundred bytes of memory for each character, so long texts are first counted in slices.
_SLICE_CHARS = 1 << 17
# How many tokens a cut between two slices may add to the count, at most.
_TOKENS_PER_CUT = 64


class _RequestTokenizer(Tokenizer):
    """Every text here is a client's, so one that cannot be tokenised is a bad request."""

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        try:
            return super().encode(text, parse_special=parse_special)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None


class ModelText:
    """Tokenizer and template. They take up to a second to build, and all requests for the model share them."""

    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.tokenizer = _RequestTokenizer(card.tokenizer_json, card.vocab_size)
        self.marks = special_texts(card, self.tokenizer)
        self.chat_format = ChatFormat(card, self.tokenizer) if card.chat_template else None
        self.infill = infill_markers(self.tokenizer)


class ServedModel:
    """A model for the length of one request. Its route, and not its card, has today's context limit."""

    def __init__(self, text: ModelText, route: Route, preset: str | None = None) -> None:
        self.name = preset or route.name
        self.card = text.card
        self.text = text
        self.tokenizer = text.tokenizer
        self.route = route

    def chat_format(self) -> ChatFormat:
        if self.text.chat_format is None:
            raise InvalidRequest(f"{self.card.name} {NO_TEMPLATE}")
        return self.text.chat_format

    def new_images(self) -> SentImages | None:
        """Collects one request's images. None if the model has no vision tower."""
        if (rules := self.card.images) is None:
            return None
        return SentImages(rules, self.tokenizer.decode([rules.token]), self.route.context_limit)

    def check_tokens(self, tokens: Sequence[Any], place: str) -> None:
        for token in tokens:
            if type(token) is not int:
                raise InvalidRequest(f"{place}: a token id should be an integer")
            if not 0 <= token < self.card.vocab_size:
                raise InvalidRequest(
                    f"{place}: unknown token id {token!s:.24}; this model's run from 0 to {self.card.vocab_size - 1}"
                )

    def refuse_vast_prompt(self, text: str) -> None:
        """Stop at the first slice that shows that the text cannot fit, without tokenising the rest."""
        if len(text) <= _SLICE_CHARS:
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self.tokenizer.encode(text[start : start + _SLICE_CHARS], parse_special=True))
            count -= _TOKENS_PER_CUT
            if count > self.route.context_limit:
                raise prompt_too_long(count, self.route.context_limit, exact=False)

    def prompt_pieces(self, prompt: Sequence[int]) -> list[bytes]:
        """As a client would write the prompt: control tokens spelled, but not a BOS that is added anyway."""
        pieces = [self.tokenizer.pieces[token] for token in prompt]
        if prompt and self.card.add_bos and prompt[0] == self.card.bos_token:
            pieces[0] = b""
        return pieces

    def prompt_text(self, prompt: Sequence[int]) -> str:
        return b"".join(self.prompt_pieces(prompt)).decode(errors="replace")

    def reply_piece(self, token: int) -> bytes:
        """What the token adds to a reply. Control tokens and end tokens add nothing."""
        is_silent = token in self.tokenizer.control_tokens or token in self.card.end_tokens
        return b"" if is_silent else self.tokenizer.pieces[token]

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self.card.bos_token
        return [bos, *tokens] if self.card.add_bos and bos is not None and tokens[:1] != [bos] else tokens
