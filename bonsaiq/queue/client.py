"""The queue as an API process sees it. Any call may raise Unavailable."""

import asyncio
import hashlib
import logging
import math
import re
import secrets
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

import msgpack

from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import BonsaiqError, InvalidRequest
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.batches import Batches
from bonsaiq.queue.connection import connect_async
from bonsaiq.queue.contact import Contact
from bonsaiq.queue.errors import NO_SUCH_JOB, IdempotencyConflict, JobNotFound, OverLimit, Unavailable
from bonsaiq.queue.events import START, EventHub
from bonsaiq.queue.files import Files
from bonsaiq.queue.health import Fault, Health
from bonsaiq.queue.keys import HAD_KEYS, attachment_key, card_key, idempotency_key, request_key
from bonsaiq.queue.ledger import Ledger
from bonsaiq.queue.oversight import Oversight
from bonsaiq.queue.records import (
    Accepted,
    Entry,
    Idempotency,
    JobPage,
    JobStatus,
    Priority,
    Snapshot,
    Tenant,
)
from bonsaiq.queue.requests import pack_request
from bonsaiq.queue.routing import Route, choose_routes
from bonsaiq.queue.scripts import AsyncScripts, stop_tasks
from bonsaiq.queue.statuses import job_status, take_snapshot

log = logging.getLogger(__name__)

MAX_TENANTS = 10_000
# For an account's large requests of one class. `max_queued` jobs with images would fill Redis for everyone.
LARGE_REQUEST_ROOM_BYTES = 256 << 20
DEFAULT_RESULT_TTL_S = 3600
DEFAULT_DEADLINE_S: dict[Priority, float] = {"interactive": 6 * 3600, "background": 7 * 24 * 3600}
MAX_LIFETIME_S = 365 * 24 * 3600
# Open streams wait this long for Redis to come back.
_OUTAGE_LIMIT_S = 60
_UPKEEP_S = 1.0
# The lifetime of a value until the script that follows it has tied it to its jobs.
_UNCLAIMED_S = 60
_JOBS_PER_CALL = 50
_NO_MODEL = "No worker has published this model. Try again shortly."


