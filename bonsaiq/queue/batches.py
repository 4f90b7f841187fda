"""Batches as Redis keeps them: what was ordered, how far it has come, and which API process is moving it on."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from bonsaiq.protocol.record import Record
from bonsaiq.queue.errors import NotFound, OverLimit
from bonsaiq.queue.files import FileLabel, new_id, no_space
from bonsaiq.queue.scripts import AsyncScripts, as_bytes

MAX_OPEN, MAX_OPEN_OF_ACCOUNT = 1000, 100
KEPT_S = 30 * 24 * 3600
_LEASE_S = 10

Stop = Literal["cancelled", "expired"]
Ending = Literal["completed", "failed", Stop]


class BatchOrder(Record):
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    # Files that are listed when the batch ends, if they hold anything.
    output_file_id: str
    error_file_id: str
    output_lifetime_s: int
    # Empty without keys.
    key_id: str


class BatchFault(Record):
    code: str
    message: str
    line: int | None = None


class BatchState(Record):
    status: Literal["validating", "in_progress", Ending] = "validating"
    faults: tuple[BatchFault, ...] = ()
    # The model that each of the lines' names meant when the batch began. "" stands for no name.
    models: dict[str, str] = Field({})
    # Results are kept in order, so `completed + failed` is also the place in the input.
    total: int = 0
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    thought_tokens: int = 0
    # Why no further line is being queued, for the user.
    blocked: str | None = None
    started: int | None = None
    ended: int | None = None


@dataclass(frozen=True)
class Batch:
    id: str
    tenant: str
    order: BatchOrder
    state: BatchState
    revision: int
    created: int
    expires: int
    # When it was asked to stop.
    cancelling: int | None

    @classmethod
    def of(cls, item: dict[str, Any]) -> Self:
        order, state = BatchOrder.unpack(as_bytes(item["record"])), BatchState.unpack(as_bytes(item["state"]))
        revision, created, expires = (int(item[name]) for name in ("revision", "created", "expires"))
        cancelling = int(item["cancelling"]) if "cancelling" in item else None
        return cls(item["id"], item["tenant"], order, state, revision, created, expires, cancelling)


class OpenBatch(NamedTuple):
    id: str
    tenant: str
    key_id: str
    is_held: bool
    stop: Stop | None = None


class Lease(NamedTuple):
    batch: Batch
    stop: Stop | None
    # Why there is no room for more results.
    no_space: str | None


class Batches:
    def __init__(self, scripts: AsyncScripts) -> None:
        self._scripts = scripts

    async def create(self, tenant: str, order: BatchOrder, window_s: int, space: int) -> Batch:
        """Raises NotFound for its input file, OverLimit or NoSpace."""
        reply = await self._run(
            "create",
            id=new_id("batch_"),
            tenant=tenant,
            record=order.pack(),
            state=BatchState().pack(),
            input=order.input_file_id,
            key_id=order.key_id,
            window_s=window_s,
            space=space,
            max_open=MAX_OPEN,
            max_open_of_account=MAX_OPEN_OF_ACCOUNT,
        )
        match reply.get("refused"):
            case None:
                return Batch.of(reply)
            case "input":
                raise NotFound("input_file_id: there is no such file. It may have expired, or been deleted.")
            case "open":
                limits = f"{MAX_OPEN_OF_ACCOUNT} batches of a tenant, and {MAX_OPEN:,} in all"
                raise OverLimit(f"At most {limits}, may be unfinished at once.", 60)
        raise no_space(reply["refused"], space)

    async def get(self, tenant: str, batch_id: str) -> Batch:
        """Raises NotFound."""
        return _only(await self._run("find", tenant=tenant, id=batch_id))

    async def page(self, tenant: str, limit: int, after: str | None) -> list[Batch]:
        """The newest first."""
        return [Batch.of(item) for item in await self._run("find", tenant=tenant, limit=limit, after=after)]

    async def cancel(self, tenant: str, batch_id: str) -> Batch:
        """Asks its holder to end it. One that has ended stays as it is. Raises NotFound."""
        return _only(await self._run("cancel", tenant=tenant, id=batch_id))

    async def open(self) -> list[OpenBatch]:
        """Every tenant's batches that have not ended, the oldest first."""
        return [OpenBatch(**item) for item in await self._run("open")]

    def holder(self, batch_id: str) -> "Holder":
        return Holder(self._scripts, batch_id)

    async def _run(self, action: str, **arguments: Any) -> Any:
        return await self._scripts.run("batches", action=action, **arguments)


class LeaseLost(Exception):
    """The batch has ended, is another holder's, or was cancelled since this one took it."""


class Holder:
    """One attempt at moving a batch on. Redis takes results from no other."""

    def __init__(self, scripts: AsyncScripts, batch_id: str) -> None:
        self._scripts = scripts
        self._names = {"id": batch_id, "holder": secrets.token_hex(8)}

    async def hold(self, space: int) -> Lease:
        """Takes or renews the lease. Raises LeaseLost."""
        item = await self._scripts.run("batches", action="hold", **self._names, lease_s=_LEASE_S, space=space)
        if not item:
            raise LeaseLost
        lack = str(no_space(item["lacking"], space)) if "lacking" in item else None
        return Lease(Batch.of(item), item.get("stop"), lack)

    async def release(self) -> None:
        await self._scripts.run("batches", action="hold", **self._names, lease_s=0, space=0)

    async def commit(
        self, batch: Batch, chunks: Sequence[Mapping[str, Any]], job_ids: Sequence[str], *, stopping: bool
    ) -> None:
        """Stores the next revision of `batch`, adds each chunk to its `file`, and erases the jobs. Raises LeaseLost."""
        state, order = batch.state, batch.order
        kinds = (order.output_file_id, "output", state.completed), (order.error_file_id, "error", state.failed)
        outputs = [
            {
                "id": file_id,
                "record": FileLabel(filename=f"{batch.id}_{kind}.jsonl", purpose="batch_output").pack(),
                "lifetime_s": order.output_lifetime_s,
            }
            for file_id, kind, lines in kinds
            if lines
        ]
        changes = {"state": state.pack(), "revision": batch.revision, "chunks": chunks, "jobs": job_ids}
        ending = {"outputs": outputs, "kept_s": KEPT_S} if state.ended else {}
        if not await self._scripts.run(
            "batches", action="commit", **self._names, **changes, **ending, stopping=stopping
        ):
            raise LeaseLost


def _only(items: list[dict[str, Any]]) -> Batch:
    if not items:
        raise NotFound("There is no such batch. It may have expired.")
    return Batch.of(items[0])
