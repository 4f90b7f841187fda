"""Reads requests' bodies, in bounded memory and time."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from starlette.requests import Request

from bonsaiq.api.http.errors import ApiError
from bonsaiq.queue.errors import OverLimit

MAX_BODY_BYTES = 8 << 20
# A chat's body may have this much in all, if the rest is images. `parse_json` sees to that.
MAX_BYTES_WITH_IMAGES = 48 << 20
# The HTTP server buffers this much for any connection, so a body of this size needs no room of its own.
SMALL_BODY_BYTES = 64 << 10
ACCOUNT_ROOM_BYTES = 2 * MAX_BODY_BYTES
TOTAL_ROOM_BYTES = 8 * MAX_BODY_BYTES
ROOM_WAIT_S = 60
# Once parsed and tokenised, a body takes up to fifty times its size, so those over this are prepared one at a time.
HUGE_BODY_BYTES = 1 << 20
# Smaller ones may overfill each room by a quarter, so that huge bodies that stall cannot shut out ordinary chats.
_OVERFILL = 1.25
# A body may pause for this long, and fall this far behind the slowest rate.
SILENCE_S = 20
SLOWEST_BYTES_PER_S = 16 << 10


class Uploads:
    """A large body stays in its client's socket until there is room for it."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._room_freed = asyncio.Event()
        self._huge_turn = asyncio.Lock()
        self._account_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def read(self, request: Request, account: str, *, images: bool = False) -> AsyncIterator[bytes]:
        """The body keeps its room to the end of the block, which should cover the work of parsing it."""
        announced = int(request.headers.get("content-length", 0))
        limit = MAX_BYTES_WITH_IMAGES if images else MAX_BODY_BYTES
        _check_size(announced, limit)
        async with AsyncExitStack() as room:
            chunks, size, has_room = [], 0, False
            clock = asyncio.get_running_loop().time
            began = clock()
            stream = request.stream()
            while True:
                if not has_room and max(announced, size) > SMALL_BODY_BYTES:
                    await room.enter_async_context(self._room(account, min(announced or limit, ACCOUNT_ROOM_BYTES)))
                    has_room, began = True, clock()
                chunk = await next_chunk(stream, min(clock(), began + size / SLOWEST_BYTES_PER_S) + SILENCE_S)
                if not chunk:
                    break
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size, limit)
            body = b"".join(chunks)
            chunks.clear()
            request.scope["room"] = room
            await self.grow(request, account, size)
            yield body

    async def grow(self, request: Request, account: str, size: int) -> None:
        """Inside the block of `read`: the request has come to this size, as by the stored items that it names."""
        if size > HUGE_BODY_BYTES and (room := request.scope.pop("room", None)):
            # Its account's turn first, so that another account waits for one of them and not for all.
            await room.enter_async_context(self._account_turns.setdefault(account, asyncio.Lock()))
            await room.enter_async_context(self._huge_turn)

    @asynccontextmanager
    async def _room(self, account: str, size: int) -> AsyncIterator[None]:
        scale = 1 if size > HUGE_BODY_BYTES else _OVERFILL
        own_room, total_room = scale * ACCOUNT_ROOM_BYTES, scale * TOTAL_ROOM_BYTES
        try:
            async with asyncio.timeout(ROOM_WAIT_S):
                while self._taken[account] + size > own_room or self._taken.total() + size > total_room:
                    self._room_freed.clear()
                    await self._room_freed.wait()
        except TimeoutError:
            raise OverLimit(f"Other large requests left no room for this one within {ROOM_WAIT_S} s.", 5) from None
        self._taken[account] += size
        try:
            yield
        finally:
            self._taken -= Counter({account: size})
            self._room_freed.set()


def too_large() -> ApiError:
    limits = f"{MAX_BODY_BYTES >> 20} MiB, or {MAX_BYTES_WITH_IMAGES >> 20} MiB with a chat's images"
    return ApiError(413, f"the request body is over the limit of {limits}")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise too_large()


async def next_chunk(stream: AsyncIterator[bytes], deadline: float) -> bytes:
    """Empty at the end."""
    try:
        async with asyncio.timeout_at(deadline):
            return await anext(stream, b"")
    except TimeoutError:
        message = f"the request body paused for {SILENCE_S} s, or came at under {SLOWEST_BYTES_PER_S >> 10} KiB/s"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
