"""The models that workers have published, and which of them a request means."""

import asyncio
import time

from bonsaiq.api.chat.model import ModelText, ServedModel
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.routing import Route

# A tokenizer takes up to a few hundred megabytes, so those of retired versions must go.
_IDLE_LIMIT_S = 600
NO_WORKER = "No worker is ready to serve a model yet."


class Catalog:
    def __init__(self, queue: QueueClient) -> None:
        self._queue = queue
        self._texts: dict[str, ModelText] = {}
        self._last_used: dict[str, float] = {}
        self._loading = asyncio.Lock()

    async def models(self) -> list[ServedModel]:
        return [await self._load(route) for route in (await self._queue.routes()).values()]

    async def find(self, name: str | None) -> ServedModel:
        """Where only one model is loaded, any name means it."""
        routes = await self._queue.routes()
        if name is not None and name in routes:
            return await self._load(routes[name])
        candidates = [route for route in routes.values() if route.ready] or list(routes.values())
        if len(candidates) == 1:
            return await self._load(candidates[0])
        if not routes:
            raise Unavailable(NO_WORKER)
        if not name:
            raise InvalidRequest(f"model: is required, since there are several: {', '.join(routes)}")
        raise ApiError(404, f"model: there is no {name!r:.100}; the models are {', '.join(routes)}")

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
