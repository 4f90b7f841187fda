"""Connects to Redis by URL: redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
from redis.connection import parse_url

from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.queue.health import ACL_RULE, Fault, fault_of, missing_rights, try_a_write

log = logging.getLogger(__name__)

_OLDEST_SERVER = (6, 2)
_SENTINEL_PORT = 26379
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_timeout": 5, "socket_connect_timeout": 2}


class _Client(redis.Redis):
    """After a failover without Sentinel the address leads to the new primary, but open connections to the old one."""

    def parse_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().parse_response(*arguments, **options)  # type: ignore[no-untyped-call]
        except redis.ResponseError as error:
            if fault_of(error) is Fault.READ_ONLY:
                self.connection_pool.update_active_connections_for_reconnect()
                self.connection_pool.disconnect(inuse_connections=False)
            raise


class _AsyncClient(redis.asyncio.Redis):
    async def parse_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().parse_response(*arguments, **options)
        except redis.ResponseError as error:
            if fault_of(error) is Fault.READ_ONLY:
                await self.connection_pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
                await self.connection_pool.disconnect(inuse_connections=False)
            raise


def connect(url: str) -> redis.Redis:
    """Makes a client, without reaching the server yet."""
    client: redis.Redis = _client(url, _Client, redis.Sentinel)
    return client


def connect_async(url: str) -> redis.asyncio.Redis:
    client: redis.asyncio.Redis = _client(url, _AsyncClient, redis.asyncio.Sentinel)
    return client


def _client(url: str, client_class: Any, sentinel_class: Any) -> Any:
    try:
        if urlsplit(url).scheme.endswith("+sentinel"):
            client = _sentinel_client(url, client_class, sentinel_class)
        else:
            client = client_class.from_url(url, **_OPTIONS)
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses an unknown option now, not at the first command
    except (ValueError, TypeError, redis.RedisError) as error:
        raise BonsaiqError(f"cannot use the Redis URL {redact(url)}: {error}") from None
    return client


def _sentinel_client(url: str, client_class: Any, sentinel_class: Any) -> Any:
    """redis+sentinel://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/SERVICE[/DB][?sentinel_password=...]"""
    parts = urlsplit(url)
    credentials, _, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("a Sentinel URL names its service, as in redis+sentinel://host:26379/mymaster")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    options = _OPTIONS | parse_url(f"redis://{credentials}@/{database}?{parts.query}")  # type: ignore[no-untyped-call]
    options["ssl"] = parts.scheme == "rediss+sentinel"
    sentinel_options = {name: value for name, value in options.items() if name.startswith(("ssl", "socket_"))}
    sentinel_options |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    if not options["ssl"]:
        del options["ssl"]
    sentinel = sentinel_class(
        [(address.hostname, address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=sentinel_options,
        **options,
    )
    return sentinel.master_for(unquote(service), client_class)


def redact(url: str) -> str:
    """The URL without its passwords, for messages."""
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^(\w[\w+]*://)?.*@", r"\1***@", url))


def probe_redis(url: str) -> redis.RedisError | None:
    """The outage, if there is one. Waiting cannot cure a wrong password, missing rights or an unfit server."""
    with connect(url) as client:
        try:
            _check_server(info := client.info(), url)
            if missing := missing_rights(client):
                raise redis.exceptions.NoPermissionError(f"its user lacks {' '.join(missing)}")
            try_a_write(client)
            if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
                log.warning("Redis may evict jobs when it is full. Set its maxmemory-policy to noeviction.")
        except redis.RedisError as error:
            fault = fault_of(error)
            if isinstance(error, redis.exceptions.NoPermissionError):
                raise BonsaiqError(f"cannot use Redis at {redact(url)}: {error}; give it `{ACL_RULE}`") from None
            if not fault or isinstance(error, redis.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise BonsaiqError(f"cannot use Redis at {redact(url)}: {error}") from None
            if fault is not Fault.OUT_OF_MEMORY:  # only workers can empty a Redis that is full of jobs
                return error
    return None


def wait_for_redis(url: str, *, unless: Callable[[], bool] = lambda: False) -> None:
    if outage := probe_redis(url):
        log.warning("Waiting for Redis at %s: %s", redact(url), outage)
    while outage and not unless():
        time.sleep(0.2)
        outage = probe_redis(url)


def _check_server(info: dict[str, Any], url: str) -> None:
    version = str(info["redis_version"])
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_SERVER:
        raise BonsaiqError(f"Redis at {redact(url)} is version {version}; 6.2 or later is needed")
    mode = info.get("redis_mode", info.get("server_mode", "standalone"))
    if mode != "standalone":
        raise BonsaiqError(
            f"Redis at {redact(url)} runs in {mode} mode; give a single server, or Sentinel as redis+sentinel://"
        )
