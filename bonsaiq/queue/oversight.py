"""Jobs across tenants, for admins."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.errors import NO_SUCH_JOB, JobNotFound
from bonsaiq.queue.keys import OWN_PREFIX, RQ_PREFIX
from bonsaiq.queue.records import JobStatus, Status
from bonsaiq.queue.scripts import AsyncScripts
from bonsaiq.queue.statuses import job_status

ACTIVE: tuple[Status, ...] = ("queued", "running")
_JOBS_PER_CALL = 25
# A page may come back short, so that a search for a rare status holds its request for a bounded time.
_CALLS_PER_PAGE = 400


class FleetPage(NamedTuple):
    # Each with its tenant.
    jobs: list[tuple[str, JobStatus]]
    cursor: str | None


class Oversight:
    def __init__(self, scripts: AsyncScripts) -> None:
        self._scripts = scripts

    async def tenants(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Those that have jobs, in order."""
        names = await self._scripts.command("SMEMBERS", f"{OWN_PREFIX}tenants")
        return sorted(filter(is_wanted, (name.decode() for name in names)))

    async def jobs(self, tenants: Sequence[str], statuses: Collection[Status], limit: int, cursor: str) -> FleetPage:
        """Tenant by tenant, the newest first."""
        if not (place := re.fullmatch(r"(?:([^:]+):([0-9]{1,15})?)?", cursor)):
            raise InvalidRequest("the cursor is not one that an earlier page gave")
        found: list[tuple[str, JobStatus]] = []
        calls = 0
        for tenant in (name for name in tenants if name >= (place[1] or "")):
            serial = place[2] if tenant == place[1] else None
            while True:
                if len(found) == limit or calls == _CALLS_PER_PAGE:
                    return FleetPage(found, f"{tenant}:{serial or ''}")
                wanted, calls = min(limit - len(found), _JOBS_PER_CALL), calls + 1
                page = await self._scripts.run("status", tenant=tenant, limit=wanted, cursor=serial)
                found += [(tenant, job_status(job)) for job in page["jobs"] if job["status"] in statuses]
                if (serial := page.get("cursor")) is None:
                    break
        return FleetPage(found, None)

    async def tenant_of(self, job_id: str) -> str:
        """Raises JobNotFound."""
        is_ours = re.fullmatch("[0-9a-f]{24}", job_id)
        queue = is_ours and await self._scripts.command("HGET", f"{RQ_PREFIX}job:{job_id}", "origin")
        if not queue:
            raise JobNotFound(NO_SUCH_JOB)
        return str(queue.decode().partition(":")[2].partition(":")[0])

    async def cancel_all(self, tenant: str) -> int:
        """Returns how many had not ended. The newest go first, so that none takes the slot that another has left."""
        canceled, cursor = 0, None
        while True:
            page = await self._scripts.run("status", tenant=tenant, limit=_JOBS_PER_CALL, cursor=cursor, cancel=True)
            canceled += int(page["canceled"])
            if (cursor := page.get("cursor")) is None:
                return canceled
