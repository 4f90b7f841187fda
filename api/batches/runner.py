"""Shares the open batches among the API processes, and follows what the config file says of their keys."""

import asyncio
import contextlib
import logging
from collections import Counter

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.access.config_file import Key, key_id
from bonsaiq.api.batches.run import BatchRun
from bonsaiq.api.http.errors import api_error
from bonsaiq.api.service import Service
from bonsaiq.queue.batches import Holder, LeaseLost, OpenBatch
from bonsaiq.queue.errors import JobNotFound, Unavailable
from bonsaiq.queue.scripts import stop_tasks
from bonsaiq.queue.tenant_names import account_of

log = logging.getLogger(__name__)

# Further batches wait their turn, the oldest first.
RUNNING_OF_ACCOUNT = 2
_RUNNING_IN_PROCESS = 32
_TICK_S = 1.0
_RELEASE_WAIT_S = 1.0


class BatchRunner:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._turns: dict[str, asyncio.Task[None]] = {}

    async def keep_up(self) -> None:
        try:
            while True:
                self._service.batches_changed.clear()
                try:
                    await self._service.queue.files.remove_expired()
                    await self._take_batches()
                except Unavailable:
                    pass
                except Exception:
                    log.exception("The upkeep of batches failed")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        await self._service.batches_changed.wait()
        finally:
            await stop_tasks(list(self._turns.values()))

    async def _take_batches(self) -> None:
        service = self._service
        self._turns = {batch_id: turn for batch_id, turn in self._turns.items() if not turn.done()}
        if not (batches := await service.queue.batches.open()):
            return
        valid = service.config.digest_by_id.keys()
        revoked = set(map(key_id, service.watcher.seen_digests)) - valid
        accounts = {key.tenant for key in service.config.key_by_digest.values()}
        running = Counter(account_of(batch.tenant) for batch in batches if batch.is_held)
        for batch in batches:
            if batch.key_id in revoked and not batch.stop:
                await service.queue.batches.cancel(batch.tenant, batch.id)
            if batch.is_held or batch.id in self._turns:
                continue
            # Its key may have been replaced while we were down. But a stranger's may be another service's batch.
            is_ours = not batch.key_id or batch.key_id in valid or account_of(batch.tenant) in accounts
            may_run = is_ours and len(self._turns) < _RUNNING_IN_PROCESS
            if batch.stop or (may_run and running[account_of(batch.tenant)] < RUNNING_OF_ACCOUNT):
                running[account_of(batch.tenant)] += 1
                self._turns[batch.id] = asyncio.create_task(self._take_turn(batch))

    def _caller(self, batch: OpenBatch) -> Caller:
        """With today's limits. Lines wait in the queue by design, so the batch's window stands in for the deadline."""
        config, account = self._service.config, account_of(batch.tenant)
        limits, user = config.limits(account).model_copy(update={"deadline": None}), batch.tenant.partition(".")[2]
        if not batch.key_id:
            return Caller(account, limits)
        # The file may have dropped the key, or changed its fields, and the batch still belongs to whom it did.
        seen = (digest for digest in self._service.watcher.seen_digests if key_id(digest) == batch.key_id)
        digest = config.digest_by_id.get(batch.key_id) or next(seen, batch.key_id.ljust(64, "0"))
        return Caller(account, limits, Key(sha256=digest, tenant=account, front_end=bool(user)), user)

    async def _take_turn(self, batch: OpenBatch) -> None:
        holder = self._service.queue.batches.holder(batch.id)
        try:
            await self._run(batch, holder)
            self._service.batches_changed.set()
        except (LeaseLost, Unavailable, JobNotFound):
            pass
        except Exception as error:
            api_error(error)  # logs its place, without its text
            await asyncio.sleep(10 * _TICK_S)
        finally:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_RELEASE_WAIT_S):
                    await holder.release()

    async def _run(self, batch: OpenBatch, holder: Holder) -> None:
        """Returns when the batch has ended, or has to stop, which the next turn sees to."""
        first = await holder.hold(await self._service.file_space())
        run = BatchRun(self._service, holder, first, lambda: self._caller(batch))
        running = asyncio.create_task(run.run())
        try:
            while not (await asyncio.wait([running], timeout=_TICK_S))[0]:
                lease = await holder.hold(await self._service.file_space())
                if lease.stop and not first.stop:
                    return
                run.no_space = lease.no_space
            running.result()
        finally:
            await stop_tasks([running])
            if not running.cancelled():
                running.exception()  # It may have failed for the same cause as the lease.
