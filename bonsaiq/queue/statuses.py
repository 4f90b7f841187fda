"""Reads what the status and fleet scripts answer."""

from typing import Any

from bonsaiq.protocol.events import Done, Failed, Progress, unpack_event
from bonsaiq.queue.records import JobStatus, ModelTotals, QueueLoad, Snapshot, TenantLoad, WorkerLoad
from bonsaiq.queue.routing import LOAD_FAILED, choose_routes
from bonsaiq.queue.scripts import AsyncScripts, as_bytes

_LOADING = "The model is loading."


def job_status(job: dict[str, Any]) -> JobStatus:
    progress, final = (unpack_event(as_bytes(job[name])) if name in job else None for name in ("progress", "final"))
    blocked = _blocked(**job["obstacle"]) if "obstacle" in job else None
    return JobStatus(
        id=job["id"],
        status=job["status"],
        model=job["model"],
        fingerprint=job["fingerprint"],
        priority="background" if job["background"] else "interactive",
        created=job["created"],
        worker=job.get("worker"),
        parked=job["parked"],
        place=job.get("place"),
        blocked=blocked,
        loading=blocked == _LOADING,
        progress=progress if isinstance(progress, Progress) else None,
        key_id=job.get("key_id"),
        prompt_tokens=job["prompt_tokens"],
        completion_tokens=job["tokens"],
        final=final if isinstance(final, Done | Failed) else None,
    )


def _blocked(need: int, context: int | None = None, offer: str | None = None) -> str:
    if offer:
        return LOAD_FAILED if offer == "failed" else _LOADING
    if context is None:
        return "No worker serves the version of the model that this job was queued for."
    return f"The job needs {need} tokens of context, and no worker has more than {context}."


async def take_snapshot(scripts: AsyncScripts, *, backlog: bool) -> Snapshot:
    fleet = await scripts.run("fleet", whole=True)
    memory = await scripts.command("INFO", "memory")
    # A scan may give an entry twice.
    queues: dict[str, QueueLoad] = {}
    tenants: dict[str, TenantLoad] = {}
    cursors = {"queues": "0", "tenants": "0"} if backlog else None
    while cursors:
        page = await scripts.run("loads", cursors=cursors)
        queues |= {queue["name"]: QueueLoad.from_stored(queue) for queue in page["queues"]}
        tenants |= {tenant["name"]: TenantLoad.from_stored(tenant) for tenant in page["tenants"]}
        cursors = page["cursors"]
    return Snapshot(
        models={model["fingerprint"]: model["name"] for model in fleet["models"]},
        routes=choose_routes(fleet["models"], fleet["workers"]),
        totals={model["name"]: _totals(model["totals"]) for model in fleet["models"]},
        unread_tokens={model["fingerprint"]: model["unread"] for model in fleet["models"]},
        workers=sorted(map(WorkerLoad.from_stored, fleet["workers"]), key=lambda worker: worker.name),
        queues=list(queues.values()),
        tenants=[tenants[name] for name in sorted(tenants)],
        memory_bytes=memory["used_memory"],
        memory_limit_bytes=memory.get("maxmemory", 0),
    )


def _totals(fields: list[str]) -> ModelTotals:
    return ModelTotals.from_stored(dict(zip(fields[::2], fields[1::2], strict=True)))
