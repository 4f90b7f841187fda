"""Who gets in as keys come and go. A service that had keys stays closed, and a revoked key's jobs end."""

import logging
import time
from collections.abc import Mapping

from bonsaiq.api.access.auth import Caller, anonymous, authenticate, unauthorized
from bonsaiq.api.access.config_file import key_id
from bonsaiq.api.access.config_watcher import ConfigWatcher
from bonsaiq.api.config import ApiConfig
from bonsaiq.queue.client import QueueClient

log = logging.getLogger(__name__)

# A key's last use is written no oftener, since each write waits for the disk.
_USE_EVERY_S = 60
_CLOSED = "this service had API keys and has none now: add one with `bonsaiq key`, or restart it with --no-auth"


class Gate:
    def __init__(self, queue: QueueClient, watcher: ConfigWatcher, settings: ApiConfig) -> None:
        self._queue = queue
        self._watcher = watcher
        self._no_auth = settings.no_auth
        # A later start is the same service if it shares either. Another API on the same Redis may still be open.
        self._names = [f"port {settings.port}"] if settings.port else []
        if settings.config:
            self._names.append(f"file {settings.config.absolute().as_uri()}")
        # Redis remembers it for a file that has forgotten. None until Redis has answered.
        self._had_keys: bool | None = None
        self._said_closed = False
        # Digests of the revoked keys whose jobs are cancelled.
        self._cancelled: set[str] = set()
        # By key ID: until when a use is not worth noting. And those whose use Redis has yet to hear of.
        self._noted_until: dict[str, float] = {}
        self._used: set[str] = set()

    async def admit(self, headers: Mapping[str, str]) -> Caller:
        """Raises a 401, or Unavailable while it is unknown whether the service is open."""
        config = self._watcher.current
        if config.key_by_digest:
            caller = authenticate(config, headers)
            if caller.key and (now := time.monotonic()) > self._noted_until.get(caller.key.id, 0):
                self._noted_until[caller.key.id] = now + _USE_EVERY_S
                self._used.add(caller.key.id)
            return caller
        if not await self._is_open():
            raise unauthorized(_CLOSED)
        return anonymous(config, headers)

    async def report_uses(self) -> None:
        if used := set(self._used):
            await self._queue.ledger.note_uses(used)
            self._used -= used

    def is_revoked(self, caller: Caller) -> bool:
        """A batch may come with a key that the file has not named since the start. That one is only unknown."""
        digest = caller.key and caller.key.sha256
        return digest in self._watcher.seen_digests and digest not in self._watcher.current.key_by_digest

    async def _is_open(self) -> bool:
        if self._no_auth:
            return True
        if self._watcher.seen_digests:
            return False
        if self._had_keys is None:
            self._had_keys = await self._queue.had_keys(self._names)
        return not self._had_keys

    async def keep_up(self) -> None:
        """Brings Redis in line with the file. What raises Unavailable is done by a later call."""
        valid = self._watcher.current.key_by_digest.keys()
        self._cancelled -= valid
        for digest in self._watcher.seen_digests - valid - self._cancelled:
            if count := await self._queue.cancel_key(key_id(digest)):
                log.info("Cancelled %d jobs of the revoked key %s", count, key_id(digest))
            self._cancelled.add(digest)

        is_guarded = bool(valid) or not await self._is_open()
        is_closed = is_guarded and not valid
        if is_closed and not self._said_closed:
            log.warning("Every request is refused, since %s", _CLOSED)
        self._said_closed = is_closed
        # Each time, in case Redis has lost its data. Where nothing changes, it writes nothing.
        if is_guarded or self._no_auth:
            await self._queue.set_had_keys(self._names, is_guarded)
        await self.report_uses()
