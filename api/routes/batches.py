"""OpenAI's Batches. These routes only order and report; api/batches does the work."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from bonsaiq.api.batches.endpoints import ENDPOINTS
from bonsaiq.api.dialects.conversational import one_of
from bonsaiq.api.http.body import Fields, Integer, JsonObject, parse_json
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import parameters, request_body
from bonsaiq.api.http.query import page_size
from bonsaiq.api.routes.files import SHORTEST_LIFETIME_S, listing
from bonsaiq.api.service import admit_user
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.batches import KEPT_S, Batch, BatchOrder
from bonsaiq.queue.files import new_id

MAX_PAGE = 100
_MAX_WINDOW_S = 30 * 24 * 3600
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]

router = APIRouter(prefix="/v1/batches")


class ExpiresAfter(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: Integer = Field(KEPT_S, ge=SHORTEST_LIFETIME_S, le=KEPT_S)


class BatchRequest(Fields):
    input_file_id: str = Field(max_length=100)
    endpoint: Annotated[str, one_of(*ENDPOINTS)]
    completion_window: str = "24h"
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: ExpiresAfter = ExpiresAfter()
    user: str | None = None

    def window_s(self) -> int:
        span = re.fullmatch(r"([1-9][0-9]{0,6})([smhd])", self.completion_window)
        if not span or (seconds := int(span[1]) * _SECONDS[span[2]]) > _MAX_WINDOW_S:
            raise InvalidRequest("completion_window: should be a span such as 24h or 7d, of at most 30d")
        return seconds


@router.post("", openapi_extra=request_body(BatchRequest))
async def create_batch(request: Request) -> Response:
    service, caller = await admit_user(request)
    async with service.uploads.read(request, caller.account) as body:
        fields = await service.compute(caller, lambda: BatchRequest.parse(parse_json(body)))
    order = BatchOrder(
        **fields.model_dump(include={"endpoint", "input_file_id", "completion_window", "metadata"}),
        output_file_id=new_id("file-"),
        error_file_id=new_id("file-"),
        output_lifetime_s=fields.output_expires_after.seconds,
        key_id=caller.key.id if caller.key else "",
    )
    tenant = caller.for_user(fields.user).tenant
    batch = await service.queue.batches.create(tenant, order, fields.window_s(), await service.file_space())
    service.batches_changed.set()
    return json_response(_describe(batch))


@router.get("", openapi_extra=parameters("query", limit="integer", after="string", user="string"))
async def list_batches(request: Request) -> Response:
    service, caller = await admit_user(request)
    limit, after = page_size(request, 20, MAX_PAGE), request.query_params.get("after") or None
    batches = await service.queue.batches.page(caller.tenant, limit + 1, after)
    return await service.respond(caller, listing([_describe(batch) for batch in batches], limit))


@router.get("/{batch_id}", openapi_extra=parameters("query", user="string"))
async def get_batch(request: Request, batch_id: str) -> Response:
    service, caller = await admit_user(request)
    return json_response(_describe(await service.queue.batches.get(caller.tenant, batch_id)))


@router.post("/{batch_id}/cancel", openapi_extra=parameters("query", user="string"))
async def cancel_batch(request: Request, batch_id: str) -> Response:
    """The replies that are finished stay. A batch that has ended stays as it is."""
    service, caller = await admit_user(request)
    batch = await service.queue.batches.cancel(caller.tenant, batch_id)
    service.batches_changed.set()
    return json_response(_describe(batch))


def _describe(batch: Batch) -> JsonObject:
    order, state = batch.order, batch.state
    endings = ("completed", "failed", "expired", "cancelled")
    models = set(state.models.values())
    return {
        "id": batch.id,
        "object": "batch",
        **order.model_dump(include={"endpoint", "input_file_id", "completion_window", "metadata"}),
        "model": models.pop() if len(models) == 1 else None,
        "status": "cancelling" if batch.cancelling and not state.ended else state.status,
        "blocked": state.blocked,
        "errors": {"object": "list", "data": [dict(f) | {"param": None} for f in state.faults]}
        if state.faults
        else None,
        "output_file_id": order.output_file_id if state.ended and state.completed else None,
        "error_file_id": order.error_file_id if state.ended and state.failed else None,
        "created_at": batch.created,
        "expires_at": batch.expires,
        "in_progress_at": state.started,
        "cancelling_at": batch.cancelling,
        "finalizing_at": state.ended if state.status == "completed" else None,
        **{f"{ending}_at": state.ended if state.status == ending else None for ending in endings},
        "request_counts": state.model_dump(include={"total", "completed", "failed"}),
        "usage": {
            "input_tokens": state.prompt_tokens,
            "input_tokens_details": {"cached_tokens": state.cached_tokens},
            "output_tokens": state.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": state.thought_tokens},
            "total_tokens": state.prompt_tokens + state.completion_tokens,
        },
    }
