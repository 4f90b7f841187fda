"""Follows job logs without loss. The log is the truth; one subscription per process only makes it prompt."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import AsyncGenerator
from typing import NamedTuple
from weakref import WeakValueDictionary

import redis
from redis.asyncio.connection import AbstractConnection

from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Failed, unpack_event
from bonsaiq.queue.errors import NO_SUCH_JOB, JobNotFound, Unavailable
from bonsaiq.queue.keys import log_key
from bonsaiq.queue.records import Entry
from bonsaiq.queue.scripts import AsyncScripts, as_bytes, stop_tasks

START = "0-0"
# A reader further behind than this drops what it holds and reads the log instead.
_BUFFERED_EVENTS, _BUFFERED_BYTES = 128, 256 << 10
_READERS_PER_CHECK = 500
_EVENT_ID = re.compile(r"([0-9]{1,12})-([0-9]{1,12})")
_LOST = "Redis no longer holds this job: it was erased or expired, or Redis lost its data. Send the request again."
_CUT_OFF = "The queue's Redis server has not been available for a minute."


def event_order(event_id: str) -> tuple[int, int]:
    """Raises InvalidRequest for what is not an event id."""
    if not (match := _EVENT_ID.fullmatch(event_id)):
        raise InvalidRequest("an event id is two numbers with a dash between them, such as 12-1")
    return int(match[1]), int(match[2])


# An id and an event, which is unpacked only when its reader comes to it.
_Packed = tuple[str, bytes]


class _Page(NamedTuple):
    events: list[_Packed]
    more: bool
    # The id of the log's last event.
    last: str
    # Whether the job has ended and nothing follows these events.
    ended: bool


class _Reader:
    def __init__(self, job_id: str, last: str) -> None:
        self.job_id = job_id
        self.last = last
        self.published: deque[bytes] = deque()
        self.published_bytes = 0
        self.must_reread = False
        self.heard = False
        self.cut_off = False
        self.wake = asyncio.Event()

    def deliver(self, message: bytes) -> None:
        if len(self.published) >= _BUFFERED_EVENTS or self.published_bytes >= _BUFFERED_BYTES:
            self.published.clear()
            self.published_bytes = 0
        self.published.append(message)
        self.published_bytes += len(message)
        self.heard = True
        self.wake.set()

    def take(self) -> bytes:
        self.published_bytes -= len(self.published[0])
        return self.published.popleft()

    def reread(self) -> None:
        self.must_reread = True
        self.wake.set()


class EventHub:
    def __init__(self, scripts: AsyncScripts) -> None:
        self._scripts = scripts
        self._readers: dict[bytes, set[_Reader]] = {}
        # Channels that gained their first reader or lost their last since the server was told.
        self._changed: set[bytes] = set()
        self._has_changes = asyncio.Event()
        # One page at a time for each tenant, so that a crowd of its readers keeps no other from Redis or the loop.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def _page(self, tenant: str, job_id: str, after: str) -> _Page:
        async with self._turns.setdefault(tenant, asyncio.Lock()):
            page = await self._scripts.run("read", tenant=tenant, id=job_id, after=after)
        if not page:
            raise JobNotFound(NO_SUCH_JOB)
        events = [(event_id, as_bytes(packed)) for event_id, packed in page["events"]]
        if "final" in page and event_order(after) > event_order(page["last"]):
            # The reader is ahead of a log that lost writes. It still has to learn how the job ended.
            events = [(page["last"], as_bytes(page["final"]))]
        return _Page(events, page["more"], page["last"], ended="final" in page and not page["more"])

    async def read(self, tenant: str, job_id: str) -> AsyncGenerator[Entry, None]:
        page = await self._page(tenant, job_id, START)
        end = event_order(page.last)
        while True:
            for event_id, packed in page.events:
                if event_order(event_id) > end:
                    return
                yield Entry(event_id, unpack_event(packed))
            if not page.more:
                return
            page = await self._page(tenant, job_id, page.events[-1][0])

    async def follow(self, tenant: str, job_id: str, after: str) -> AsyncGenerator[Entry, None]:
        reader = _Reader(job_id, "{}-{}".format(*event_order(after)))
        channel = log_key(job_id).encode()
        if channel in self._readers:
            reader.reread()
        else:
            self._mark_changed(channel)  # the acknowledgement prompts the first read
        self._readers.setdefault(channel, set()).add(reader)
        try:
            while True:
                events, ended = await self._next_events(tenant, reader)
                for reader.last, packed in events:
                    event = unpack_event(packed)
                    ended |= isinstance(event, Done | Failed)
                    yield Entry(reader.last, event)
                if ended:
                    return
        finally:
            self._readers[channel].discard(reader)
            if not self._readers[channel]:
                del self._readers[channel]
                self._mark_changed(channel)

    async def _next_events(self, tenant: str, reader: _Reader) -> tuple[list[_Packed], bool]:
        while not reader.must_reread:
            if not reader.published:
                reader.wake.clear()
                await reader.wake.wait()
                continue
            previous, event_id, packed = reader.take().split(b" ", 2)
            if previous.decode() == reader.last:
                return [(event_id.decode(), packed)], False
            reader.must_reread = event_order(event_id.decode()) > event_order(reader.last)

        reader.must_reread = False
        try:
            page = await self._page(tenant, reader.job_id, reader.last)
        except JobNotFound:
            return [(reader.last, Failed(code="unavailable", message=_LOST).pack())], True
        except Unavailable:
            if reader.cut_off:
                return [(reader.last, Failed(code="unavailable", message=_CUT_OFF).pack())], True
            return [], False
        reader.cut_off = False
        reader.must_reread |= page.more
        return page.events, page.ended

    def _all_readers(self) -> list[_Reader]:
        return [reader for readers in self._readers.values() for reader in readers]

    async def check_silent_readers(self) -> None:
        """A lost last event leaves no gap to notice, and neither does a Redis that came back empty."""
        silent = []
        for reader in self._all_readers():
            if not reader.heard:
                silent.append(reader)
            reader.heard = False
        for first in range(0, len(silent), _READERS_PER_CHECK):
            batch = silent[first : first + _READERS_PER_CHECK]
            for index in await self._scripts.run("behind", readers=[(reader.job_id, reader.last) for reader in batch]):
                batch[index].reread()

    def cut_off_readers(self) -> None:
        for reader in self._all_readers():
            reader.cut_off = True
            reader.reread()

    def _mark_changed(self, channel: bytes) -> None:
        self._changed.add(channel)
        self._has_changes.set()

    async def run(self) -> None:
        """Keeps the subscription up, on a bare connection: redis-py's PubSub costs several times more per message."""
        pool = self._scripts.connection.connection_pool
        while True:
            with contextlib.suppress(redis.RedisError):
                connection = await pool.get_connection()  # type: ignore[no-untyped-call]
                tasks = [asyncio.create_task(job(connection)) for job in (self._send_changes, self._receive)]
                try:
                    await asyncio.gather(*tasks)
                finally:
                    await stop_tasks(tasks)
                    await connection.disconnect(nowait=True)
                    await pool.release(connection)
            await asyncio.sleep(0.1)

    async def _send_changes(self, connection: AbstractConnection) -> None:
        self._changed = set(self._readers)
        while connection.is_connected and not connection.should_reconnect():  # type: ignore[no-untyped-call]
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            wanted = {channel for channel in changed if channel in self._readers}
            for command, channels in (("SUBSCRIBE", wanted), ("UNSUBSCRIBE", changed - wanted)):
                if channels:
                    await connection.send_command(command, *channels)
            try:
                async with asyncio.timeout(2):
                    await self._has_changes.wait()
            except TimeoutError:
                await connection.send_command("PING")  # so that a read that times out means a dead link
        raise redis.ConnectionError

    async def _receive(self, connection: AbstractConnection) -> None:
        while True:
            match await connection.read_response():
                case [b"message", channel, message]:
                    for reader in self._readers.get(channel, ()):
                        reader.deliver(message)
                case [b"subscribe", channel, _]:
                    for reader in self._readers.get(channel, ()):
                        reader.reread()
