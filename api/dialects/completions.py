"""POST /v1/completions"""

import codecs
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from pydantic import model_validator

from bonsaiq.api.chat.infill import Infill
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import MAX_CHOICES, Prompt, is_prompt_list
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.http.body import Integer, JsonObject
from bonsaiq.api.request.generations import Plan, PromptRequest, TopLogprobs
from bonsaiq.api.request.logprobs import LogprobList
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Logprobs, Progress

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_ALTERNATIVES_PER_CHUNK = 4096


class CompletionsRequest(OpenAiRequest, PromptRequest):
    logprobs: TopLogprobs | None = None
    n_probs: TopLogprobs = 0
    echo: bool = False
    best_of: Integer = 1
    suffix: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("best_of: choices are not ranked; ask for all of them with `n`")
        if self.suffix and self.echo:
            raise ValueError("suffix: cannot go with `echo`")
        return self

    def common_fields(self) -> JsonObject:
        return {"logprobs": self.logprobs or self.n_probs or None}

    def prompts(self, model: ServedModel) -> list[Prompt]:
        if not self.suffix:
            return super().prompts(model)
        infill = Infill.of(model, "suffix")
        prefixes: Any = self.prompt if is_prompt_list(self.prompt) else [self.prompt]
        if len(prefixes) > MAX_CHOICES or not all(isinstance(prefix, str) for prefix in prefixes):
            raise InvalidRequest(f"prompt: with a `suffix` it should be a string, or up to {MAX_CHOICES} of them")
        return [infill.whole(prefix, self.suffix) for prefix in prefixes]

    def plan(self, model: ServedModel, **fields: Any) -> Plan:
        if self.echo and self.logprobs is not None:
            # The cache holds no logits.
            return PromptRequest.plan(self.model_copy(update={"cache_prompt": False}), model, prompt_logprobs=True)
        return super().plan(model)

    def logprobs_wanted(self) -> int | None:
        return self.logprobs


class _Echo:
    """What is still to be echoed of a prompt."""

    def __init__(self, model: ServedModel, prompt: Sequence[int]) -> None:
        self._model, self._prompt = model, prompt
        self._sent = 0
        # Nothing predicts a first token.
        self._scored = 1
        self._scores = LogprobList()

    def read(self, progress: Progress) -> None:
        """By position, since a job that moves to another worker reads its prompt again."""
        end = min(progress.processed + 1, progress.total)
        if progress.logprobs and end > self._scored:
            self._scores.extend(progress.logprobs[self._scored - end :])
            self._scored = end

    def take(self, size: int) -> Iterator["_Stretch"]:
        """What has been scored, `size` tokens at a time. The first stretch has all of the text."""
        scores, self._scores = self._scores, LogprobList()
        pieces, first = self._model.prompt_pieces(self._prompt), self._scored - len(scores)
        while (start := self._sent) < self._scored:
            end = self._sent = min(start + size, self._scored)
            text = "" if start else self._model.prompt_text(self._prompt)
            own = scores if size >= self._scored else scores[max(0, start - first) : end - first]
            yield _Stretch(text, self._prompt[start:end], pieces[start:end], own, opens=not start)


@dataclass(frozen=True)
class _Stretch:
    text: str = ""
    tokens: Sequence[int] = ()
    pieces: Sequence[bytes] = ()
    scores: Sequence[Logprobs] = ()
    # Whether it begins with the prompt's first token, which has no score.
    opens: bool = False


class Completions(OpenAiDialect[CompletionsRequest]):
    request_type = CompletionsRequest
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionsRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._decoders = [_Utf8Decoder("replace") for _ in self.generations]
        self._offsets = [0] * len(self.generations)
        self._echoes = {index: _Echo(model, job.prompt) for index, job in enumerate(self.generations) if request.echo}

    def read_progress(self, index: int, progress: Progress) -> None:
        super().read_progress(index, progress)
        if index in self._echoes:
            self._echoes[index].read(progress)

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        """A long prompt's alternatives go out as they come, in small chunks."""
        yield from super().progress_frames(index, progress)
        if progress.logprobs and index in self._echoes:
            for stretch in self._echoes[index].take(_ALTERNATIVES_PER_CHUNK // (self.request.logprobs or 1)):
                yield self.chunk(index, self._choice(index, stretch, Delta()))

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        if delta.content or delta.logprobs:
            yield self.chunk(index, self.whole_choice(index, delta))

    def empty_choice(self) -> JsonObject:
        return {"text": "", "logprobs": None}

    def last_choice(self, index: int) -> JsonObject:
        return self.whole_choice(index, Delta()) if index in self._echoes else self.empty_choice()

    def whole_choice(self, index: int, reply: Delta) -> JsonObject:
        echo = self._echoes.pop(index, None)
        return self._choice(index, next(echo.take(sys.maxsize), _Stretch()) if echo else _Stretch(), reply)

    def _choice(self, index: int, echo: _Stretch, reply: Delta) -> JsonObject:
        text = echo.text + reply.content
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}

        def entries() -> Iterator[Logprobs | None]:
            return chain([None] * echo.opens, echo.scores, reply.logprobs)

        pieces = chain(echo.pieces, map(self.model.reply_piece, reply.tokens))
        logprobs = {
            "tokens": (self._name(token) for token in chain(echo.tokens, reply.tokens)),
            "token_logprobs": (entry and entry.chosen for entry in entries()),
            "top_logprobs": (entry and {self._name(token): value for token, value in entry.top} for entry in entries()),
            "text_offset": (self._advance(index, piece) for piece in pieces),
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
