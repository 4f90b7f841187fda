"""What the routes of one API process share."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.responses import Response

from bonsaiq.api.access.auth import REVOKED, Caller, unauthorized
from bonsaiq.api.access.config_file import ConfigFile
from bonsaiq.api.access.config_watcher import ConfigWatcher
from bonsaiq.api.access.gate import Gate
from bonsaiq.api.access.quota import Quota
from bonsaiq.api.catalog.models import Catalog
from bonsaiq.api.catalog.presets import Preset
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.config import ApiConfig
from bonsaiq.api.http.connections import Connections
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.http.json_stream import paced_json, stream_json
from bonsaiq.api.http.pacing import Pacer
from bonsaiq.api.http.uploads import Uploads
from bonsaiq.api.metrics import Metrics
from bonsaiq.api.request.encodings import EncodeRequest
from bonsaiq.api.request.generations import GenerationRequest
from bonsaiq.api.threads import Threads
from bonsaiq.protocol.encoder import Task
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.errors import JobNotFound, Unavailable
from bonsaiq.queue.records import Accepted, Idempotency
from bonsaiq.queue.routing import LOAD_FAILED
from bonsaiq.queue.tenant_names import shown_name

log = logging.getLogger(__name__)

MAX_JOB_READERS = 1024
MAX_HELD_BYTES = 128 << 20
# A Python integer and the place that points to it.
_TOKEN_BYTES = 40
_UPKEEP_S = 0.5

P = ParamSpec("P")
T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=GenerationRequest)


class Service:
    def __init__(self, queue: QueueClient, settings: ApiConfig, watcher: ConfigWatcher) -> None:
        self.queue = queue
        self.settings = settings
        self.watcher = watcher
        self.gate = Gate(queue, watcher, settings)
        self.catalog = Catalog(queue)
        self.metrics = Metrics()
        self.connections = Connections()
        self.uploads = Uploads()
        self.job_readers = Quota(MAX_JOB_READERS, f"This tenant is already reading {MAX_JOB_READERS:,} jobs at once.")
        # Spares a batch the wait for the runner's next look.
        self.batches_changed = asyncio.Event()
        self._held_bytes = Quota(
            MAX_HELD_BYTES,
            f"This tenant's open requests already hold {MAX_HELD_BYTES >> 20} MiB. Jobs hold none: see /v1/jobs.",
        )
        self._defaults = Preset(suffix_reuse=settings.suffix_reuse)
        self._threads = Threads()
        self._pacers: WeakValueDictionary[str, Pacer] = WeakValueDictionary()
        self._releases: set[asyncio.Task[None]] = set()

    @property
    def config(self) -> ConfigFile:
        return self.watcher.current

    async def compute(self, caller: Caller, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._threads.run(caller, lambda: function(*args, **kwargs))

    def memory(self, caller: Caller, body: bytes, tokens: int, other_bytes: int = 0) -> AbstractContextManager[None]:
        """Counts what a request keeps while its client waits or reads."""
        return self._held_bytes.hold(caller.tenant, len(body) + _TOKEN_BYTES * tokens + other_bytes)

    def pacer(self, caller: Caller) -> Pacer:
        """For work that stays on the loop, as rendering does."""
        return self._pacers.setdefault(caller.account, Pacer())

    async def respond(self, caller: Caller, content: Any) -> Response:
        """For JSON that may be large."""
        return await stream_json(paced_json(content, self.pacer(caller)), self.connections)

    async def file_space(self) -> int:
        return self.settings.file_space << 20 or await self.queue.files.default_space()

    async def models(self, caller: Caller) -> list[ServedModel]:
        """The models and then the presets that the caller may use."""
        names = self.config.names_for(caller.limits)
        models = {model.name: model for model in await self.catalog.models() if names.allows(model.name)}
        for name in names.presets:
            with contextlib.suppress(ApiError, InvalidRequest, Unavailable):  # Its model is not there.
                models[name] = await self.catalog.find(name, names)
        return list(models.values())

    async def find_model(self, caller: Caller, name: str | None, task: Task | None = None) -> ServedModel:
        return await self.catalog.find(name, self.config.names_for(caller.limits), task)

    async def resolve(self, caller: Caller, request: RequestT) -> tuple[RequestT, ServedModel]:
        """Fill in what the request leaves out, from its preset and then from this server's defaults."""
        config = self.config
        model = await self.find_model(caller, request.model, "generate")
        if model.name in config.presets:
            request = config.presets[model.name].apply(request)
        return self._defaults.apply(request), model

    async def enqueue(
        self,
        caller: Caller,
        request: GenerationRequest | EncodeRequest,
        model: ServedModel,
        jobs: Sequence[AnyJob],
        *,
        attached: bool = False,
        idempotency: Idempotency | None = None,
        choices: int = 1,
        continued: bool = False,
        result_ttl_s: int | None = None,
    ) -> Accepted:
        if model.route.state == "failed":
            raise Unavailable(LOAD_FAILED)
        accepted = await self.queue.enqueue(
            model.route.fingerprint,
            caller.policy(),
            jobs,
            priority=request.priority,
            deadline_s=caller.deadline_s(request.deadline),
            result_ttl_s=result_ttl_s or self.settings.result_ttl_s,
            idempotency=idempotency,
            attached=attached,
            key_id=caller.key.id if caller.key else None,
            store=request.store,
            choices=choices,
            continued=continued,
        )
        new_jobs = accepted.job_ids if accepted.created else []
        if self.gate.is_revoked(caller):  # while its request was on the way
            self.release(caller.tenant, new_jobs, erase=True)
            raise unauthorized(REVOKED)
        tenant = shown_name(caller.tenant)
        for job_id in new_jobs:
            about = {"job": job_id, "tenant": tenant}
            log.info("Job %s of %s is queued for %s", job_id, tenant, model.route.fingerprint, extra=about)
        return accepted

    def release(self, tenant: str, job_ids: Collection[str], *, erase: bool) -> asyncio.Task[None]:
        """Cancels jobs in a task of its own, which outlives the request and an outage of Redis."""
        task = asyncio.create_task(self._release(tenant, list(job_ids), erase))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
        return task

    async def _release(self, tenant: str, job_ids: list[str], erase: bool) -> None:
        # The last first, so that no sibling takes the slot that another has just left.
        while job_ids:
            try:
                with contextlib.suppress(JobNotFound):
                    await (self.queue.erase if erase else self.queue.cancel)(tenant, job_ids[-1])
                job_ids.pop()
            except Unavailable:
                await asyncio.sleep(1)

    async def keep_up(self) -> None:
        """Follows the --config file, even while no request comes."""
        while True:
            try:
                await self.watcher.refresh()
                await self.gate.keep_up()
                await self.catalog.report_faults(self.config.names)
            except Unavailable:
                pass
            except Exception:
                log.exception("The API's upkeep failed")
            await asyncio.sleep(_UPKEEP_S)

    async def close(self) -> None:
        """What is not released by then is reaped, as the jobs of an API that died are."""
        if self._releases:
            await asyncio.wait(self._releases, timeout=2)
        for task in self._releases:
            task.cancel()
        self._threads.close()


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def admit(request: Request) -> tuple[Service, Caller]:
    """The first step of every route but the probes. It comes before the body is read."""
    service = service_of(request)
    return service, await service.gate.admit(request.headers)


async def admit_user(request: Request) -> tuple[Service, Caller]:
    """These requests have no body, so a front end's `user` goes in the query."""
    service, caller = await admit(request)
    caller = caller.for_user(request.query_params.get("user"))
    if request.method == "GET":
        hold(request, service.job_readers.hold(caller.tenant))
    return service, caller


def hold(request: Request, held: AbstractContextManager[None]) -> None:
    """Enters `held` now, and leaves it when the response has been sent or abandoned."""
    request.scope["held"].enter_context(held)
