"""Runs the Lua scripts. Every one is safe to repeat, so a caller that lost its connection just calls again."""

import asyncio
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import msgpack
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from bonsaiq.queue.bundle import bundle, module_source
from bonsaiq.queue.errors import Unavailable
from bonsaiq.queue.health import Fault, fault_of

_RETRY_PAUSES_S = (0, 0.05, 0.2, 0.5, 1.0)
_MAX_CONNECTIONS = 16


@functools.cache
def _script(name: str) -> tuple[str, str]:
    """The source and its SHA-1."""
    source = bundle(module_source(f"scripts.{name}"))
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


# Lua has one type for text and bytes, and Redis's msgpack has no `bin`. Both travel as `str`, and bytes that are
# not UTF-8 as surrogates.
def _pack(arguments: dict[str, Any]) -> bytes:
    return msgpack.packb(arguments, use_bin_type=False, unicode_errors="surrogateescape")


def _unpack(reply: Any) -> Any:
    return msgpack.unpackb(reply, unicode_errors="surrogateescape")


def as_bytes(field: str) -> bytes:
    """A binary field of a script's reply."""
    return field.encode(errors="surrogateescape")


class Link:
    """One thread's own connection for one script. The thread may do other work between a call and its answer."""

    def __init__(self, client: redis.Redis, name: str) -> None:
        self._connection: Any = client.connection_pool.make_connection()
        self._source, self._sha = _script(name)
        self._packed = b""

    def send(self, **arguments: Any) -> None:
        self._packed = _pack(arguments)
        self.send_again()

    def send_again(self) -> None:
        if not self._connection.is_connected:
            self._connection.connect()  # sending would connect too, but without asking Sentinel for the master
        self._connection.send_command("EVALSHA", self._sha, 0, self._packed)

    def receive(self) -> Any:
        try:
            return self._read()
        except NoScriptError:
            self._connection.send_command("EVAL", self._source, 0, self._packed)
            return self._read()

    def _read(self) -> Any:
        try:
            return _unpack(self._connection.read_response())
        except redis.ResponseError as error:
            if fault_of(error) is Fault.READ_ONLY:
                self._connection.disconnect()  # the address may lead to a new primary
            raise


def run_script(connection: redis.Redis, name: str, /, **arguments: Any) -> Any:
    source, sha = _script(name)
    packed = _pack(arguments)
    try:
        return _unpack(connection.execute_command("EVALSHA", sha, 0, packed))  # type: ignore[no-untyped-call]
    except NoScriptError:
        return _unpack(connection.execute_command("EVAL", source, 0, packed))  # type: ignore[no-untyped-call]


class AsyncScripts:
    """Rides out a dropped connection, and raises Unavailable for a longer outage."""

    def __init__(self, connection: redis.asyncio.Redis) -> None:
        self.connection = connection
        # A burst of requests waits here, where redis-py's pool would refuse it.
        self._turns = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def run(self, name: str, /, **arguments: Any) -> Any:
        source, sha = _script(name)
        packed = _pack(arguments)
        try:
            return _unpack(await self.command("EVALSHA", sha, 0, packed))
        except NoScriptError:
            return _unpack(await self.command("EVAL", source, 0, packed))

    async def command(self, *words: str | bytes | int, patience_s: float = 3.0) -> Any:
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + patience_s
        pauses = iter(_RETRY_PAUSES_S)
        while True:
            try:
                async with self._turns:
                    return await self._execute(words)
            except redis.RedisError as error:
                if not (fault := fault_of(error)):
                    raise
                pause_s = next(pauses, None)
                if pause_s is None or clock() + pause_s > give_up_at:
                    raise Unavailable(f"{fault.message} Try again shortly.") from error
            await asyncio.sleep(pause_s)

    async def _execute(self, words: Sequence[str | bytes | int]) -> Any:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            return await self.connection.execute_command(*words)  # type: ignore[no-untyped-call]
        finally:
            if task.cancelling() > cancellations:  # see `stop_tasks`
                raise asyncio.CancelledError


async def stop_tasks(tasks: Sequence[asyncio.Task[None]]) -> None:
    """redis-py sends through asyncio.wait_for, which in Python 3.11 swallows a cancellation that comes as it ends."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.25)