class QueueClient:
    """Use as `async with QueueClient(url) as queue`. Entering does not wait for Redis."""

    def __init__(self, url: str) -> None:
        self._scripts = AsyncScripts(connect_async(url))
        self.ledger = Ledger(self._scripts)
        self.oversight = Oversight(self._scripts)
        self.files = Files(self._scripts)
        self.batches = Batches(self._scripts)
        self._hub = EventHub(self._scripts)
        self._health = Health(self._scripts.connection)
        self._name = secrets.token_hex(8)
        self._snapshot: Snapshot | None = None
        self._snapshots_begun = 0
        self._snapshot_turn = asyncio.Lock()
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

    async def snapshot(self, *, backlog: bool = True) -> Snapshot:
        """Without `backlog` it has no queues and tenants, and is quick. With it, callers that come while one is being
        taken share the next."""
        if not backlog:
            return await take_snapshot(self._scripts, backlog=False)
        begun_before = self._snapshots_begun
        async with self._snapshot_turn:
            if self._snapshot is None or self._snapshots_begun == begun_before:
                self._snapshot = None
                self._snapshots_begun += 1
                self._snapshot = await take_snapshot(self._scripts, backlog=True)
            return self._snapshot

    async def had_keys(self, api_names: Sequence[str]) -> bool:
        """Whether an API that goes by one of these names has required keys."""
        return any([await self._scripts.command("SISMEMBER", HAD_KEYS, name) for name in api_names])

    async def set_had_keys(self, api_names: Sequence[str], had_keys: bool) -> None:
        if api_names:
            await self._scripts.command("SADD" if had_keys else "SREM", HAD_KEYS, *api_names)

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
        store: bool = True,
        key_id: str | None = None,
        choices: int = 1,
        continued: bool = False,
    ) -> Accepted:
        """Queues all the jobs, or none: raises OverLimit or IdempotencyConflict.

        `deadline_s` counts from now to the job's end. `attached` jobs are cancelled if this process dies,
        and erased too unless `store`. `key_id` is for `cancel_key` and the ledger. That counts a prompt once for each
        run of `choices` jobs, and the call as a request unless it has `continued` an earlier one.
        """
        if deadline_s is None:
            deadline_s = DEFAULT_DEADLINE_S[priority]
        if not (0 < deadline_s <= MAX_LIFETIME_S and 1 <= result_ttl_s <= MAX_LIFETIME_S):
            raise InvalidRequest(f"a deadline or a result's lifetime must be above 0 and at most {MAX_LIFETIME_S} s")
        if len(jobs) > tenant.max_queued:
            raise InvalidRequest(f"the request has {len(jobs)} choices, but at most {tenant.max_queued} may wait")
        request = await asyncio.to_thread(pack_request, tenant.name, jobs)
        if request.shared:  # a script would copy it several times, while every step waits
            await self._scripts.command("SET", request_key(request.jobs[0]["id"]), request.shared, "EX", _UNCLAIMED_S)
        reply = await self._scripts.run(
            "enqueue",
            model=fingerprint,
            tenant=tenant.model_dump(),
            background=priority == "background",
            jobs=request.jobs,
            shared=bool(request.shared),
            deadline_s=deadline_s,
            result_ttl_s=result_ttl_s,
            idempotency=idempotency and _sha256(idempotency.key.encode(errors="surrogatepass")),
            digest=idempotency and _sha256(idempotency.request),
            client=self._name if attached else None,
            store=store,
            key_id=key_id,
            choices=choices,
            continued=continued,
            max_tenants=MAX_TENANTS,
            room_bytes=LARGE_REQUEST_ROOM_BYTES,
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

    async def erase(self, tenant: str, job_id: str) -> JobStatus | None:
        """Cancels the job if need be, and removes all of it. Returns its last status; None if it was gone."""
        page = await self._scripts.run("status", tenant=tenant, ids=[job_id], cancel=True, erase=True)
        return _only(page) if page["jobs"] else None

    async def cancel_key(self, key_id: str) -> int:
        """Cancels the jobs that were queued with an API key, and returns their number."""
        canceled = 0
        while True:
            batch = await self._scripts.run("revoke", key_id=key_id)
            canceled += int(batch["canceled"])
            if not batch["unfinished"]:
                return canceled

    async def jobs(self, tenant: str, *, limit: int = 20, cursor: str | None = None) -> JobPage:
        """The tenant's jobs, newest first."""
        if cursor is not None and not re.fullmatch(r"[0-9]{1,15}", cursor):
            raise InvalidRequest("the cursor is not one that an earlier page gave")
        jobs: list[JobStatus] = []
        for left in range(max(limit, 1), 0, -_JOBS_PER_CALL):
            page = await self._scripts.run("status", tenant=tenant, limit=min(left, _JOBS_PER_CALL), cursor=cursor)
            jobs += map(job_status, page["jobs"])
            if (cursor := page.get("cursor")) is None:
                break
        return JobPage(jobs, cursor)

    async def jobs_of(self, tenant: str, key: str) -> list[str]:
        """The jobs that were queued with an idempotency key."""
        packed = await self._scripts.command("GET", idempotency_key(tenant, _sha256(key.encode())))
        return list(msgpack.unpackb(packed)["ids"]) if packed else []

    async def attach(self, tenant: str, job_id: str, data: bytes) -> None:
        """Keeps `data` for as long as the reply of a job that has ended. Does nothing for any other."""
        await self._scripts.command("SET", attachment_key(tenant, job_id), data, "EX", _UNCLAIMED_S)
        await self._scripts.run("attach", tenant=tenant, id=job_id)

    async def attachment(self, tenant: str, job_id: str) -> bytes:
        """Raises JobNotFound."""
        data: bytes | None = await self._scripts.command("GET", attachment_key(tenant, job_id))
        if data is None:
            raise JobNotFound(NO_SUCH_JOB)
        return data

    def read(self, tenant: str, job_id: str) -> AsyncGenerator[Entry, None]:
        """What the job had logged when the reading began, a page in memory at a time. Raises JobNotFound."""
        return self._hub.read(tenant, job_id)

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


def _refusal(reply: dict[str, Any], tenant: Tenant) -> BonsaiqError:
    match reply["refused"]:
        case "conflict":
            return IdempotencyConflict("This idempotency key was already used for a different request.")
        case "queue":
            return OverLimit(f"The queue is full: at most {tenant.max_queued} of this tenant's jobs may wait.", 1)
        case "room":
            room = f"{LARGE_REQUEST_ROOM_BYTES >> 20} MiB"
            return OverLimit(f"The queue is full: this tenant's images and other large requests may take {room}.", 5)
        case "rate":
            message = f"This tenant is over its rate of {tenant.tokens_per_minute:g} tokens a minute."
            return OverLimit(message, math.ceil(reply["retry_after_s"]))
        case "tenants":
            return OverLimit(f"The fleet already holds jobs of {MAX_TENANTS} tenants, which is its limit.", 60)
        case "lost":
            return Unavailable("Redis lost the request while it was being queued. Send it again.")
    return Unavailable(_NO_MODEL)


def _only(page: dict[str, Any]) -> JobStatus:
    if not page["jobs"]:
        raise JobNotFound(NO_SUCH_JOB)
    return job_status(page["jobs"][0])
