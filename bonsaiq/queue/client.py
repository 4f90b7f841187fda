"""The queue as an API process sees it. Any call may raise Unavailable."""

import asyncio
import hashlib
import logging
import math
import re
import secrets
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import BonsaiqError, InvalidRequest
from bonsaiq.protocol.events import Done, Failed, Progress, unpack_event
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.affinity import prefix_hashes
from bonsaiq.queue.connection import connect_async
from bonsaiq.queue.contact import Contact
from bonsaiq.queue.errors import IdempotencyConflict, JobNotFound, OverLimit, Unavailable
from bonsaiq.queue.events import PAGE_EVENTS, START, EventHub, read_log
from bonsaiq.queue.health import Fault, Health
from bonsaiq.queue.job import GenerationJob
from bonsaiq.queue.keys import card_key
from bonsaiq.queue.records import (
    Accepted,
    Entry,
    Idempotency,
    JobPage,
    JobStatus,
    ModelTotals,
    Priority,
    QueueLoad,
    Snapshot,
    Tenant,
    TenantLoad,
    WorkerLoad,
)
from bonsaiq.queue.routing import Route, choose_routes
from bonsaiq.queue.scripts import AsyncScripts, as_bytes, stop_tasks

log = logging.getLogger(__name__)

MAX_TENANTS = 10_000
DEFAULT_RESULT_TTL_S = 3600
DEFAULT_DEADLINE_S: dict[Priority, float] = {"interactive": 6 * 3600, "background": 7 * 24 * 3600}
MAX_LIFETIME_S = 365 * 24 * 3600
# Open streams wait this long for Redis to come back.
_OUTAGE_LIMIT_S = 60
_UPKEEP_S = 1.0
_NO_MODEL = "No worker has published this model. Try again shortly."


class QueueClient:
    """Use as `async with QueueClient(url) as queue`. Entering does not wait for Redis."""

    def __init__(self, url: str) -> None:
        self._scripts = AsyncScripts(connect_async(url))
        self._hub = EventHub(self._scripts)
        self._health = Health(self._scripts.connection)
        self._name = secrets.token_hex(8)
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._hub.run()), asyncio.create_task(self._keep_up())]
        return self

    async def __aexit__(self, *_: object) -> None:
        await stop_tasks(self._tasks)
        await self._scripts.connection.aclose()

    async def fault(self) -> Fault | None:
        """Why Redis would refuse a job, if it would. Takes at most a second, and never raises."""
        return await self._health.check()

    async def routes(self) -> dict[str, Route]:
        """Every model's name, in order, with the version that should get its next request. One round trip."""
        fleet = await self._scripts.run("fleet")
        return choose_routes(fleet["models"], fleet["workers"])

    async def card(self, route: Route) -> ModelCard:
        """Megabytes that never change for a fingerprint, so keep what you build from them. The route has the
        current context limit."""
        packed = await self._scripts.command("GET", card_key(route.fingerprint))
        if packed is None:
            raise Unavailable(_NO_MODEL)
        return ModelCard.unpack(packed).model_copy(update={"context_limit": route.context_limit})

    async def snapshot(self) -> Snapshot:
        fleet = await self._scripts.run("fleet", whole=True)
        memory = await self._scripts.command("INFO", "memory")
        return Snapshot(
            models={model["fingerprint"]: model["name"] for model in fleet["models"]},
            totals={model["name"]: _totals(model["totals"]) for model in fleet["models"]},
            workers=sorted(map(WorkerLoad.from_stored, fleet["workers"]), key=lambda worker: worker.name),
            queues=[QueueLoad.model_validate(queue) for queue in fleet["queues"]],
            tenants=sorted(map(TenantLoad.model_validate, fleet["tenants"]), key=lambda tenant: tenant.name),
            memory_bytes=memory["used_memory"],
            memory_limit_bytes=memory.get("maxmemory", 0),
        )

    async def enqueue(
        self,
        fingerprint: str,
        tenant: Tenant,
        jobs: Sequence[AnyJob],
        *,
        priority: Priority = "interactive",
        deadline_s: float | None = None,
        result_ttl_s: int = DEFAULT_RESULT_TTL_S,
        idempotency: Idempotency | None = None,
        attached: bool = False,
    ) -> Accepted:
        """Queues all the jobs, or none: raises OverLimit or IdempotencyConflict.

        `deadline_s` counts from now to the job's end. `attached` jobs are cancelled if this process dies.
        """
        if deadline_s is None:
            deadline_s = DEFAULT_DEADLINE_S[priority]
        if not (0 < deadline_s <= MAX_LIFETIME_S and 1 <= result_ttl_s <= MAX_LIFETIME_S):
            raise InvalidRequest(f"a deadline or a result's lifetime must be above 0 and at most {MAX_LIFETIME_S} s")
        if len(jobs) > tenant.max_queued:
            raise InvalidRequest(f"the request has {len(jobs)} choices, but at most {tenant.max_queued} may wait")
        reply = await self._scripts.run(
            "enqueue",
            model=fingerprint,
            tenant=tenant.model_dump(),
            background=priority == "background",
            jobs=[
                {
                    "id": secrets.token_hex(12),
                    "kind": job.kind,
                    "data": GenerationJob.pack_data(job),
                    "prefixes": prefix_hashes(tenant.name, cost.cacheable),
                    "prompt_tokens": cost.prompt_tokens,
                    "need": cost.context,
                }
                for job, cost in ((job, job.cost()) for job in jobs)
            ],
            deadline_s=deadline_s,
            result_ttl_s=result_ttl_s,
            idempotency=idempotency and _sha256(idempotency.key.encode(errors="surrogatepass")),
            digest=idempotency and _sha256(idempotency.request),
            client=self._name if attached else None,
            max_tenants=MAX_TENANTS,
        )
        if "refused" in reply:
            raise _refusal(reply, tenant)
        return Accepted(reply["ids"], reply["created"])

    async def status(self, tenant: str, job_id: str) -> JobStatus:
        """Raises JobNotFound."""
        return _only(await self._scripts.run("status", tenant=tenant, ids=[job_id]))

    async def cancel(self, tenant: str, job_id: str) -> JobStatus:
        """Ends the job now; its slot is free after the step under way. One that has ended stays as it is."""
        return _only(await self._scripts.run("status", tenant=tenant, ids=[job_id], cancel=True))

    async def jobs(self, tenant: str, *, limit: int = 20, cursor: str | None = None) -> JobPage:
        """The tenant's jobs, newest first."""
        if cursor is not None and not re.fullmatch(r"[0-9]{1,15}", cursor):
            raise InvalidRequest("the cursor is not one that an earlier page gave")
        page = await self._scripts.run("status", tenant=tenant, limit=max(limit, 1), cursor=cursor)
        return JobPage([_job_status(job) for job in page["jobs"]], page.get("cursor"))

    async def log(self, tenant: str, job_id: str) -> list[Entry]:
        """All that the job has logged so far. Raises JobNotFound."""
        entries: list[Entry] = []
        while True:
            page, _ = await read_log(self._scripts, tenant, job_id, entries[-1].id if entries else START)
            entries += page
            if len(page) < PAGE_EVENTS:
                return entries

    def events(self, tenant: str, job_id: str, after: str | None = None) -> AsyncGenerator[Entry, None]:
        """Each event after the id `after`, once and in order, up to Done or Failed. Close it with `aclosing`.

        It waits through an outage of Redis. If Redis does not hold the job, or stays away for a minute, it ends with a
        Failed of code `unavailable` that is in no log. Check `after` beforehand with `event_order`.
        """
        return self._hub.follow(tenant, job_id, after or START)

    async def _keep_up(self) -> None:
        """An API reaps too: deadlines must pass, and streams must end, even when no worker is left."""
        contact = Contact()
        while True:
            swept = {"unfinished": False}
            try:
                await self._hub.check_silent_readers()
                swept = await self._scripts.run("sweep", connected_s=contact.connected_s, client=self._name)
                contact.made()
            except Unavailable:
                contact.lost()
                if contact.silent_s > _OUTAGE_LIMIT_S:
                    self._hub.cut_off_readers()
            except Exception:
                log.exception("The queue's upkeep failed")
            await asyncio.sleep(0.01 if swept["unfinished"] else _UPKEEP_S)
            await self.fault()  # so that one is logged though nobody asks


