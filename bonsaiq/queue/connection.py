"""Connects to Redis by URL: redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://."""

import logging
import re
import time
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
from redis.connection import parse_url

from bonsaiq.protocol.errors import BonsaiqError

log = logging.getLogger(__name__)

_OLDEST_SERVER = (6, 2)
_SENTINEL_PORT = 26379
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_timeout": 5, "socket_connect_timeout": 2}


def connect(url: str) -> redis.Redis:
    """Makes a client, without reaching the server yet."""
    client: redis.Redis = _client(url, redis)
    return client


def connect_async(url: str) -> redis.asyncio.Redis:
    client: redis.asyncio.Redis = _client(url, redis.asyncio)
    return client


def _client(url: str, library: Any) -> Any:
    try:
        if urlsplit(url).scheme.endswith("+sentinel"):
            client = _sentinel_client(url, library)
        else:
            client = library.Redis.from_url(url, **_OPTIONS)
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses an unknown option now, not at the first command
    except (ValueError, TypeError, redis.RedisError) as error:
        raise BonsaiqError(f"cannot use the Redis URL {redact(url)}: {error}") from None
    return client


def _sentinel_client(url: str, library: Any) -> Any:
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
    sentinel = library.Sentinel(
        [(address.hostname, address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=sentinel_options,
        **options,
    )
    return sentinel.master_for(unquote(service))


def redact(url: str) -> str:
    """The URL without its passwords, for messages."""
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^(\w[\w+]*://)?.*@", r"\1***@", url))


def is_outage(error: BaseException) -> bool:
    """Whether Redis is down, loading, full or failing over, so that the same call may work later."""
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError | redis.OutOfMemoryError):
        return True
    marks = ("BUSY", "MISCONF", "MASTERDOWN", "NOREPLICAS", "READONLY", "OOM")
    return isinstance(error, redis.ResponseError) and any(f"{mark} " in str(error) for mark in marks)


def probe_redis(url: str) -> redis.RedisError | None:
    """The outage, if there is one. A wrong password or an unfit server is raised, since waiting cannot help."""
    with connect(url) as client:
        try:
            _check_server(client.info(), url)
        except redis.RedisError as error:
            hopeless = isinstance(error, redis.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error)
            if hopeless or not is_outage(error):
                raise BonsaiqError(f"cannot use Redis at {redact(url)}: {error}") from None
            return error
    return None


def wait_for_redis(url: str) -> None:
    if outage := probe_redis(url):
        log.warning("Waiting for Redis at %s: %s", redact(url), outage)
    while outage:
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
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        log.warning("Redis may evict jobs when it is full. Set its maxmemory-policy to noeviction.")
