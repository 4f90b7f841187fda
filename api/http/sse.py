"""Server-sent events on plain ASGI, at the cost of one write for each event."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsaiq.api.http.connections import Connections
from bonsaiq.api.http.errors import ApiError, api_error

MEDIA_TYPE = "text/event-stream"
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def frame(data: Any, *, event: str | None = None, event_id: str | None = None) -> bytes:
    head = (f"id: {event_id}\n" if event_id else "") + (f"event: {event}\n" if event else "")
    # ASCII, since some clients also split lines at U+0085, U+2028 and U+2029.
    return b"%bdata: %b\n\n" % (head.encode(), pydantic_core.to_json(data, ensure_ascii=True, inf_nan_mode="null"))


class EventStream(Response):
    """A client that reads slowly suspends its own generator, and nothing else."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        connections: Connections,
        error_frame: Callable[[ApiError], bytes],
        keep_alive_frame: Callable[[], bytes],
        keep_alive_s: float,
        media_type: str = MEDIA_TYPE,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(_HEADERS | {"Content-Type": media_type})
        self._frames = frames
        self._connections = connections
        self._error_frame = error_frame
        self._keep_alive_frame = keep_alive_frame
        self._keep_alive_s = keep_alive_s
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        pings = asyncio.create_task(self._ping(send)) if self._keep_alive_s else None
        try:
            async with aclosing(self._frames) as frames, self._connections.watch(receive):
                async for data in frames:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    self._last_sent = time.monotonic()
        except ClientDisconnect:
            return
        except Exception as error:
            last = self._error_frame(api_error(error))
        finally:
            if pings:
                pings.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _ping(self, send: Send) -> None:
        while True:
            if (wait_s := self._last_sent + self._keep_alive_s - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            else:
                await send({"type": "http.response.body", "body": self._keep_alive_frame(), "more_body": True})
                self._last_sent = time.monotonic()
