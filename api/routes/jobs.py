"""The queue's own routes. A job outlives its connection."""

import base64
import io
import json
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.completions import CompletionsRequest
from bonsaiq.api.dialects.usage import finish_reason, timings, token_usage, usage
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import JsonObject, parse_json
from bonsaiq.api.http.errors import job_error
from bonsaiq.api.http.json_stream import Pieces, json_pieces, json_response, stream_json, to_json
from bonsaiq.api.http.openapi import parameters, request_body
from bonsaiq.api.http.query import page_size
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.api.service import Service, admit, admit_user
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Failed, Logprobs, Progress, Tokens, Vectors
from bonsaiq.queue.events import event_order
from bonsaiq.queue.records import Entry, Idempotency, JobStatus

MAX_PAGE = 1000
MAX_IDEMPOTENCY_KEY_CHARS = 255

router = APIRouter(prefix="/v1/jobs")


@router.post("", status_code=202, openapi_extra=request_body(ChatRequest, CompletionsRequest))
async def create_job(request: Request) -> Response:
    service, caller = await admit(request)
    key = request.headers.get("idempotency-key")
    async with service.uploads.read(request, caller.account, images=True) as body:
        fields, idempotency = await service.compute(caller, _read_job, body, key)
        caller = caller.for_user(fields.user)
        fields, model = await service.resolve(caller, fields)
        plan = await service.compute(caller, fields.plan, model)
        job_ids, is_new = await service.enqueue(caller, fields, model, plan.generations, idempotency=idempotency)

    status = "queued" if is_new else (await service.queue.status(caller.tenant, job_ids[0])).status
    answer = {"id": job_ids[0], "status": status} | ({"ids": job_ids} if len(job_ids) > 1 else {})
    return json_response(answer, 202, {"Location": f"/v1/jobs/{job_ids[0]}"})


def _read_job(body: bytes, key: str | None) -> tuple[GenerationRequest, Idempotency | None]:
    fields = parse_json(body)
    is_chat = fields.get("messages") is not None
    if is_chat == (fields.get("prompt") is not None):
        raise InvalidRequest("a job needs either `messages` or `prompt`")
    if fields.get("echo"):
        raise InvalidRequest("echo: only /v1/completions echoes the prompt")
    if fields.get("store") is False:
        raise InvalidRequest("store: a job has to be kept for its reader; DELETE erases it once it has ended")
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_CHARS:
        raise InvalidRequest(f"Idempotency-Key: should have 1 to {MAX_IDEMPOTENCY_KEY_CHARS} characters")
    request_type: type[GenerationRequest] = ChatRequest if is_chat else CompletionsRequest
    # `json.dumps` would hold the interpreter, and so every stream, until it had done.
    canonical = json.JSONEncoder(sort_keys=True).iterencode(fields)
    return request_type.parse(fields), Idempotency(key, "".join(canonical).encode()) if key else None


@router.get("", openapi_extra=parameters("query", limit="integer", cursor="string", user="string"))
async def list_jobs(request: Request) -> Response:
    service, caller = await admit_user(request)
    limit, cursor = page_size(request, 20, MAX_PAGE), request.query_params.get("cursor") or None
    page = await service.queue.jobs(caller.tenant, limit=limit, cursor=cursor)
    jobs = map(summary, page.jobs)
    return await service.respond(
        caller, {"object": "list", "data": jobs, "has_more": bool(page.cursor), "next_cursor": page.cursor}
    )


@router.get("/{job_id}")
async def get_job(request: Request, job_id: str) -> Response:
    service, caller = await admit_user(request)
    job = await service.queue.status(caller.tenant, job_id)
    return await stream_json(_whole_job(service, caller, job), service.connections)


@router.delete("/{job_id}")
async def delete_job(request: Request, job_id: str) -> Response:
    """Cancels a job, or erases one that has ended."""
    service, caller = await admit_user(request)
    job = await service.queue.status(caller.tenant, job_id)
    if job.status in ("queued", "running"):
        job = await service.queue.cancel(caller.tenant, job_id)
        return await stream_json(_whole_job(service, caller, job), service.connections)

    async def last_reading() -> Pieces:
        try:
            async with aclosing(_whole_job(service, caller, job)) as pieces:
                async for piece in pieces:
                    yield piece
            await service.queue.erase(caller.tenant, job_id)  # before the answer ends
        except BaseException:
            service.release(caller.tenant, [job_id], erase=True)
            raise

    return await stream_json(last_reading(), service.connections)


