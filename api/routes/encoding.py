"""Runs a request's texts as a line of small jobs, of which only a few are in Redis at a time.

So a request of any size takes the same memory there, and its tenant's next query does not wait for all of it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.errors import ApiError, job_error
from bonsaiq.api.request.encodings import EncodeRequest
from bonsaiq.api.request.texts import EncodePlan
from bonsaiq.api.service import Service
from bonsaiq.protocol.encoding import Encoding
from bonsaiq.protocol.events import Failed, Vectors
from bonsaiq.queue.errors import OverLimit, Unavailable
from bonsaiq.queue.records import Accepted

# With two, a worker has one to run while the other's successor is being queued.
_FEWEST_JOBS_AT_ONCE, _MOST_JOBS_AT_ONCE = 2, 64
_OUTAGE_LIMIT_S = 60


async def encode(
    service: Service, caller: Caller, request: EncodeRequest, model: ServedModel, plan: EncodePlan
) -> AsyncGenerator[bytes, None]:
    """Each text's row, in order. Close it with `aclosing`, which cancels and erases what is left."""
    run, jobs, row_bytes = _Run(service, caller, request, model), plan.jobs(), 4 * plan.dimensions
    try:
        await run.begin(next(jobs))
        while run.results:
            # Twice as many as may run, so that one slow worker does not leave the others idle.
            for job in islice(jobs, 2 * run.width - len(run.results)):
                run.add(job)
            rows = await run.results[0]
            run.results.popleft()
            for start in range(0, len(rows), row_bytes):
                yield rows[start : start + row_bytes]
                await service.pacer(caller).turn()
    finally:
        run.close()


class _Run:
    def __init__(self, service: Service, caller: Caller, request: EncodeRequest, model: ServedModel) -> None:
        self._service, self._caller, self._request, self._model = service, caller, request, model
        limits = caller.policy()
        self.width = min(max(model.route.slots, _FEWEST_JOBS_AT_ONCE), _MOST_JOBS_AT_ONCE, limits.max_queued)
        self.results: deque[asyncio.Task[bytes]] = deque()
        self._places = asyncio.Semaphore(self.width)
        self._in_redis: set[str] = set()
        self._closed = False
        deadline_s = caller.deadline_s(request.deadline)
        self._ends_at = deadline_s and time.monotonic() + deadline_s

    async def begin(self, job: Encoding) -> None:
        """A limit or an outage refuses a request here. Once it has been accepted, they only slow it down."""
        await self._places.acquire()
        self.results.append(asyncio.create_task(self._follow(await self._enqueue(job, continued=False))))

    def add(self, job: Encoding) -> None:
        async def run() -> bytes:
            await self._places.acquire()
            return await self._follow(await self._enqueue_patiently(job))

        self.results.append(asyncio.create_task(run()))

    def close(self) -> None:
        self._closed = True
        for task in self.results:
            if not task.cancel() and not task.cancelled():
                task.exception()  # only the first failure is reported
        self._erase(*self._in_redis)

    async def _enqueue_patiently(self, job: Encoding) -> str:
        outage_s = 0
        while True:
            try:
                return await self._enqueue(job, continued=True)
            except OverLimit as error:
                await asyncio.sleep(min(max(error.retry_after_s, 1), self._left_s() or error.retry_after_s))
            except Unavailable:
                if (outage_s := outage_s + 1) > _OUTAGE_LIMIT_S:
                    raise
                await asyncio.sleep(1)

    def _left_s(self) -> float | None:
        if not self._ends_at:
            return None
        if (left_s := self._ends_at - time.monotonic()) <= 0:
            raise ApiError(504, "The request did not end before its deadline.")
        return left_s

    async def _enqueue(self, job: Encoding, *, continued: bool) -> str:
        request = self._request.model_copy(update={"deadline": self._left_s()})
        call = asyncio.create_task(
            self._service.enqueue(self._caller, request, self._model, [job], attached=True, continued=continued)
        )
        call.add_done_callback(self._note)
        return (await asyncio.shield(call)).job_ids[0]

    def _note(self, call: asyncio.Task[Accepted]) -> None:
        """The client may have left while the job was on its way."""
        if not call.cancelled() and not call.exception():
            self._in_redis.update(call.result().job_ids)
            if self._closed:
                self._erase(*self._in_redis)

    async def _follow(self, job_id: str) -> bytes:
        rows = b""
        async with aclosing(self._service.queue.events(self._caller.tenant, job_id)) as entries:
            async for _, event in entries:
                if isinstance(event, Vectors):
                    rows = event.rows
                elif isinstance(event, Failed):
                    raise job_error(event)
        self._erase(job_id)
        self._places.release()
        return rows

    def _erase(self, *job_ids: str) -> None:
        self._in_redis.difference_update(job_ids)
        if job_ids:
            self._service.release(self._caller.tenant, job_ids, erase=True)
