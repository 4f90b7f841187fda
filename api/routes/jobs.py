"""The queue's own routes. A job outlives its connection."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.completions import CompletionsRequest
from bonsaiq.api.dialects.usage import finish_reason, timings, token_usage, usage
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import JsonObject, parse_json, read_body
from bonsaiq.api.http.errors import job_error
from bonsaiq.api.http.openapi import parameters, request_body
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.api.service import Service, admit, json_response
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Failed, Logprobs, Progress, Tokens
from bonsaiq.queue.events import event_order
from bonsaiq.queue.records import Entry, Idempotency, JobStatus

MAX_PAGE = 1000
MAX_IDEMPOTENCY_KEY_CHARS = 255

router = APIRouter(prefix="/v1/jobs")


@router.post("", status_code=202, openapi_extra=request_body(ChatRequest, CompletionsRequest))
async def create_job(request: Request) -> Response:
    service, caller = admit(request)
    key = request.headers.get("idempotency-key")
    fields, idempotency = await service.compute(caller, _read_job, await read_body(request), key)
    caller = caller.for_user(fields.user)
    fields, model = await service.resolve(fields)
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
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_CHARS:
        raise InvalidRequest(f"Idempotency-Key: should have 1 to {MAX_IDEMPOTENCY_KEY_CHARS} characters")
    request_type: type[GenerationRequest] = ChatRequest if is_chat else CompletionsRequest
    idempotency = Idempotency(key, json.dumps(fields, sort_keys=True).encode()) if key else None
    return request_type.parse(fields), idempotency


@router.get("", openapi_extra=parameters("query", limit="integer", cursor="string", user="string"))
async def list_jobs(request: Request) -> Response:
    service, tenant = _admit_tenant(request)
    limit = request.query_params.get("limit", "20")
    if not (re.fullmatch(r"[0-9]{1,9}", limit) and 1 <= int(limit) <= MAX_PAGE):
        raise InvalidRequest(f"limit: should be a whole number from 1 to {MAX_PAGE}")
    page = await service.queue.jobs(tenant, limit=int(limit), cursor=request.query_params.get("cursor") or None)
    jobs = [_summary(job) for job in page.jobs]
    return json_response({"object": "list", "data": jobs, "has_more": bool(page.cursor), "next_cursor": page.cursor})


@router.get("/{job_id}")
async def get_job(request: Request, job_id: str) -> Response:
    service, tenant = _admit_tenant(request)
    return await _whole_job(service, tenant, await service.queue.status(tenant, job_id))


@router.delete("/{job_id}")
async def cancel_job(request: Request, job_id: str) -> Response:
    service, tenant = _admit_tenant(request)
    return await _whole_job(service, tenant, await service.queue.cancel(tenant, job_id))


@router.get("/{job_id}/events", openapi_extra=parameters("header", **{"Last-Event-ID": "string"}))
async def follow_job(request: Request, job_id: str) -> Response:
    service, tenant = _admit_tenant(request)
    if after := request.headers.get("last-event-id") or None:
        try:
            event_order(after)
        except InvalidRequest as error:
            raise InvalidRequest(f"Last-Event-ID: {error}") from None
    await service.queue.status(tenant, job_id)

    async def frames() -> AsyncGenerator[bytes, None]:
        async with aclosing(service.queue.events(tenant, job_id, after)) as entries:
            async for entry in entries:
                yield _event_frame(entry)

    # This server's own trouble is not the job's end, so the stream just closes and the client resumes it.
    return sse.EventStream(
        frames(), service.followers, lambda _: b"", lambda: b": keep-alive\n\n", service.keep_alive_s
    )


def _admit_tenant(request: Request) -> tuple[Service, str]:
    """These requests have no body, so a front end's `user` goes in the query."""
    service, caller = admit(request)
    return service, caller.for_user(request.query_params.get("user")).tenant


async def _whole_job(service: Service, tenant: str, job: JobStatus) -> Response:
    # The log is read after the status, so a job that is said to have ended has all of its text.
    events = [entry.event for entry in await service.queue.log(tenant, job.id) if isinstance(entry.event, Tokens)]
    return json_response(_summary(job) | _output(events))


def _summary(job: JobStatus) -> JsonObject:
    done = job.final if isinstance(job.final, Done) else None
    return {
        "id": job.id,
        "status": job.status,
        "model": job.model,
        "priority": job.priority,
        "created": int(job.created),
        "worker": job.worker,
        "queue_position": None if job.place is None else job.place + 1,
        "progress": job.progress and _progress(job.progress),
        "finish_reason": done and finish_reason(done),
        "usage": usage([done]) if done else token_usage(job.prompt_tokens, job.completion_tokens),
        "timings": done and timings(done),
        "error": job_error(job.final).fields if isinstance(job.final, Failed) else None,
    }


def _output(events: list[Tokens]) -> JsonObject:
    output = {
        "text": "".join(event.text for event in events),
        "tokens": [token for event in events for token in event.tokens],
    }
    logprobs = [_logprobs(entry) for event in events for entry in event.logprobs or ()]
    return {**output, "logprobs": logprobs} if logprobs else output


def _logprobs(entry: Logprobs) -> JsonObject:
    return {"logprob": entry.chosen, "top_logprobs": [{"id": token, "logprob": value} for token, value in entry.top]}


def _progress(progress: Progress) -> JsonObject:
    return {"processed": progress.processed, "total": progress.total, "cached": progress.cached}


def _event_frame(entry: Entry) -> bytes:
    match event := entry.event:
        case Tokens():
            name, data = "token", _output([event])
        case Progress():
            name, data = "progress", _progress(event)
        case Done():
            name = "done"
            data = {"finish_reason": finish_reason(event), "usage": usage([event]), "timings": timings(event)}
        case Failed():
            name, data = "error", {"error": job_error(event).fields}
    return sse.frame(data, event=name, event_id=entry.id)