@router.get("/{job_id}/events", openapi_extra=parameters("header", **{"Last-Event-ID": "string"}))
async def follow_job(request: Request, job_id: str) -> Response:
    service, caller = await admit_user(request)
    if after := request.headers.get("last-event-id") or None:
        try:
            event_order(after)
        except InvalidRequest as error:
            raise InvalidRequest(f"Last-Event-ID: {error}") from None
    await service.queue.status(caller.tenant, job_id)
    pacer = service.pacer(caller)

    async def frames() -> AsyncGenerator[bytes, None]:
        async with aclosing(service.queue.events(caller.tenant, job_id, after)) as entries:
            async for entry in entries:
                await pacer.turn()
                if service.gate.is_revoked(caller) and not isinstance(entry.event, Failed):
                    return
                yield _event_frame(entry)

    # This server's own trouble is not the job's end, so the stream just closes and the client resumes it.
    return sse.EventStream(
        frames(), service.connections, lambda _: b"", lambda: b": keep-alive\n\n", service.settings.keep_alive_s
    )


async def _whole_job(service: Service, caller: Caller, job: JobStatus) -> Pieces:
    """One pass over the log. Log-probabilities may take a hundred megabytes, so they go out as they are read."""
    pacer = service.pacer(caller)
    text, tokens, has_logprobs = io.StringIO(), array("i"), False
    yield to_json(summary(job)).removesuffix(b"}")
    # The log is read after the status, so a job that is said to have ended has all of its text.
    async with aclosing(service.queue.read(caller.tenant, job.id)) as entries:
        async for _, event in entries:
            await pacer.turn()
            if isinstance(event, Tokens):
                text.write(event.text)
                tokens.extend(event.tokens)
                for entry in event.logprobs or ():
                    yield (b"," if has_logprobs else b',"logprobs":[') + to_json(_logprobs(entry))
                    has_logprobs = True
    yield b"]" * has_logprobs + b',"text":' + to_json(text.getvalue()) + b',"tokens":'
    for piece in json_pieces(tokens):
        yield piece
    yield b"}"


def summary(job: JobStatus) -> JsonObject:
    done = job.final if isinstance(job.final, Done) else None
    cached = job.progress.cached if job.progress else 0
    return {
        "id": job.id,
        "status": job.status,
        "model": job.model,
        "priority": job.priority,
        "created": int(job.created),
        "worker": job.worker,
        "parked": job.parked,
        "queue_position": None if job.place is None else job.place + 1,
        "blocked": job.blocked,
        "loading": job.loading,
        "progress": job.progress and _progress(job.progress),
        "finish_reason": done and finish_reason(done),
        "usage": usage([done]) if done else token_usage(job.prompt_tokens, job.completion_tokens, cached),
        "timings": done and timings(done),
        "error": job_error(job.final).fields if isinstance(job.final, Failed) else None,
    }


def _token_event(event: Tokens) -> JsonObject:
    output = {"text": event.text, "tokens": event.tokens}
    return {**output, "logprobs": map(_logprobs, event.logprobs)} if event.logprobs else output


def _logprobs(entry: Logprobs) -> JsonObject:
    return {"logprob": entry.chosen, "top_logprobs": [{"id": token, "logprob": value} for token, value in entry.top]}


def _progress(progress: Progress) -> JsonObject:
    return {name: getattr(progress, name) for name in ("processed", "total", "cached", "workers", "elapsed_ms")}


def _event_frame(entry: Entry) -> bytes:
    match event := entry.event:
        case Tokens():
            name, data = "token", _token_event(event)
        case Progress():
            name, data = "progress", _progress(event)
        case Vectors():
            name, data = "vectors", {"base64": base64.b64encode(event.rows).decode()}
        case Done():
            name = "done"
            data = {"finish_reason": finish_reason(event), "usage": usage([event]), "timings": timings(event)}
        case Failed():
            name, data = "error", {"error": job_error(event).fields}
    return sse.frame(data, event=name, event_id=entry.id)
