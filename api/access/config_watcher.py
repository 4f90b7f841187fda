"""Keeps up with the --config file while the API runs."""

import asyncio
import logging
import stat
from pathlib import Path

from bonsaiq.api.access.config_file import ConfigError, ConfigFile, load_config

log = logging.getLogger(__name__)

# An editor empties a file before it writes it, and a file without keys would cancel every job.
_SETTLE_S = 0.25


class ConfigWatcher:
    def __init__(self, path: Path | None) -> None:
        """Raises ConfigError."""
        self._path = path
        self._stamp = _stamp(path) if path else None
        self._reloading: asyncio.Task[None] | None = None
        # Replaced as a whole.
        self.current = load_config(path) if path else ConfigFile()
        # Of every key that the file has named since the start, revoked or not.
        self.seen_digests = self.current.all_digests

    async def refresh(self) -> None:
        """Costs one `stat` unless the file has changed. So the request after `key revoke` is already refused."""
        if self._path and not self._reloading and _stamp(self._path) != self._stamp:
            self._reloading = asyncio.create_task(self._reload(self._path))
        if self._reloading:
            await asyncio.shield(self._reloading)

    def mark_changed(self) -> None:
        if self._path is None:
            log.warning("SIGHUP has nothing to reload, since there is no --config")
        self._stamp = None

    async def _reload(self, path: Path) -> None:
        stamp = _stamp(path)
        try:
            await asyncio.sleep(_SETTLE_S)
            config = await asyncio.to_thread(load_config, path)
        except ConfigError as error:
            if _stamp(path) == stamp:
                log.error("The old configuration stays in force. %s", error)
        else:
            if _stamp(path) == stamp:
                self.current = config
                self.seen_digests |= config.all_digests
                log.info("Reloaded %s: %d keys, %d tenants", path, len(config.key_by_digest), len(config.tenant_names))
        finally:
            self._stamp, self._reloading = stamp, None


def _stamp(path: Path) -> tuple[int, ...]:
    """Follows links, since Kubernetes updates a mounted file by switching one. A pipe is read only once."""
    try:
        status = path.stat()
    except OSError:
        return (0,)
    if not stat.S_ISREG(status.st_mode):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
