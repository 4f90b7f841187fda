"""uvicorn's HTTP, less its patience with clients that never finish a request's head or never read their response."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
# Longer than the minute that proxies keep an idle connection, so that they never reuse one that is closing.
IDLE_S = 75
UNREAD_S = 60


class BoundedProtocol(HttpToolsProtocol):
    # Runs between requests. uvicorn's own timer stops at the first byte, and does not start on a new connection.
    _idle: asyncio.TimerHandle
    _unread: asyncio.TimerHandle | None = None
    # None outside a request's head.
    _head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle = self.loop.call_later(IDLE_S, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.cancel()
        if self._unread:
            self._unread.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._idle.cancel()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._idle = self.loop.call_later(IDLE_S, self.transport.abort)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.loop.call_later(UNREAD_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread:
            self._unread.cancel()
