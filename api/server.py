"""One API process: its socket, its signals and its shutdown."""

import asyncio
import contextlib
import ctypes
import gc
import ipaddress
import logging
import platform
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from bonsaiq.api.access.config_watcher import ConfigWatcher
from bonsaiq.api.app import create_app
from bonsaiq.api.batches.runner import BatchRunner
from bonsaiq.api.config import ApiConfig
from bonsaiq.api.http.origins import OriginPolicy
from bonsaiq.api.http.protocol import IDLE_S, BoundedProtocol
from bonsaiq.api.service import Service
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.connection import wait_for_redis
from bonsaiq.queue.scripts import stop_tasks

log = logging.getLogger(__name__)

_BACKLOG = 4096
# How long a thread that parses a large grammar may keep the event loop waiting for the interpreter.
_SWITCH_INTERVAL_S = 0.0005
# From glibc's malloc.h.
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def run(settings: ApiConfig) -> None:
    """Serves until SIGTERM or SIGINT."""
    watcher = ConfigWatcher(settings.config)
    with _listen(settings, is_guarded=bool(watcher.seen_digests) or settings.no_auth) as listener:
        _allow_many_connections()
        _share_freed_memory()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        uvloop.run(_serve(settings, watcher, listener))


def _listen(settings: ApiConfig, *, is_guarded: bool) -> socket.socket:
    try:
        choices = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
            raise BonsaiqError(
                f"with no API keys, anyone who reaches {address[0]} could use the service and read its replies: "
                "give a --config with keys (`bonsaiq key` makes one), or --no-auth"
            )
        return socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise BonsaiqError(f"cannot listen on {settings.host} port {settings.port}: {cause}") from None


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is less than a thousand streams need."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _share_freed_memory() -> None:
    """glibc gives each thread a heap, which stays as large as the largest request that the thread has prepared."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


async def _serve(settings: ApiConfig, watcher: ConfigWatcher, listener: socket.socket) -> None:
    async with QueueClient(settings.redis_url) as queue:
        host, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(host).is_loopback
        origins = OriginPolicy(
            settings.allow_origin, settings.allow_host, listens_on=settings.host, is_loopback=is_loopback
        )
        service = Service(queue, settings, watcher)
        server = _Server(service, origins)
        if not settings.unannounced:
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        gc.freeze()  # What imports made never dies, and scanning it would pause every stream.

        # The probes answer meanwhile. A Redis that can never work, as with a wrong password, stops the server.
        serving = asyncio.create_task(server.serve([listener]))
        upkeep = [asyncio.create_task(part.keep_up()) for part in (service, BatchRunner(service))]
        try:
            await asyncio.to_thread(wait_for_redis, settings.redis_url, unless=serving.done)
        except BonsaiqError:
            server.stop(0)
            raise
        finally:
            await serving
            await stop_tasks(upkeep)
            await service.close()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, origins: OriginPolicy) -> None:
        # No access log: a query string may hold a key or a user's name.
        config = uvicorn.Config(
            create_app(service, origins),
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=IDLE_S,
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)
        self._service = service

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop, self._service.settings.drain_timeout_s)
        loop.add_signal_handler(signal.SIGINT, self.stop, 0)
        loop.add_signal_handler(signal.SIGHUP, self._service.watcher.mark_changed)
        yield

    def stop(self, drain_s: float) -> None:
        """Take no more requests, and give open replies `drain_s` to end. A second signal ends them now."""
        if self.should_exit:
            drain_s = 0
        self.should_exit = True
        self._service.connections.close_in(drain_s)
        asyncio.get_running_loop().call_later(drain_s + 1, self._drop_connections)

    def _drop_connections(self) -> None:
        """Those that are left belong to clients that neither read nor finish sending."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
