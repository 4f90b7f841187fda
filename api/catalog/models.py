"""The models that workers have published, each with its tokenizer and template."""

import asyncio
import logging
import time

from bonsaiq.api.catalog.names import Names
from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.protocol.encoder import Task
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.routing import Route

log = logging.getLogger(__name__)

# A tokenizer takes up to a few hundred megabytes, so those of retired versions must go.
_IDLE_LIMIT_S = 600


class Catalog:
    def __init__(self, queue: QueueClient) -> None:
        self._queue = queue
        self._texts: dict[str, ModelText] = {}
        self._last_used: dict[str, float] = {}
        self._loading = asyncio.Lock()
        self._reported: set[str] = set()

    async def models(self) -> list[ServedModel]:
        return [await self._load(route) for route in (await self._queue.routes()).values()]

    async def find(self, name: str | None, names: Names, task: Task | None = None) -> ServedModel:
        route, preset = names.resolve(name, await self._queue.routes(), task)
        return ServedModel((await self._load(route)).text, route, preset)

    async def report_faults(self, names: Names) -> None:
        """Logs each preset or alias that cannot be served, once, as when a second model comes."""
        routes = await self._queue.routes() if names.presets or names.aliases else {}
        faults = set(names.faults(routes) if routes else ())
        for fault in sorted(faults - self._reported):
            log.warning("Requests for it get a 404: %s", fault)
        self._reported = faults

    async def _load(self, route: Route) -> ServedModel:
        now = self._last_used[route.fingerprint] = time.monotonic()
        if route.fingerprint not in self._texts:
            async with self._loading:
                if route.fingerprint not in self._texts:
                    for idle in [key for key, used in self._last_used.items() if now - used > _IDLE_LIMIT_S]:
                        del self._last_used[idle]
                        self._texts.pop(idle, None)
                    card = await self._queue.card(route)
                    self._texts[route.fingerprint] = await asyncio.to_thread(ModelText, card)
        return ServedModel(self._texts[route.fingerprint], route)
