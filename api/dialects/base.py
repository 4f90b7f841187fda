"""What a dialect must do, and the pieces of a reply that it renders."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.parser import CallDelta
from bonsaiq.api.dialects.usage import TimingsSoFar
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.protocol.events import Done, Logprobs, Progress, Tokens

RequestT = TypeVar("RequestT", bound=GenerationRequest)


@dataclass(slots=True)
class Delta:
    """A stretch of one choice's reply."""

    content: str = ""
    reasoning: str = ""
    tokens: Sequence[int] = ()
    # One for each token, if the request asked for them.
    logprobs: Sequence[Logprobs] = ()
    calls: Sequence[CallDelta] = ()


class Dialect(ABC, Generic[RequestT]):
    """One request and its reply. A stream renders each delta of `read`; a whole reply renders their sum."""

    request_type: ClassVar[type[GenerationRequest]]
    media_type: ClassVar[str] = sse.MEDIA_TYPE
    # Opens a stream whose model has yet to load.
    loading_frame: ClassVar[bytes] = b": loading\n\n"

    def __init__(self, request: RequestT, model: ServedModel) -> None:
        """Does the slow work of templating, tokenising and checking, so it runs off the event loop."""
        self.request = request
        self.model = model
        self.plan = request.plan(model)
        self.generations = self.plan.generations
        # One for each generation, once they are queued.
        self.job_ids: Sequence[str] = ()
        self.created = int(time.time())
        self._timings = [TimingsSoFar() for _ in self.generations]

    @classmethod
    def without_job(cls, request: RequestT) -> JsonObject | None:
        """The answer, but for the model's name, to a request that asks no work of any kind of model."""
        return None

    def note_queued(self, job_ids: Sequence[str]) -> None:
        """From here on the pixels are in Redis, and need no memory while the client waits."""
        self.job_ids = job_ids
        self.generations[:] = [one.model_copy(update={"tiles": ()}) for one in self.generations]

    def read(self, index: int, event: Tokens) -> Delta:
        self._timings[index].read_tokens(event)
        return Delta(event.text, tokens=event.tokens, logprobs=event.logprobs or ())

    def read_progress(self, index: int, progress: Progress) -> None:
        self._timings[index].read_progress(progress)

    def timings_so_far(self, index: int) -> JsonObject:
        """Further fields for each chunk of a stream, if the request asks for them."""
        return {"timings": self._timings[index].now()} if self.request.timings_per_token else {}

    def prompt_progress(self, progress: Progress) -> JsonObject:
        """Fields for a chunk of its own, if the request asks for one."""
        state = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
        return {"prompt_progress": state | {"time_ms": progress.elapsed_ms}} if self.request.return_progress else {}

    def thought_tokens(self, index: int) -> int:
        return 0

    def cache_writes(self, done: Done) -> int:
        return done.prompt_tokens - done.cached_tokens if self.request.cache_prompt else 0

    def filled_context(self, done: Done) -> bool:
        """Whether the reply ran out of room before it reached the request's own limit."""
        return done.reason == "limit" and not done.line_limit and done.completion_tokens != self.request.max_tokens

    def flush(self, index: int) -> Delta | None:
        """At the end of a choice: what `read` was still holding back."""
        return None

    def opening_frames(self) -> Iterable[bytes]:
        return ()

    def keep_alive_frame(self) -> bytes:
        """Blank lines. Some clients fail on a comment, and others would take an empty chunk for the first token."""
        return b"\n\n"

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]: ...

    @abstractmethod
    def done_frames(self, index: int, done: Done) -> Iterable[bytes]: ...

    def closing_frames(self, endings: Sequence[Done]) -> Iterable[bytes]:
        return ()

    @staticmethod
    def error_body(error: ApiError) -> JsonObject:
        return {"error": error.fields}

    def error_frame(self, error: ApiError) -> bytes:
        return sse.frame(self.error_body(error))

    @abstractmethod
    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> Any: ...

    def describe_token(self, token: int) -> JsonObject:
        """The bytes of a reply's tokens join to its text."""
        piece = self.model.reply_piece(token)
        return {"token": piece.decode(errors="replace"), "bytes": list(piece)}
