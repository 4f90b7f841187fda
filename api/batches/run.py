"""One API process's turn at one batch. It may be cut off anywhere: the next turn goes on from what was committed.

Lines are queued in order, and their results are committed in order. Each line has an idempotency key, so a later turn
finds the jobs that an earlier one queued.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.batches import results
from bonsaiq.api.batches.endpoints import Work, task_of, work_for
from bonsaiq.api.batches.input import Entry, Survey, read_entry, read_lines
from bonsaiq.api.batches.lines import Line
from bonsaiq.api.batches.results import Result
from bonsaiq.api.http.errors import ApiError, api_error
from bonsaiq.api.service import Service
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.batches import Ending, Holder, Lease, LeaseLost
from bonsaiq.queue.errors import JobNotFound, OverLimit, Unavailable
from bonsaiq.queue.records import Idempotency

# What a batch may have in the queue, or done and waiting for an earlier line. One line is always let in.
WINDOW_JOBS, WINDOW_BYTES = 256, 4 << 20
# Results that are stored together compress better, and cost Redis one write.
_COMMIT_EVERY_S = 1.0
_JOBS_PER_COMMIT = 25
# A batch's jobs outlast its window by this much, so that an API that was away for a while still finds their replies.
_GRACE_S = 7 * 24 * 3600

T = TypeVar("T")


class _Pending(NamedTuple):
    result: asyncio.Future[Result]
    job_ids: Sequence[str] = ()
    size: int = 0


class BatchRun:
    def __init__(self, service: Service, holder: Holder, lease: Lease, caller: Callable[[], Caller]) -> None:
        self._service, self._holder, self._caller = service, holder, caller
        self._batch, self._stop = lease.batch, lease.stop
        # Kept up by whoever renews the lease.
        self.no_space = lease.no_space
        self._window: deque[_Pending] = deque()
        self._commit_at = 0.0

    async def run(self) -> None:
        """To the batch's end. Raises LeaseLost, or what Redis does."""
        try:
            if self._batch.state.status == "validating" and (self._stop or not await self._validate()):
                await self._end(self._stop or "failed")
                return
            await self._run_lines()
            await self._end(self._stop or "completed")
        finally:
            for pending in self._window:
                if not pending.result.cancel() and not pending.result.cancelled():
                    pending.result.exception()  # only the first failure is reported

    async def _validate(self) -> bool:
        order, service, caller = self._batch.order, self._service, self._caller()
        survey = Survey(order.endpoint)
        await survey.take(service, caller, order)
        if survey.faults:
            await self._commit(faults=tuple(survey.faults))
            return False

        async def find_models() -> dict[str, str]:
            models = {}
            for name in sorted(survey.model_names):
                with contextlib.suppress(ApiError, InvalidRequest):  # Its lines will say so.
                    models[name] = (await service.find_model(caller, name, task_of(order.endpoint))).card.name
            return models

        models = await self._patiently(find_models)
        await self._commit(status="in_progress", total=survey.total, models=models, started=await self._now())
        return True

    async def _run_lines(self) -> None:
        done = self._batch.state.completed + self._batch.state.failed
        queued = await self._cancel_jobs(done) if self._stop else {}
        first = 0
        async with aclosing(read_lines(self._service, self._caller(), self._batch.order.input_file_id)) as groups:
            async for group in groups:
                lines = [(index, line) for index, line in enumerate(group, first) if index >= done]
                first += len(group)
                if self._stop:
                    await self._wind_up(lines, queued)
                else:
                    for index, line in lines:
                        await self._feed(index, line)
        while self._window:
            await self._wait_for_results([pending.result for pending in self._window])

    async def _feed(self, index: int, line: Line) -> None:
        service, batch = self._service, self._batch
        entry = await service.compute(self._caller(), read_entry, line, batch.order.endpoint)
        try:
            if entry.fault:
                pending = _settled(results.unread(batch, entry))
            else:
                work = await self._patiently(lambda: self._prepare(entry))
                size = len(line.text) + work.result_bytes
                await self._wait_for_room(len(work.jobs), size)
                job_ids = await self._patiently(lambda: self._enqueue(index, work))
                pending = _Pending(asyncio.create_task(self._result(entry, work, job_ids)), job_ids, size)
        except (LeaseLost, JobNotFound, Unavailable):
            raise
        except Exception as error:
            pending = _settled(results.refused(batch, entry, api_error(error)))
        self._window.append(pending)
        await self._wait_for_room(0, 0)

    async def _prepare(self, entry: Entry) -> Work:
        """After a restart, models come back one by one. A line waits for the one that its name meant at first."""
        name = entry.body.get("model") or ""
        meant = self._batch.state.models.get(name) if isinstance(name, str) else None
        work = work_for(self._service, self._caller(), self._batch.order.endpoint)
        if meant and meant not in await self._service.queue.routes():
            raise Unavailable(f"No worker serves the model {meant}.")
        await work.prepare(entry.body)
        return work

    async def _enqueue(self, index: int, work: Work) -> Sequence[str]:
        if self.no_space:
            raise Unavailable(self.no_space)
        lifetime_s = self._batch.expires - self._batch.created + _GRACE_S
        accepted = await self._service.enqueue(
            self._caller(),
            work.request.model_copy(update={"priority": "background", "deadline": lifetime_s}),
            work.model,
            work.jobs,
            idempotency=Idempotency(self._line_key(index), b""),
            choices=work.choices,
            result_ttl_s=lifetime_s,
        )
        return accepted.job_ids

    def _line_key(self, index: int) -> str:
        return f"{self._batch.id} {index}"

    async def _result(self, entry: Entry, work: Work, job_ids: Sequence[str]) -> Result:
        try:
            return results.answered(self._batch, entry, job_ids[0], *await work.answer(job_ids))
        except (JobNotFound, Unavailable):
            raise
        except Exception as error:
            return results.refused(self._batch, entry, api_error(error))

    async def _cancel_jobs(self, done: int) -> dict[int, Sequence[str]]:
        """Returns the jobs that earlier turns queued, by line. The last go first, so that none takes a freed slot."""
        queue, tenant, queued = self._service.queue, self._batch.tenant, dict[int, Sequence[str]]()
        for index in reversed(range(done, min(done + WINDOW_JOBS + 1, self._batch.state.total))):
            if job_ids := await queue.jobs_of(tenant, self._line_key(index)):
                queued[index] = job_ids
                await self._service.release(tenant, job_ids, erase=False)
        return queued

    async def _wind_up(self, lines: list[tuple[int, Line]], queued: dict[int, Sequence[str]]) -> None:
        """Keeps the replies that were finished. Every other line is listed as an error, so it can be sent again."""
        batch, stop = self._batch, self._stop
        assert stop
        entries = await self._service.compute(
            self._caller(), lambda: [(index, read_entry(line, batch.order.endpoint)) for index, line in lines]
        )
        for index, entry in entries:
            result, job_ids = None, queued.get(index, ())
            if job_ids:
                with contextlib.suppress(ApiError, InvalidRequest, JobNotFound, Unavailable):
                    result = await self._result(entry, await self._prepare(entry), job_ids)
            if not (result and result.spent):
                result = results.stopped(batch, entry, stop)
            self._window.append(_settled(result, job_ids))
        await self._store_results()

    async def _patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Waits out a limit or a missing worker, and tells the client why."""
        while True:
            try:
                value = await attempt()
            except (OverLimit, Unavailable) as error:
                await self._say_blocked(str(error))
                for _ in range(error.retry_after_s if isinstance(error, OverLimit) else 1):
                    await asyncio.sleep(1)
                    await self._store_results()
            else:
                await self._say_blocked(None)
                return value

    async def _say_blocked(self, cause: str | None) -> None:
        if cause != self._batch.state.blocked:
            await self._commit(blocked=cause)

    async def _wait_for_room(self, jobs: int, size: int) -> None:
        # Two batches then leave half of the tenant's background queue for its other work.
        most_jobs = min(WINDOW_JOBS, self._caller().limits.max_queued // 4)
        if time.monotonic() > self._commit_at:
            await self._store_results()
        while self._window and (
            jobs + sum(len(pending.job_ids) or 1 for pending in self._window) > max(most_jobs, 1)
            or size + sum(pending.size for pending in self._window) > WINDOW_BYTES
        ):
            await self._wait_for_results([pending.result for pending in self._window][: len(self._window) // 4 + 1])

    async def _wait_for_results(self, awaited: Sequence[asyncio.Future[Result]]) -> None:
        await asyncio.wait(awaited, timeout=_COMMIT_EVERY_S)
        await self._store_results()

    async def _store_results(self) -> None:
        """Those that have no unfinished line before them."""
        self._commit_at = time.monotonic() + _COMMIT_EVERY_S
        while self._window and self._window[0].result.done():
            ready: list[Result] = []
            job_ids: list[str] = []
            while self._window and self._window[0].result.done() and len(job_ids) < _JOBS_PER_COMMIT:
                pending = self._window.popleft()
                ready.append(pending.result.result())
                job_ids += pending.job_ids
            state, chunks = await self._service.compute(self._caller(), results.add_results, self._batch, ready)
            await self._commit(chunks, job_ids, **dict(state))

    async def _end(self, ending: Ending) -> None:
        await self._commit(status=ending, ended=await self._now(), blocked=None)

    async def _commit(self, chunks: Sequence[dict[str, Any]] = (), job_ids: Sequence[str] = (), **changes: Any) -> None:
        batch = replace(
            self._batch, state=self._batch.state.model_copy(update=changes), revision=self._batch.revision + 1
        )
        if not self._stop and self._service.gate.is_revoked(self._caller()):
            # Its jobs are being cancelled, and those errors must not pass for the lines' results.
            await self._service.queue.batches.cancel(batch.tenant, batch.id)
        await self._holder.commit(batch, chunks, job_ids, stopping=bool(self._stop))
        self._batch = batch

    async def _now(self) -> int:
        return int((await self._service.queue.ledger.now()).timestamp())


def _settled(result: Result, job_ids: Sequence[str] = ()) -> _Pending:
    future = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return _Pending(future, job_ids)
