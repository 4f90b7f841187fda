"""POST /v1/completions"""

import codecs
from collections.abc import Iterable
from typing import Any, Self

from pydantic import model_validator

from bonsaiq.api.body import Integer, JsonObject
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.model import ServedModel
from bonsaiq.api.prompt import Prompt, raw_prompts
from bonsaiq.api.request import TopLogprobs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class CompletionsRequest(OpenAiRequest):
    prompt: Any
    logprobs: TopLogprobs | None = None
    best_of: Integer = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("best_of: choices are not ranked; ask for all of them with `n`")
        return self

    def prompts(self, model: ServedModel) -> list[Prompt]:
        return raw_prompts(model, self.prompt)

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

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        if delta.content or delta.logprobs:
            yield self.chunk(index, self.whole_choice(index, delta))

    def last_choice(self, index: int) -> JsonObject:
        return {"text": "", "logprobs": None}

    def whole_choice(self, index: int, reply: Delta) -> JsonObject:
        if self.request.logprobs is None:
            return {"text": reply.content, "logprobs": None}
        logprobs = {
            "tokens": [self._name(token) for token in reply.tokens],
            "token_logprobs": [entry.chosen for entry in reply.logprobs],
            "top_logprobs": [{self._name(token): value for token, value in entry.top} for entry in reply.logprobs],
            "text_offset": [self._advance(index, token) for token in reply.tokens],
        }
        return {"text": reply.content, "logprobs": logprobs}

    def _name(self, token: int) -> str:
        """Names are the keys of `top_logprobs`, so parts of characters must not all become U+FFFD."""
        piece = self.model.tokenizer.pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _advance(self, index: int, token: int) -> int:
        """Where the token starts in the choice's text, in characters."""
        offset = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(self.model.reply_piece(token)))
        return offset