def _sha256(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()


def _totals(fields: list[str]) -> ModelTotals:
    return ModelTotals.from_stored(dict(zip(fields[::2], fields[1::2], strict=True)))


def _refusal(reply: dict[str, Any], tenant: Tenant) -> BonsaiqError:
    match reply["refused"]:
        case "conflict":
            return IdempotencyConflict("This idempotency key was already used for a different request.")
        case "queue":
            return OverLimit(f"The queue is full: at most {tenant.max_queued} of this tenant's jobs may wait.", 1)
        case "rate":
            message = f"This tenant is over its rate of {tenant.tokens_per_minute:g} tokens a minute."
            return OverLimit(message, math.ceil(reply["retry_after_s"]))
        case "tenants":
            return OverLimit(f"The fleet already holds jobs of {MAX_TENANTS} tenants, which is its limit.", 60)
    return Unavailable(_NO_MODEL)


def _only(page: dict[str, Any]) -> JobStatus:
    if not page["jobs"]:
        raise JobNotFound("There is no such job. It may have expired.")
    return _job_status(page["jobs"][0])


def _job_status(job: dict[str, Any]) -> JobStatus:
    progress, final = (unpack_event(as_bytes(job[name])) if name in job else None for name in ("progress", "final"))
    return JobStatus(
        id=job["id"],
        status=job["status"],
        model=job["model"],
        fingerprint=job["fingerprint"],
        priority="background" if job["background"] else "interactive",
        created=job["created"],
        started=job.get("started"),
        worker=job.get("worker"),
        parked=job["parked"],
        place=job.get("place"),
        progress=progress if isinstance(progress, Progress) else None,
        prompt_tokens=job["prompt_tokens"],
        completion_tokens=job["tokens"],
        final=final if isinstance(final, Done | Failed) else None,
    )
