"""JSON responses. A large one is written piece by piece, as fast as its client reads, and is never whole in memory."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bonsaiq.api.http.connections import Connections
from bonsaiq.api.http.errors import api_error
from bonsaiq.api.http.pacing import Pacer

_MEDIA_TYPE = "application/json"
_WRITE_BYTES = 64 << 10
_ITEMS_AT_ONCE = 4096

Pieces = AsyncGenerator[bytes, None]


@dataclass(frozen=True)
class LongText:
    """A string whose parts are made as it is written."""

    parts: Iterable[str]


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, _MEDIA_TYPE)


def json_pieces(value: Any) -> Iterator[bytes]:
    """Pieces that join to `to_json(value)`. An iterator is an array, whose items are made and written one by one."""
    match value:
        case dict() if value:
            for index, (name, item) in enumerate(value.items()):
                yield (b"," if index else b"{") + to_json(str(name)) + b":"
                yield from json_pieces(item)
            yield b"}"
        case [dict(), *_]:
            for index, item in enumerate(value):
                yield b"," if index else b"["
                yield from json_pieces(item)
            yield b"]"
        case [*_]:
            yield b"["
            for start in range(0, len(value), _ITEMS_AT_ONCE):
                yield b"," * bool(start) + to_json(list(value[start : start + _ITEMS_AT_ONCE]))[1:-1]
            yield b"]"
        case Iterator():
            yield b"["
            for index, item in enumerate(value):
                yield b"," * bool(index) + to_json(item)
            yield b"]"
        case LongText(parts):
            yield b'"'
            yield from (to_json(part)[1:-1] for part in parts)
            yield b'"'
        case _:
            yield to_json(value)


async def paced_json(value: Any, pacer: Pacer) -> Pieces:
    for piece in json_pieces(value):
        yield piece
        await pacer.turn()


async def stream_json(pieces: Pieces, connections: Connections) -> Response:
    """A small document is an ordinary response, and a failure within it an ordinary error."""
    writes = _gather(pieces)
    first = await anext(writes)
    if len(first) < _WRITE_BYTES:
        await writes.aclose()
        return Response(first, media_type=_MEDIA_TYPE)
    return _JsonStream(first, writes, connections)


async def _gather(pieces: Pieces) -> Pieces:
    """Only the last write is shorter than `_WRITE_BYTES`."""
    gathered = bytearray()
    async with aclosing(pieces):
        async for piece in pieces:
            gathered += piece
            if len(gathered) >= _WRITE_BYTES:
                yield bytes(gathered)
                gathered.clear()
    yield bytes(gathered)


class _JsonStream(Response):
    def __init__(self, first: bytes, rest: Pieces, connections: Connections) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Content-Type": _MEDIA_TYPE})
        self._first, self._rest, self._connections = first, rest, connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._rest) as rest, self._connections.watch(receive):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await send({"type": "http.response.body", "body": self._first, "more_body": True})
                async for data in rest:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except ClientDisconnect:
            return
        except Exception as error:
            # The status has gone out. A body that lacks its last chunk tells the client that it is not whole.
            api_error(error)  # logs what is a fault of ours
            return
        await send({"type": "http.response.body"})
