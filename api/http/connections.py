"""Ends a request's wait when its client leaves or the server stops."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from bonsaiq.queue.errors import Unavailable


class Connections:
    def __init__(self) -> None:
        self._interrupts: set[asyncio.Timeout] = set()
        self._closing_time: float | None = None

    def close_in(self, seconds: float) -> None:
        self._closing_time = asyncio.get_running_loop().time() + seconds
        for interrupt in self._interrupts:
            if not interrupt.expired():
                interrupt.reschedule(self._closing_time)

    @asynccontextmanager
    async def watch(self, receive: Receive) -> AsyncIterator[None]:
        """Interrupts the block with ClientDisconnect or Unavailable. What is left of the request's body is dropped."""

        async def await_departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not interrupt.expired():
                interrupt.reschedule(0)

        departure = asyncio.create_task(await_departure())
        try:
            async with asyncio.timeout_at(self._closing_time) as interrupt:
                self._interrupts.add(interrupt)
                try:
                    yield
                finally:
                    self._interrupts.discard(interrupt)
                    has_left = not departure.cancel()
        except TimeoutError:
            if not interrupt.expired():
                raise
            if has_left:
                raise ClientDisconnect from None
            raise Unavailable("This server is shutting down. Send the request again.") from None
