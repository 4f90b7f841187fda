"""Stored Responses: keeping one, going on from one, and the routes that read and erase one."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.dialects.base import Dialect
from bonsaiq.api.dialects.conversational import MAX_MESSAGES
from bonsaiq.api.dialects.responses import Responses, ResponsesRequest
from bonsaiq.api.dialects.responses_store import StoredResponse, job_of, response_id
from bonsaiq.api.http.body import parse_json, size_without_images
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import json_response, to_json
from bonsaiq.api.http.openapi import parameters
from bonsaiq.api.http.query import choice, page_size
from bonsaiq.api.http.uploads import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.api.service import Service, admit_user, hold, service_of
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.errors import JobNotFound, Unavailable

log = logging.getLogger(__name__)

MAX_REFERENCED_RESPONSES = 1024
MAX_PAGE = 100

T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=GenerationRequest)

router = APIRouter(prefix="/v1/responses/{response}")


async def keep(service: Service, caller: Caller, dialect: Dialect[Any]) -> None:
    """Call it once the reply is rendered and before it is sent: the client may go on from it at once."""
    if isinstance(dialect, Responses) and dialect.request.store:
        job_id, response, items = dialect.job_ids[0], dialect.finished, dialect.request.input
        record = await service.compute(caller, lambda: StoredResponse.of(response, job_id, items).pack())
        try:
            await service.queue.attach(caller.tenant, job_id, record)
        except Unavailable as error:
            # The client still gets its reply, which was dear to make.
            log.warning("The response of job %s was not stored: %s", job_id, error)


async def recall(request: Request, caller: Caller, fields: RequestT) -> RequestT:
    """The request with the items that it only names put in their places."""
    if not isinstance(fields, ResponsesRequest):
        return fields
    by_job: dict[str | None, set[str]] = {}
    for item in fields.input:
        if item.type == "item_reference":
            by_job.setdefault(job_of(item.id), set()).add(item.id)
    if not (by_job or fields.previous_response_id):
        return fields
    if len(by_job) > MAX_REFERENCED_RESPONSES:
        raise InvalidRequest(f"input: it may refer to items of {MAX_REFERENCED_RESPONSES:,} responses at most")

    service = service_of(request)
    earlier: list[bytes] = []
    found: dict[str, bytes] = {}
    if previous := fields.previous_response_id:
        earlier = await _read(service, caller, previous, StoredResponse.history, "previous_response_id: ")
        hold(request, service.memory(caller, _joined(earlier), 0))
    for job_id, ids in by_job.items():
        items = await _load(service, caller, job_id, partial(StoredResponse.find, ids=ids)) or {}
        if missing := ids - items.keys():
            raise _not_stored(service, "input: there is no item", min(missing))
        hold(request, service.memory(caller, _joined(items.values()), 0))
        found |= items
        _check_size(found.values())

    def whole_input() -> bytes:
        own = [found[item.id] if item.type == "item_reference" else to_json(item.sent) for item in fields.input]
        return b'{"input":[%b]}' % _joined(earlier + own)

    body = await service.compute(caller, whole_input)
    hold(request, service.memory(caller, body, 0))
    await service.uploads.grow(request, caller.account, len(body))
    whole = await service.compute(caller, lambda: ResponsesRequest.parse(parse_json(body)))
    return fields.model_copy(update={"input": whole.input}).with_common_fields()


def _joined(items: Collection[bytes]) -> bytes:
    _check_size(items)
    return b",".join(items)


def _check_size(items: Collection[bytes]) -> None:
    """A conversation is no larger for being stored than it could be if it were sent."""
    is_vast = len(items) > MAX_MESSAGES or (size := sum(map(len, items))) > MAX_BYTES_WITH_IMAGES
    if is_vast or (size > MAX_BODY_BYTES and sum(map(size_without_images, items)) > MAX_BODY_BYTES):
        limits = (
            f"{MAX_MESSAGES:,} items, {MAX_BYTES_WITH_IMAGES >> 20} MiB with its images, or {MAX_BODY_BYTES >> 20} MiB"
        )
        raise InvalidRequest(f"input: with the stored items, the conversation has more than {limits}")


async def _load(service: Service, caller: Caller, job_id: str | None, read: Callable[[StoredResponse], T]) -> T | None:
    if job_id is None:
        return None
    try:
        record = await service.queue.attachment(caller.tenant, job_id)
    except JobNotFound:
        return None
    with service.memory(caller, record, 0):
        return await service.compute(caller, lambda: read(StoredResponse.unpack(record)))


async def _read(service: Service, caller: Caller, name: str, read: Callable[[StoredResponse], T], place: str = "") -> T:
    value = await _load(service, caller, job_of(name) if name.startswith(response_id("")) else None, read)
    if value is None:
        raise _not_stored(service, f"{place}there is no response", name)
    return value


def _not_stored(service: Service, what: str, name: str) -> ApiError:
    return ApiError(
        404,
        f"{what} {name!r:.100}: it has expired, was deleted or was never stored. "
        f"Responses are kept for {service.settings.result_ttl_s} s; send the whole history instead",
    )


@router.get("", openapi_extra=parameters("query", user="string"))
async def get_response(request: Request, response: str) -> Response:
    service, caller = await admit_user(request)
    if request.query_params.get("stream", "false") != "false":
        raise InvalidRequest("stream: a stored response is sent whole")
    return Response(await _read(service, caller, response, StoredResponse.whole), media_type="application/json")


@router.delete("", openapi_extra=parameters("query", user="string"))
async def delete_response(request: Request, response: str) -> Response:
    service, caller = await admit_user(request)
    await _read(service, caller, response, lambda stored: stored)
    await service.queue.erase(caller.tenant, response.removeprefix(response_id("")))
    return json_response({"id": response, "object": "response", "deleted": True})


@router.get(
    "/input_items", openapi_extra=parameters("query", limit="integer", order="string", after="string", user="string")
)
async def list_input_items(request: Request, response: str) -> Response:
    service, caller = await admit_user(request)
    query = request.query_params
    limit, order = page_size(request, 20, MAX_PAGE), choice(request, "order", ("asc", "desc"), "desc")
    page = partial(StoredResponse.input_page, limit=limit, after=query.get("after"), newest_first=order == "desc")
    return Response(await _read(service, caller, response, page), media_type="application/json")
