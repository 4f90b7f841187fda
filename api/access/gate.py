"""Who gets in as keys come and go. A service that had keys stays closed, and a revoked key's jobs end."""

import logging
from collections.abc import Mapping

from bonsaiq.api.access.auth import Caller, anonymous, authenticate, unauthorized
from bonsaiq.api.access.config_watcher import ConfigWatcher
from bonsaiq.queue.client import QueueClient

log = logging.getLogger(__name__)

_CLOSED = "this service had API keys and has none now: add one with `bonsaiq key`, or restart it with --no-auth"


class Gate:
    def __init__(self, queue: QueueClient, watcher: ConfigWatcher, *, no_auth: bool) -> None:
        self._queue = queue
        self._watcher = watcher
        self._no_auth = no_auth

    async def admit(self, headers: Mapping[str, str]) -> Caller:
        """Raises a 401, or Unavailable while it is unknown whether the service is open."""
        config = self._watcher.current
        if config.key_by_digest:
            return authenticate(config, headers)
        if not await self._is_open():
            raise unauthorized(_CLOSED)
        return anonymous(config, headers)

    def is_revoked(self, caller: Caller) -> bool:
        return caller.key is not None and caller.key.sha256 not in self._watcher.current.key_by_digest

    async def _is_open(self) -> bool:
        return self._no_auth or not self._watcher.seen_digests
