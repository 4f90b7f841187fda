"""Routes for operators: probes, metrics and the state of the fleet."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from bonsaiq.api.catalog.names import NO_WORKER
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import json_response
from bonsaiq.api.service import admit, service_of
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.health import Fault
from bonsaiq.queue.records import Snapshot
from bonsaiq.queue.tenant_names import account_of, shown_name

_OK = {"status": "ok"}
# A model that a supervisor loads on demand answers too.
_SERVES = ("ready", "loading", "idle")

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
@router.get("/v1/health", include_in_schema=False)
async def health(request: Request) -> Response:
    service = service_of(request)
    if fault := await service.queue.fault():
        raise Unavailable(fault.message)
    models = await service.catalog.models()
    if not any(model.route.state in _SERVES for model in models):
        raise Unavailable(NO_WORKER)
    # So that the first request does not wait for a tokenizer.
    await asyncio.to_thread(lambda: [model.tokenizer.compiled() for model in models if model.route.ready])
    return json_response(_OK)


@router.get("/readyz")
@router.head("/readyz", include_in_schema=False)
async def readyz(request: Request) -> Response:
    queue = service_of(request).queue
    fault = await queue.fault()
    # A full Redis would take every replica out of service, and then nobody could read or cancel a job.
    if fault and fault not in (Fault.OUT_OF_MEMORY, Fault.DISK_FAILING):
        raise Unavailable(fault.message)
    routes = [] if fault else (await queue.routes()).values()
    # So a rolling upgrade keeps the old APIs in service until there is a worker for this one's jobs.
    if any(route.outdated for route in routes) and not any(route.ready for route in routes):
        raise Unavailable("Every worker is of an earlier release, and cannot run this API's jobs. Upgrade one.")
    return json_response(_OK)


@router.get("/livez")
@router.head("/livez", include_in_schema=False)
async def livez() -> Response:
    return json_response(_OK)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service, snapshot = service_of(request), None
    tenants: frozenset[str] = frozenset()
    with contextlib.suppress(Unavailable):  # This process's own figures say so.
        _, caller = await admit(request)
        if not caller.admin:
            raise ApiError(403, "/metrics shows every tenant's use, so it needs a key with `admin = true`")
        snapshot, tenants = await service.queue.snapshot(), service.config.tenant_names
    text = await asyncio.to_thread(service.metrics.render, await service.queue.fault(), snapshot, tenants)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status")
async def status(request: Request) -> Response:
    service, caller = await admit(request)
    snapshot = await service.queue.snapshot()
    fleet = await service.compute(
        caller, _fleet, snapshot, lambda tenant: caller.admin or account_of(tenant) == caller.account
    )
    return await service.respond(caller, fleet)


def _fleet(snapshot: Snapshot, is_visible: Callable[[str], bool]) -> JsonObject:
    """Anyone may see how busy the fleet is. Who keeps it busy is for admins."""
    workers = [
        worker.model_dump(include={"name", "slots", "running", "parked", "context_limit", "draining", "store"})
        | {"helping": worker.helping}
        | {"model": snapshot.models.get(worker.model, worker.model), "fingerprint": worker.model}
        for worker in snapshot.workers
    ]

    loads: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    queued_by_tenant: Counter[str] = Counter()
    for queue in snapshot.queues:
        key = snapshot.models.get(queue.fingerprint, queue.fingerprint), queue.priority
        loads[key].update(queued=queue.queued, running=queue.held - queue.parked, parked=queue.parked)
        queued_by_tenant[queue.tenant] += queue.queued
    queues = [{"model": model, "priority": priority, **loads[model, priority]} for model, priority in sorted(loads)]
    totals = {
        "prompt_tokens": sum(each.prompt_tokens for each in snapshot.totals.values()),
        "completion_tokens": sum(each.completion_tokens for each in snapshot.totals.values()),
    }

    recent_tokens = sum(tenant.recent_tokens for tenant in snapshot.tenants)
    visible = [tenant for tenant in snapshot.tenants if is_visible(tenant.name)]
    tenants = (
        tenant.model_dump(include={"weight", "running", "prompt_tokens", "completion_tokens"})
        | {"name": shown_name(tenant.name)}
        | {"queued": queued_by_tenant[tenant.name], "share": recent_tokens and tenant.recent_tokens / recent_tokens}
        for tenant in visible
    )
    models = [{"name": name, "state": route.state, "jobs": route.jobs} for name, route in snapshot.routes.items()]
    return {"models": models, "workers": workers, "queues": queues, "tenants": tenants, "totals": totals}
