"""From a line's body to jobs, and from their logs to the answer that its route would have given."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any, NamedTuple

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.dialects.anthropic import Messages
from bonsaiq.api.dialects.base import Dialect
from bonsaiq.api.dialects.chat import Chat
from bonsaiq.api.dialects.completions import Completions
from bonsaiq.api.dialects.embeddings import EmbeddingsRequest
from bonsaiq.api.dialects.fold import Updates, fold
from bonsaiq.api.dialects.rerank import RerankRequest
from bonsaiq.api.dialects.responses import Responses, ResponsesRequest
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.errors import job_error
from bonsaiq.api.http.json_stream import json_pieces
from bonsaiq.api.request.encodings import EncodeRequest
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.api.service import Service
from bonsaiq.protocol.encoder import Task
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Event, Failed, Progress, Tokens, Vectors
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.errors import Unavailable

_DIALECTS: dict[str, type[Dialect[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_ENCODERS: dict[str, type[EncodeRequest]] = {"/v1/embeddings": EmbeddingsRequest, "/v1/rerank": RerankRequest}
ENDPOINTS = (*_DIALECTS, *_ENCODERS)

_MAX_ENCODE_JOBS, _MAX_VECTOR_BYTES = 128, 16 << 20


def task_of(endpoint: str) -> Task:
    return _ENCODERS[endpoint].task if endpoint in _ENCODERS else "generate"


class Spent(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    thought_tokens: int = 0


class Work(ABC):
    """One line's request. Call `prepare`, queue `jobs`, and give their ids to `answer`."""

    request: GenerationRequest | EncodeRequest
    model: ServedModel
    jobs: Sequence[AnyJob]
    choices = 1
    # Of the results in Redis, where that is known beforehand.
    result_bytes = 0

    def __init__(self, service: Service, caller: Caller, endpoint: str) -> None:
        self._service, self._caller, self._endpoint = service, caller, endpoint

    @abstractmethod
    async def prepare(self, body: JsonObject) -> None: ...

    @abstractmethod
    async def answer(self, job_ids: Sequence[str]) -> tuple[bytes, Spent]:
        """Waits for the jobs. Raises ApiError if one fails, and Unavailable if Redis does."""

    async def _events(self, job_ids: Sequence[str]) -> AsyncGenerator[tuple[int, Event], None]:
        queue, tenant, pacer = self._service.queue, self._caller.tenant, self._service.pacer(self._caller)
        for index, job_id in enumerate(job_ids):
            async with aclosing(queue.events(tenant, job_id)) as entries:
                async for _, event in entries:
                    await pacer.turn()
                    if isinstance(event, Failed):
                        if event.code == "unavailable" and (await queue.status(tenant, job_id)).final != event:
                            raise Unavailable(event.message)  # The reading failed, and not the job.
                        raise job_error(event)
                    yield index, event


class _Reply(Work):
    async def prepare(self, body: JsonObject) -> None:
        service, caller, dialect_type = self._service, self._caller, _DIALECTS[self._endpoint]
        fields = await service.compute(
            caller, dialect_type.request_type.parse, body | {"stream": False, "store": False}
        )
        if isinstance(fields, ResponsesRequest) and (
            fields.previous_response_id or any(item.type == "item_reference" for item in fields.input)
        ):
            raise InvalidRequest("input: a batch may outlast a stored response, so send the whole history")
        fields, self.model = await service.resolve(caller, fields)
        self._dialect = await service.compute(caller, dialect_type, fields, self.model)
        self.request, self.jobs, self.choices = fields, self._dialect.generations, fields.n

    async def answer(self, job_ids: Sequence[str]) -> tuple[bytes, Spent]:
        dialect = self._dialect
        dialect.job_ids = job_ids
        async with aclosing(self._updates(job_ids)) as updates:
            replies, endings = await fold(dialect, updates)
        firsts = endings[:: self.choices]
        spent = Spent(
            sum(done.prompt_tokens for done in firsts),
            sum(done.cached_tokens for done in firsts),
            sum(done.completion_tokens for done in endings),
            sum(map(dialect.thought_tokens, range(len(endings)))),
        )
        body = await self._service.compute(self._caller, lambda: b"".join(json_pieces(dialect.whole(replies, endings))))
        return body, spent

    async def _updates(self, job_ids: Sequence[str]) -> Updates:
        async with aclosing(self._events(job_ids)) as events:
            async for index, event in events:
                if isinstance(event, Tokens):
                    yield index, self._dialect.read(index, event)
                elif isinstance(event, Progress):
                    self._dialect.read_progress(index, event)
                    yield index, event
                elif isinstance(event, Done):
                    yield index, self._dialect.flush(index)
                    yield index, event


class _Encoding(Work):
    request: EncodeRequest

    async def prepare(self, body: JsonObject) -> None:
        service, caller = self._service, self._caller
        self.request = await service.compute(caller, _ENCODERS[self._endpoint].parse, body)
        self.model = await service.find_model(caller, self.request.model, self.request.task)
        self._plan = await service.compute(caller, self.request.plan, self.model)
        self.jobs = await service.compute(caller, lambda: list(islice(self._plan.jobs(), _MAX_ENCODE_JOBS + 1)))
        self.result_bytes = 4 * self._plan.dimensions * len(self._plan.inputs)
        if len(self.jobs) > min(_MAX_ENCODE_JOBS, caller.limits.max_queued) or self.result_bytes > _MAX_VECTOR_BYTES:
            raise InvalidRequest("its texts are too many or too long for one line of a batch; spread them over several")

    async def answer(self, job_ids: Sequence[str]) -> tuple[bytes, Spent]:
        async with aclosing(self._rows(job_ids)) as rows:
            pieces = [piece async for piece in self.request.render(self.model, self._plan, rows)]
        return b"".join(pieces), Spent(self._plan.tokens)

    async def _rows(self, job_ids: Sequence[str]) -> AsyncGenerator[bytes, None]:
        row_bytes, pacer = 4 * self._plan.dimensions, self._service.pacer(self._caller)
        async with aclosing(self._events(job_ids)) as events:
            async for _, event in events:
                if isinstance(event, Vectors):
                    for start in range(0, len(event.rows), row_bytes):
                        yield event.rows[start : start + row_bytes]
                        await pacer.turn()


def work_for(service: Service, caller: Caller, endpoint: str) -> Work:
    return (_Encoding if endpoint in _ENCODERS else _Reply)(service, caller, endpoint)
