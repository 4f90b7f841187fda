"""The dialect routes: queue a request's jobs, follow them while the client waits, and cancel them if it leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.dialects.anthropic import Messages
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.dialects.chat import Chat
from bonsaiq.api.dialects.completions import Completions
from bonsaiq.api.dialects.fold import Updates, fold
from bonsaiq.api.dialects.llama import Llama, LlamaInfill
from bonsaiq.api.dialects.ollama import OllamaChat, OllamaGenerate
from bonsaiq.api.dialects.responses import Responses
from bonsaiq.api.http.body import parse_json
from bonsaiq.api.http.errors import job_error
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import request_body
from bonsaiq.api.http.sse import EventStream
from bonsaiq.api.routes.stored_responses import keep, recall
from bonsaiq.api.service import Service, admit, hold
from bonsaiq.protocol.events import Done, Failed, Progress, Tokens
from bonsaiq.queue.records import Entry

_ERASE_WAIT_S = 2

DIALECTS: dict[str, type[Dialect[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/completion": Llama,
    "/infill": LlamaInfill,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
}
# Other spellings that llama-server answers to.
_ALIASES: dict[str, type[Dialect[Any]]] = {"/chat/completions": Chat, "/responses": Responses, "/completions": Llama}


def _endpoint(dialect_type: type[Dialect[Any]]) -> Callable[[Request], Awaitable[Response]]:
    async def reply(request: Request) -> Response:
        if isinstance(accepted := await _accept(request, dialect_type), Response):
            return accepted
        service, caller, dialect, updates = accepted
        if dialect.request.stream:
            frames, keep_alive_s = _frames(service, caller, dialect, updates), service.settings.keep_alive_s
            return EventStream(
                frames,
                service.connections,
                dialect.error_frame,
                dialect.keep_alive_frame,
                keep_alive_s,
                dialect.media_type,
            )
        async with aclosing(updates), service.connections.watch(request.receive):
            replies, endings = await fold(dialect, updates)
        whole = await service.compute(caller, dialect.whole, replies, endings)
        await keep(service, caller, dialect)
        return await service.respond(caller, whole)

    return reply


async def _accept(
    request: Request, dialect_type: type[Dialect[Any]]
) -> tuple[Service, Caller, Dialect[Any], Updates] | Response:
    service, caller = await admit(request)
    async with service.uploads.read(request, caller.account, images=True) as body:
        arrival = time.monotonic()
        fields = await service.compute(caller, lambda: dialect_type.request_type.parse(parse_json(body)))
        caller = caller.for_user(fields.user)
        if answer := dialect_type.without_job(fields):
            return json_response({"model": (await service.find_model(caller, fields.model)).name, **answer})
        fields, model = await service.resolve(caller, await recall(request, caller, fields))
        dialect = await service.compute(caller, dialect_type, fields, model)
        prompt_tokens = sum(len(generation.prompt) for generation in dialect.generations[:: fields.n])
        hold(request, service.memory(caller, body, prompt_tokens))
        accepted = await service.enqueue(caller, fields, model, dialect.generations, attached=True, choices=fields.n)
    dialect.note_queued(accepted.job_ids)
    return service, caller, dialect, _updates(service, caller, accepted.job_ids, dialect, arrival)


async def _updates(
    service: Service, caller: Caller, job_ids: list[str], dialect: Dialect[Any], arrival: float
) -> Updates:
    """Ends when every job is done. If it is closed before that, or one job fails, the others are cancelled."""
    tenant, pacer, erase = caller.tenant, service.pacer(caller), not dialect.request.store
    unfinished = dict(enumerate(job_ids))
    clocks = [service.metrics.clock(dialect.model.card.name, arrival) for _ in job_ids]
    try:
        yield 0, None
        async with aclosing(_merge([service.queue.events(tenant, job_id) for job_id in job_ids])) as entries:
            async for index, (_, event) in entries:
                await pacer.turn()
                match event:
                    case Tokens():
                        clocks[index].tokens_came(len(event.tokens))
                        yield index, dialect.read(index, event)
                    case Progress():
                        dialect.read_progress(index, event)
                        yield index, event
                    case Done():
                        clocks[index].reply_ended()
                        job_id = unfinished.pop(index)
                        if erase:
                            # Before the client learns of the end. If Redis is away, the reply need not wait for it.
                            await asyncio.wait([service.release(tenant, [job_id], erase=True)], timeout=_ERASE_WAIT_S)
                        if rest := dialect.flush(index):
                            yield index, rest
                        yield index, event
                    case Failed():
                        raise job_error(event)
    finally:
        if unfinished:
            service.release(tenant, unfinished.values(), erase=erase)


async def _merge(logs: Sequence[AsyncGenerator[Entry, None]]) -> AsyncGenerator[tuple[int, Entry], None]:
    if len(logs) == 1:  # The usual case costs no task for each event.
        async with aclosing(logs[0]):
            async for entry in logs[0]:
                yield 0, entry
        return

    merged: asyncio.Queue[tuple[int, Entry] | Exception | None] = asyncio.Queue(len(logs))

    async def forward(index: int) -> None:
        try:
            async with aclosing(logs[index]):
                async for entry in logs[index]:
                    await merged.put((index, entry))
            await merged.put(None)
        except Exception as error:
            await merged.put(error)

    tasks = [asyncio.create_task(forward(index)) for index in range(len(logs))]
    try:
        for _ in logs:
            while item := await merged.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()


async def _frames(
    service: Service, caller: Caller, dialect: Dialect[Any], updates: Updates
) -> AsyncGenerator[bytes, None]:
    endings: dict[int, Done] = {}
    async with aclosing(updates):
        async for index, update in updates:
            match update:
                case None:
                    if dialect.loading_frame and dialect.model.route.state in ("idle", "loading"):
                        yield dialect.loading_frame
                    frames = dialect.opening_frames()
                case Delta():
                    frames = dialect.delta_frames(index, update)
                case Progress():
                    # These may hold the alternatives of hundreds of prompt tokens.
                    for frame in dialect.progress_frames(index, update):
                        yield frame
                        await service.pacer(caller).turn()
                    continue
                case Done():
                    endings[index] = update
                    frames = list(dialect.done_frames(index, update))
                    await keep(service, caller, dialect)
            if data := b"".join(frames):
                yield data
    yield b"".join(dialect.closing_frames([endings[index] for index in sorted(endings)]))


router = APIRouter()
for path, dialect_class in DIALECTS.items():
    body_schema = request_body(dialect_class.request_type)
    router.post(path, name=dialect_class.__name__, openapi_extra=body_schema)(_endpoint(dialect_class))
for path, dialect_class in _ALIASES.items():
    router.post(path, include_in_schema=False)(_endpoint(dialect_class))
