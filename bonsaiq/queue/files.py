"""Tenants' files. They lie in Redis, compressed and within a bound, since that is all that API processes share."""

import secrets
import time
import zlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Self

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.protocol.record import Record
from bonsaiq.queue.errors import NoSpace, NotFound, Unavailable
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.scripts import AsyncScripts, as_bytes

# Before compression. Every step of every worker waits while Redis takes one.
CHUNK_BYTES = 256 << 10
_SPACE_WITHOUT_MAXMEMORY = 1 << 30
_NO_SUCH_FILE = "There is no such file. It may have expired, or been deleted."


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def pack_chunk(data: bytes) -> dict[str, Any]:
    """Takes a few milliseconds, so call it off the event loop."""
    return {"data": zlib.compress(data), "bytes": len(data)}


def no_space(whose: str, space: int) -> NoSpace:
    holder = "This tenant's files fill its half of" if whose == "account" else "All tenants' files fill"
    return NoSpace(f"{holder} the {space >> 20:,} MiB for files. Delete some, or ask for a larger --file-space.")


class FileLabel(Record):
    filename: str
    purpose: str


@dataclass(frozen=True)
class File:
    id: str
    label: FileLabel
    created: int
    expires: int
    size: int
    chunks: int

    @classmethod
    def of(cls, item: dict[str, Any]) -> Self:
        numbers = (int(item[name]) for name in ("created", "expires", "bytes", "chunks"))
        return cls(item["id"], FileLabel.unpack(as_bytes(item["record"])), *numbers)


class Files:
    def __init__(self, scripts: AsyncScripts) -> None:
        self._scripts = scripts

    async def default_space(self) -> int:
        """Bytes. The other half of a bounded Redis stays for jobs."""
        return (await self._scripts.command("INFO", "memory")).get("maxmemory", 0) // 2 or _SPACE_WITHOUT_MAXMEMORY

    async def write(self, tenant: str, file_id: str, index: int, chunk: dict[str, Any], space: int) -> None:
        """`chunk` is from `pack_chunk`. Raises NoSpace. What is neither published nor removed goes in minutes."""
        reply = await self._run("write", tenant=tenant, id=file_id, index=index, space=space, **chunk)
        if "refused" in reply:
            raise _lost() if reply["refused"] == "lost" else no_space(reply["refused"], space)

    async def publish(self, file_id: str, chunks: int, label: FileLabel, lifetime_s: int) -> File:
        reply = await self._run("publish", id=file_id, chunks=chunks, record=label.pack(), lifetime_s=lifetime_s)
        if "refused" in reply:
            raise _lost()
        return File.of(reply)

    async def get(self, tenant: str, file_id: str) -> File:
        """Raises NotFound."""
        if not (found := await self._run("find", tenant=tenant, id=file_id)):
            raise NotFound(_NO_SUCH_FILE)
        return File.of(found[0])

    async def page(self, tenant: str, limit: int, after: str | None, *, oldest_first: bool) -> list[File]:
        items = await self._run("find", tenant=tenant, limit=limit, after=after, oldest_first=oldest_first)
        return [File.of(item) for item in items]

    async def remove(self, file_id: str) -> None:
        """Of any tenant."""
        await self._run("remove", id=file_id)

    async def remove_expired(self) -> None:
        await self._run("expire")

    async def read(self, file_id: str) -> AsyncGenerator[bytes, None]:
        """Of any tenant. Raises NotFound, also for a file that goes meanwhile."""
        key = f"{OWN_PREFIX}file:{file_id}"
        sizes = await self._scripts.command("HMGET", key, "chunks", "bytes")
        if None in sizes:
            raise NotFound(_NO_SUCH_FILE)
        chunks, size = map(int, sizes)
        # A slow batch's results come one to a chunk.
        at_once = min(max(CHUNK_BYTES * chunks // (size + 1), 1), 32)
        for first in range(0, chunks, at_once):
            for chunk in await self._scripts.command("HMGET", key, *range(first, min(first + at_once, chunks))):
                if chunk is None:
                    raise NotFound(_NO_SUCH_FILE)
                yield zlib.decompress(chunk)

    async def _run(self, action: str, **arguments: Any) -> Any:
        return await self._scripts.run("files", action=action, **arguments)


def _lost() -> BonsaiqError:
    return Unavailable("Redis lost the file while it was being uploaded. Send it again.")
