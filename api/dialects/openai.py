"""What OpenAI's chat and text completions have in common: the envelope, and the end of a stream."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.dialects.usage import finish_reason, timings, token_usage, usage
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.protocol.events import Done, Progress, Tokens


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiRequest(GenerationRequest):
    stream_options: StreamOptions = StreamOptions()


RequestT = TypeVar("RequestT", bound=OpenAiRequest)


class OpenAiDialect(Dialect[RequestT]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: RequestT, model: ServedModel) -> None:
        super().__init__(request, model)
        self._envelope = {
            "id": self.id_prefix + secrets.token_hex(16),
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": self.created,
            "model": model.name,
            "system_fingerprint": model.route.fingerprint,
        }
        self._prompt_tokens = sum(len(generation.prompt) for generation in self.generations[:: request.n])
        self._tokens_read = 0

    @abstractmethod
    def whole_choice(self, index: int, reply: Delta) -> JsonObject: ...

    @abstractmethod
    def empty_choice(self) -> JsonObject: ...

    def last_choice(self, index: int) -> JsonObject:
        """The chunk that carries a choice's finish reason."""
        return self.empty_choice()

    def finish_reason(self, index: int, done: Done) -> str:
        return finish_reason(done)

    def read(self, index: int, event: Tokens) -> Delta:
        self._tokens_read += len(event.tokens)
        return super().read(index, event)

    def chunk(self, index: int, choice: JsonObject, **extra: JsonObject) -> bytes:
        extra = self.timings_so_far(index) | extra
        options = self.request.stream_options
        if options.include_usage and options.continuous_usage_stats:
            extra["usage"] = token_usage(self._prompt_tokens, self._tokens_read)
        return sse.frame({**self._envelope, "choices": [{"index": index, "finish_reason": None, **choice}], **extra})

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        if fields := self.prompt_progress(progress):
            yield self.chunk(index, self.empty_choice(), **fields)

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        extra = {} if self.request.stream_options.include_usage else {"timings": timings(done)}
        yield self.chunk(index, self.last_choice(index) | {"finish_reason": self.finish_reason(index, done)}, **extra)

    def closing_frames(self, endings: Sequence[Done]) -> Iterable[bytes]:
        if self.request.stream_options.include_usage:
            yield sse.frame({**self._envelope, "choices": [], **self._costs(endings)})
        yield b"data: [DONE]\n\n"

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        choices = [
            {"index": index, **self.whole_choice(index, reply), "finish_reason": self.finish_reason(index, done)}
            for index, (reply, done) in enumerate(zip(replies, endings, strict=True))
        ]
        return {**self._envelope, "choices": choices, **self._costs(endings)}

    def _costs(self, endings: Sequence[Done]) -> JsonObject:
        counts = usage(endings, self.request.n)
        counts["prompt_tokens_details"]["cache_write_tokens"] = sum(map(self.cache_writes, endings[:: self.request.n]))
        counts["completion_tokens_details"] = {"reasoning_tokens": sum(map(self.thought_tokens, range(len(endings))))}
        return {"usage": counts, "timings": timings(endings[0])}
