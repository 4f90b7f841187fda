"""What can be wrong with Redis, and how that is found out."""

import asyncio
import logging
import re
from enum import StrEnum, auto
from typing import Any

import redis
import redis.asyncio

log = logging.getLogger(__name__)

# As a key and as a channel, only the pattern `rq:*` covers this name.
_PROBE = "rq:probe"
# Redis judges this as a write that needs memory, yet it changes nothing, so it costs no disk.
_TRY_A_WRITE = f"redis.call('SET', '{_PROBE}', '', 'XX') redis.call('PUBLISH', '{_PROBE}', '')"
_PATIENCE_S = 1.0

ACL_RULE = "~rq:* &rq:* +@all -@admin -@dangerous +info"
# Every command that bonsaiq uses, by how many arguments Redis wants to see before it looks at rights.
COMMANDS = {
    0: "INFO PING TIME UNSUBSCRIBE",
    1: "DEL EXISTS GET HGETALL HKEYS HLEN HVALS LLEN MGET PERSIST PTTL SCARD SMEMBERS SPOP SRANDMEMBER STRLEN "
    "SUBSCRIBE UNLINK ZCARD",
    2: "EVAL EVALSHA EXPIRE EXPIREAT HDEL HEXISTS HGET HMGET LINDEX LPOS LPUSH PEXPIRE PUBLISH RPUSH SADD SET "
    "SISMEMBER SREM SSCAN ZMSCORE ZREM ZSCORE",
    3: "GETRANGE HINCRBY HSET HSETNX LRANGE LREM XRANGE ZADD ZCOUNT ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZREMRANGEBYRANK "
    "ZREMRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE",
    4: "XADD",
}


class Fault(StrEnum):
    """Why Redis refuses a call that may work later."""

    UNREACHABLE = auto()
    LOADING = auto()
    READ_ONLY = auto()
    OUT_OF_MEMORY = auto()
    DISK_FAILING = auto()
    DENIED = auto()

    @property
    def message(self) -> str:
        return f"The queue's Redis server {_CAUSES[self]}."


_CAUSES = {
    Fault.UNREACHABLE: "is not available",
    Fault.LOADING: "is loading its data",
    Fault.READ_ONLY: "is read-only, as during a failover",
    Fault.OUT_OF_MEMORY: "is full",
    Fault.DISK_FAILING: "cannot write to its disk, which may be full",
    Fault.DENIED: "refuses this service's password, or a right that it needs",
}
# Before Redis 7 a script's error is wrapped in ERR, and a refusal of rights inside a script has no code of its own.
_SIGNS = {
    Fault.LOADING: r"\bLOADING ",
    Fault.READ_ONLY: r"\b(READONLY|MASTERDOWN|NOREPLICAS) ",
    Fault.OUT_OF_MEMORY: r"\bOOM ",
    Fault.DISK_FAILING: r"\bMISCONF ",
    Fault.DENIED: r"\b(NOPERM|NOAUTH|WRONGPASS) |ACL failure|user executing the script can't",
    Fault.UNREACHABLE: r"\bBUSY ",
}


def fault_of(error: BaseException) -> Fault | None:
    """None for an error that waiting cannot cure, such as a fault in a script."""
    if isinstance(error, redis.RedisError):
        reply = f"{error.status_code} {error}"
        for fault, sign in _SIGNS.items():
            if re.search(sign, reply):
                return fault
    return Fault.UNREACHABLE if isinstance(error, redis.ConnectionError | redis.TimeoutError) else None


def try_a_write(client: redis.Redis) -> None:
    """Raises redis.RedisError unless Redis would take a job."""
    client.eval(_TRY_A_WRITE, 0)


def missing_rights(client: redis.Redis) -> list[str]:
    """The parts of an ACL rule that the user lacks. Redis checks a command as a transaction queues it: none is run."""
    missing = set()
    connection: Any = client.connection_pool.get_connection()
    try:
        connection.send_command("MULTI")
        connection.read_response()
        for command, count in [(name, count) for count, names in COMMANDS.items() for name in names.split()]:
            connection.send_command(command, *[_PROBE] * count)
            try:
                connection.read_response()
            except redis.ResponseError as error:  # rights are looked at before memory, disk and role
                if fault_of(error) is Fault.DENIED:
                    missing.add(_right_named_by(error, command))
    finally:
        connection.disconnect()
        client.connection_pool.release(connection)
    return sorted(missing)


def _right_named_by(error: redis.RedisError, command: str) -> str:
    if " to run " in str(error):
        return f"+{command.lower()}"
    return "&rq:*" if "channel" in str(error) else "~rq:*"


class Health:
    """Asks whether Redis would take a job, and logs each change of the answer."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._client = client
        self._fault: Fault | None = None
        self._turn = asyncio.Lock()  # a flood of probes takes one connection

    async def check(self) -> Fault | None:
        try:
            async with asyncio.timeout(_PATIENCE_S), self._turn:
                await self._client.eval(_TRY_A_WRITE, 0)
        except (redis.RedisError, TimeoutError) as error:
            fault = fault_of(error) or Fault.UNREACHABLE
            if fault != self._fault:
                log.error("%s New requests are refused: %s", fault.message, str(error) or "no answer within a second")
            self._fault = fault
        else:
            if self._fault:
                log.info("Redis takes jobs again")
            self._fault = None
        return self._fault
