"""One API process: its socket, its signals and its shutdown."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from bonsaiq.api.access.config_file import Config, ConfigError, load_config
from bonsaiq.api.app import create_app
from bonsaiq.api.config import ApiConfig
from bonsaiq.api.service import Service
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.client import QueueClient
from bonsaiq.queue.connection import probe_redis, redact

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than the minute that proxies keep an idle connection, so that they never reuse one that is closing.
_KEEP_ALIVE_S = 75
# How long a thread that parses a large grammar may keep the event loop waiting for the interpreter.
_SWITCH_INTERVAL_S = 0.0005


def run(settings: ApiConfig) -> None:
    """Serves until SIGTERM or SIGINT."""
    config = load_config(settings.config) if settings.config else Config()
    with _listen(settings, is_guarded=bool(config.keys) or settings.no_auth) as listener:
        _allow_many_connections()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        uvloop.run(_serve(settings, config, listener))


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


async def _serve(settings: ApiConfig, config: Config, listener: socket.socket) -> None:
    async with QueueClient(settings.redis_url) as queue:
        service = Service(queue, config, settings.result_ttl_s, settings.suffix_reuse, settings.keep_alive_s)
        server = _Server(service, settings)
        if not settings.unannounced:
            host, port = listener.getsockname()[:2]
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        gc.freeze()  # What imports made never dies, and scanning it would pause every stream.

        # The probes answer meanwhile. A Redis that can never work, as with a wrong password, stops the server.
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await _await_redis(settings.redis_url, serving)
        except BonsaiqError:
            server.stop(0)
            raise
        finally:
            await serving
            await service.close()


async def _await_redis(url: str, serving: asyncio.Task[None]) -> None:
    if outage := await asyncio.to_thread(probe_redis, url):
        log.warning("Waiting for Redis at %s: %s", redact(url), outage)
    while outage and not serving.done():
        await asyncio.sleep(0.2)
        outage = await asyncio.to_thread(probe_redis, url)


class _Server(uvicorn.Server):
    def __init__(self, service: Service, settings: ApiConfig) -> None:
        # No access log: a query string may hold a key or a user's name.
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)
        self._service = service
        self._settings = settings

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop, self._settings.drain_timeout_s)
        loop.add_signal_handler(signal.SIGINT, self.stop, 0)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        yield

    def stop(self, drain_s: float) -> None:
        """Take no more requests, and give open replies `drain_s` to end. A second signal ends them now."""
        if self.should_exit:
            drain_s = 0
        self.should_exit = True
        self._service.followers.close_in(0)
        self._service.waiters.close_in(drain_s)
        asyncio.get_running_loop().call_later(drain_s + 1, self._drop_connections)

    def _drop_connections(self) -> None:
        """Those that are left belong to clients that neither read nor finish sending."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _reload(self) -> None:
        path = self._settings.config
        if path is None:
            log.warning("SIGHUP has nothing to reload, since there is no --config")
            return
        try:
            config = load_config(path)
            if self._service.config.keys and not (config.keys or self._settings.no_auth):
                raise ConfigError(f"{path}: it has no keys, which would open the API to anyone")
        except ConfigError as error:
            log.error("The old configuration stays in force. %s", error)
        else:
            self._service.config = config
            log.info("Reloaded %s: %d keys, %d tenants", path, len(config.keys), len(config.tenant_names))
