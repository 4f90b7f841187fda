"""Reads the usage ledger, which lua/lib/ledger.lua writes, and keeps each key's last use."""

from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import NamedTuple

import msgpack

from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.scripts import AsyncScripts

KEPT_DAYS = 400
_KEY_USES = f"{OWN_PREFIX}key_uses"
_ROWS_PER_CALL = 500


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    # Part of `prompt_tokens`.
    cached_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*(own + more for own, more in zip(self, other, strict=True)))


class Spender(NamedTuple):
    tenant: str
    # Empty without keys.
    key: str
    model: str


class Ledger:
    def __init__(self, scripts: AsyncScripts) -> None:
        self._scripts = scripts

    async def now(self) -> datetime:
        """By Redis's clock, which dates the rows."""
        seconds, _ = await self._scripts.command("TIME")
        return datetime.fromtimestamp(seconds, UTC)

    async def day(self, day: date, tenant: str | None = None) -> dict[Spender, Counts]:
        """Of everybody, or of a tenant and its users."""
        rows, cursor = {}, 0
        key, pattern = f"{OWN_PREFIX}usage:{day}", f"{tenant}[ .]*" if tenant else "*"
        while True:
            cursor, page = await self._scripts.command("HSCAN", key, cursor, "MATCH", pattern, "COUNT", _ROWS_PER_CALL)
            for name, packed in page.items():
                rows[Spender(*name.decode(errors="replace").split(" ", 2))] = Counts(*msgpack.unpackb(packed))
            if not cursor:
                return rows

    async def note_uses(self, key_ids: Iterable[str]) -> None:
        now = int((await self.now()).timestamp())
        await self._scripts.command("ZADD", _KEY_USES, *(word for key_id in key_ids for word in (now, key_id)))
        await self._scripts.command("ZREMRANGEBYSCORE", _KEY_USES, 0, now - KEPT_DAYS * 86400)

    async def last_uses(self) -> dict[str, datetime]:
        """By key ID."""
        flat = await self._scripts.command("ZRANGE", _KEY_USES, 0, -1, "WITHSCORES")
        pairs = zip(flat[::2], flat[1::2], strict=True)
        return {key_id.decode(): datetime.fromtimestamp(int(at), UTC) for key_id, at in pairs}
