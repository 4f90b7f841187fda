"""POST /v1/completions"""

import codecs
from collections.abc import Iterable
from typing import Any, Self

from pydantic import model_validator

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.http.body import Integer, JsonObject
from bonsaiq.api.request.generations import Plan, PromptRequest, TopLogprobs
from bonsaiq.protocol.events import Logprobs, Progress

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class CompletionsRequest(OpenAiRequest, PromptRequest):
    logprobs: TopLogprobs | None = None
    n_probs: TopLogprobs = 0
    echo: bool = False
    best_of: Integer = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("best_of: choices are not ranked; ask for all of them with `n`")
        return self

    def common_fields(self) -> JsonObject:
        return {"logprobs": self.logprobs or self.n_probs or None}

    def plan(self, model: ServedModel, **fields: Any) -> Plan:
        if self.echo and self.logprobs is not None:
            # The cache holds no logits.
            return PromptRequest.plan(self.model_copy(update={"cache_prompt": False}), model, prompt_logprobs=True)
        return super().plan(model)

    def logprobs_wanted(self) -> int | None:
        return self.logprobs


class Completions(OpenAiDialect[CompletionsRequest]):
    request_type = CompletionsRequest
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionsRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._decoders = [_Utf8Decoder("replace") for _ in self.generations]
        self._offsets = [0] * len(self.generations)
        # The prompts that are still to be echoed, as their log-probabilities so far. Nothing predicts a first token.
        self._echoes: dict[int, list[Logprobs | None]] = {}
        if request.echo:
            self._echoes = {index: [None] for index in range(len(self.generations))}

    def read_progress(self, index: int, progress: Progress) -> None:
        super().read_progress(index, progress)
        if progress.logprobs:
            # By position, since a job that moves to another worker reads its prompt again.
            end = min(progress.processed + 1, progress.total)
            self._echoes[index][end - len(progress.logprobs) : end] = progress.logprobs

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        if delta.content or delta.logprobs:
            yield self.chunk(index, self.whole_choice(index, delta))

    def empty_choice(self) -> JsonObject:
        return {"text": "", "logprobs": None}

    def last_choice(self, index: int) -> JsonObject:
        return self.whole_choice(index, Delta()) if index in self._echoes else self.empty_choice()

    def whole_choice(self, index: int, reply: Delta) -> JsonObject:
        scores = self._echoes.pop(index, [])
        prompt = self.generations[index].prompt if scores else ()
        text = self.model.prompt_text(prompt) + reply.content
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}

        pieces = [*self.model.prompt_pieces(prompt), *map(self.model.reply_piece, reply.tokens)]
        entries = [*scores, *reply.logprobs]
        logprobs = {
            "tokens": [self._name(token) for token in (*prompt, *reply.tokens)],
            "token_logprobs": [entry and entry.chosen for entry in entries],
            "top_logprobs": [entry and {self._name(token): value for token, value in entry.top} for entry in entries],
            "text_offset": [self._advance(index, piece) for piece in pieces],
        }
        return {"text": text, "logprobs": logprobs}

    def _name(self, token: int) -> str:
        """Names are the keys of `top_logprobs`, so parts of characters must not all become U+FFFD."""
        piece = self.model.tokenizer.pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _advance(self, index: int, piece: bytes) -> int:
        """Where the piece starts in the choice's text, in characters."""
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(piece))
        return offset
