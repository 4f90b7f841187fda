"""What the routes of one API process share."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from bonsaiq.api.access.auth import Caller, authenticate
from bonsaiq.api.access.config_file import Config
from bonsaiq.api.catalog.models import Catalog
from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.connections import Connections
from bonsaiq.api.metrics import Metrics
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.protocol.generation import Generation
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.errors import JobNotFound, Unavailable
from bonsaiq.queue.records import Accepted, Idempotency

log = logging.getLogger(__name__)

_THREADS = 8
_THREADS_PER_TENANT = 2

P = ParamSpec("P")
T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=GenerationRequest)


class Service:
    def __init__(
        self, queue: QueueClient, config: Config, result_ttl_s: int, suffix_reuse: bool, keep_alive_s: float
    ) -> None:
        self.queue = queue
        # Replaced as a whole on a reload.
        self.config = config
        self.catalog = Catalog(queue)
        self.metrics = Metrics()
        # Clients that wait on a dialect route, and clients that follow a job and can go on at another replica.
        self.waiters = Connections()
        self.followers = Connections()
        self._result_ttl_s = result_ttl_s
        self._defaults = Preset(suffix_reuse=suffix_reuse)
        self.keep_alive_s = keep_alive_s
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="prepare")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._cancellations: set[asyncio.Task[None]] = set()

    async def compute(self, caller: Caller, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run slow work off the event loop. One tenant's flood of it leaves threads for the others."""
        turn = self._turns.setdefault(caller.tenant, asyncio.Semaphore(_THREADS_PER_TENANT))
        async with turn:
            return await asyncio.get_running_loop().run_in_executor(self._threads, lambda: function(*args, **kwargs))

    async def find_model(self, name: str | None) -> ServedModel:
        """By its own name or a preset's."""
        if name is None or name not in self.config.presets:
            return await self.catalog.find(name)
        model = await self.catalog.find(self.config.presets[name].model)
        return ServedModel(model.text, model.route, name)

    async def resolve(self, request: RequestT) -> tuple[RequestT, ServedModel]:
        """Fill in what the request leaves out, from its preset and then from this server's defaults."""
        if preset := self.config.presets.get(request.model or ""):
            request = preset.apply(request)
        return self._defaults.apply(request), await self.find_model(request.model)

    async def enqueue(
        self,
        caller: Caller,
        request: GenerationRequest,
        model: ServedModel,
        generations: Sequence[Generation],
        *,
        attached: bool = False,
        idempotency: Idempotency | None = None,
    ) -> Accepted:
        accepted = await self.queue.enqueue(
            model.route.fingerprint,
            caller.policy(),
            generations,
            priority=request.priority,
            deadline_s=caller.deadline_s(request.deadline),
            result_ttl_s=self._result_ttl_s,
            idempotency=idempotency,
            attached=attached,
        )
        for job_id in accepted.job_ids if accepted.created else ():
            about = {"job": job_id, "tenant": caller.tenant}
            log.info("Job %s of %s is queued for %s", job_id, caller.tenant, model.route.fingerprint, extra=about)
        return accepted

    def cancel_soon(self, tenant: str, job_ids: Collection[str]) -> None:
        """In a task of its own, which outlives the request and an outage of Redis."""
        if job_ids:
            task = asyncio.create_task(self._cancel(tenant, list(job_ids)))
            self._cancellations.add(task)
            task.add_done_callback(self._cancellations.discard)

    async def _cancel(self, tenant: str, job_ids: list[str]) -> None:
        # The last first, so that no sibling takes the slot that another has just left.
        while job_ids:
            try:
                with contextlib.suppress(JobNotFound):
                    await self.queue.cancel(tenant, job_ids[-1])
                job_ids.pop()
            except Unavailable:
                await asyncio.sleep(1)

    async def close(self) -> None:
        """What is not cancelled by then is reaped, as the jobs of an API that died are."""
        if self._cancellations:
            await asyncio.wait(self._cancellations, timeout=2)
        for task in self._cancellations:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def admit(request: Request) -> tuple[Service, Caller]:
    """The first step of every route but the probes. It comes before the body is read."""
    service = service_of(request)
    return service, authenticate(service.config, request.headers)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), status, headers, "application/json")
