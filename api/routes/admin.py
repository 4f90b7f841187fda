"""What an admin may do beyond its own tenant: see every job without its text, cancel jobs, and list the keys."""

import logging
from typing import get_args

from fastapi import APIRouter, Request, Response

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.http.openapi import parameters
from bonsaiq.api.http.query import choice, page_size
from bonsaiq.api.routes.jobs import MAX_PAGE, summary
from bonsaiq.api.service import Service, admit_user
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.oversight import ACTIVE
from bonsaiq.queue.records import JobStatus, Status
from bonsaiq.queue.tenant_names import is_within, shown_name, stored_name

log = logging.getLogger(__name__)

_STATUSES = {"any": get_args(Status), "active": ACTIVE} | {status: (status,) for status in get_args(Status)}

router = APIRouter(prefix="/v1/admin")


async def _admit_admin(request: Request) -> tuple[Service, Caller]:
    service, caller = await admit_user(request)
    if not caller.oversees:
        raise ApiError(403, "this concerns every tenant, so it needs a key with `admin = true`")
    return service, caller


def named_tenant(name: str) -> str:
    try:
        return stored_name(name)
    except ValueError as error:
        raise InvalidRequest(f"tenant: {error}") from None


@router.get(
    "/jobs", openapi_extra=parameters("query", tenant="string", status="string", limit="integer", cursor="string")
)
async def list_every_job(request: Request) -> Response:
    """Every tenant's jobs, without their text."""
    service, caller = await _admit_admin(request)
    query, statuses = request.query_params, _STATUSES[choice(request, "status", _STATUSES, "any")]
    only = query.get("tenant") and named_tenant(query["tenant"])
    tenants = await service.queue.oversight.tenants(lambda name: not only or is_within(name, only))
    page = await service.queue.oversight.jobs(
        tenants, statuses, page_size(request, 100, MAX_PAGE), query.get("cursor", "")
    )
    jobs = (_describe(tenant, job) for tenant, job in page.jobs)
    return await service.respond(
        caller, {"object": "list", "data": jobs, "has_more": bool(page.cursor), "next_cursor": page.cursor}
    )


@router.delete("/jobs/{job_id}")
async def cancel_any_job(request: Request, job_id: str) -> Response:
    """Cancels a job of any tenant. One that has ended stays as it is."""
    service, caller = await _admit_admin(request)
    tenant = await service.queue.oversight.tenant_of(job_id)
    job = await service.queue.cancel(tenant, job_id)
    log.info("The admin %s asked to cancel job %s of %s", caller.account, job_id, shown_name(tenant))
    return json_response(_describe(tenant, job))


@router.delete("/tenants/{tenant}/jobs")
async def cancel_tenants_jobs(request: Request, tenant: str) -> Response:
    """Cancels all that a tenant and its users have queued or running, with their batches."""
    service, caller = await _admit_admin(request)
    parent = named_tenant(tenant)
    # These first, or they would fill the queue again.
    batches = [each for each in await service.queue.batches.open() if is_within(each.tenant, parent) and not each.stop]
    for batch in batches:
        await service.queue.batches.cancel(batch.tenant, batch.id)
    names = await service.queue.oversight.tenants(lambda name: is_within(name, parent))
    jobs = sum([await service.queue.oversight.cancel_all(name) for name in names])
    log.info("The admin %s cancelled %d jobs and %d batches of %s", caller.account, jobs, len(batches), tenant)
    return json_response({"tenant": tenant, "canceled_jobs": jobs, "canceled_batches": len(batches)})


@router.get("/keys")
async def list_keys(request: Request) -> Response:
    """The keys that are not revoked, without their hashes."""
    service, caller = await _admit_admin(request)
    await service.gate.report_uses()
    uses = await service.queue.ledger.last_uses()
    keys = (key.describe() | {"last_used": uses.get(key.id)} for key in service.config.key_by_digest.values())
    return await service.respond(caller, {"object": "list", "data": keys})


def _describe(tenant: str, job: JobStatus) -> JsonObject:
    row: JsonObject = summary(job) | {"tenant": shown_name(tenant), "key": job.key_id}
    if row["error"] and row["error"]["code"] == 400:  # It may quote the request.
        row["error"]["message"] = "The request was at fault."
    return row
