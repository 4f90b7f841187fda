"""Clients that stall, against the real HTTP server with short timeouts."""

import asyncio
import contextlib
import socket

import pytest
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect, Request

from bonsaiq.api.http import protocol, uploads
from bonsaiq.api.http.connections import Connections
from bonsaiq.api.http.errors import api_error
from bonsaiq.api.http.json_stream import json_response, paced_json, stream_json
from bonsaiq.api.http.pacing import Pacer
from bonsaiq.api.http.uploads import HUGE_BODY_BYTES, MAX_BODY_BYTES, Uploads


class Site:
    """POST /ACCOUNT answers with the size of the body. GET answers with JSON that never ends."""

    def __init__(self):
        self.uploads = Uploads()
        self.items_made = 0
        self.abandoned = asyncio.Event()

    def items(self):
        try:
            while True:
                self.items_made += 1
                yield "x" * 1000
        finally:
            self.abandoned.set()

    async def __call__(self, scope, receive, send):
        try:
            if scope["method"] == "GET":
                response = await stream_json(paced_json(self.items(), Pacer()), Connections())
            else:
                async with self.uploads.read(Request(scope, receive), scope["path"]) as body:
                    response = json_response(len(body))
        except ClientDisconnect:
            return
        except Exception as error:
            refusal = api_error(error)
            response = json_response(refusal.fields, refusal.status, refusal.headers)
        await response(scope, receive, send)

    async def send(self, data):
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write(data)
        self.writers.append(writer)
        return reader, writer

    async def begin_upload(self, account, size):
        """The server says `100 Continue` once it has room and starts to read."""
        return await self.send(
            f"POST /{account} HTTP/1.1\r\nContent-Length: {size}\r\nExpect: 100-continue\r\n\r\n".encode()
        )


def against_a_site(test):
    async def run():
        site = Site()
        server = uvicorn.Server(uvicorn.Config(site, http=protocol.BoundedProtocol, lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            site.address, site.writers = listener.getsockname(), []
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.wait_for(test(site), 30)
            finally:
                for writer in site.writers:
                    writer.transport.abort()
                server.should_exit = True
                await serving

    uvloop.run(run())


async def status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def closing(reader):
    with contextlib.suppress(ConnectionResetError):
        await reader.read()


def test_large_uploads_wait_for_their_accounts_room_and_for_nobody_elses(monkeypatch):
    async def test(site):
        stalled = [await site.begin_upload("ann", MAX_BODY_BYTES) for _ in range(2)]
        assert [await status(reader) for reader, _ in stalled] == [100, 100]
        waiting, _ = await site.begin_upload("ann", HUGE_BODY_BYTES + 1)
        for account, size in [("ann", HUGE_BODY_BYTES), ("bob", MAX_BODY_BYTES)]:
            reader, writer = await site.begin_upload(account, size)
            writer.write(b" " * size)
            assert [await status(reader), await status(reader)] == [100, 200]

        monkeypatch.setattr(uploads, "ROOM_WAIT_S", 0.05)
        chunked = b"POST /ann HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n20000\r\n" + b" " * 0x20000
        assert await status((await site.send(chunked))[0]) == 429
        stalled[0][1].close()
        assert await status(waiting) == 100

    against_a_site(test)


def test_all_accounts_together_have_bounded_room(monkeypatch):
    monkeypatch.setattr(uploads, "ROOM_WAIT_S", 0.05)

    async def test(site):
        statuses = [await status((await site.begin_upload(account, MAX_BODY_BYTES))[0]) for account in range(9)]
        assert statuses == [100] * 8 + [429]
        statuses = [await status((await site.begin_upload(account, HUGE_BODY_BYTES))[0]) for account in range(17)]
        assert statuses == [100] * 16 + [429], "stalled huge bodies leave room for ordinary ones"

    against_a_site(test)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_body_that_stalls_or_trickles_gets_a_408(monkeypatch, trickles):
    monkeypatch.setattr(uploads, "SILENCE_S", 0.2)

    async def test(site):
        reader, writer = await site.begin_upload("ann", MAX_BODY_BYTES)
        assert await status(reader) == 100
        writer.write(b" " * (1 if trickles else 7_000_000))
        answer = asyncio.ensure_future(status(reader))
        while trickles and not (await asyncio.wait([answer], timeout=0.03))[0]:
            writer.write(b" ")
        assert await answer == 408
        await closing(reader)

    against_a_site(test)


def test_connections_that_bring_no_whole_head_are_closed(monkeypatch):
    monkeypatch.setattr(protocol, "IDLE_S", 0.3)

    async def test(site):
        slow_body, writer = await site.begin_upload("ann", 1)
        starts = [b"", b"GET / HTTP/1.1\r\nX: ", b"POST /ann HTTP/1.1\r\n\r\nGET /"]
        for reader, _ in [await site.send(start) for start in starts]:
            await closing(reader)
        writer.write(b" ")
        assert [await status(slow_body), await status(slow_body)] == [100, 200]

    against_a_site(test)


def test_an_endless_header_is_refused():
    async def test(site):
        reader, _ = await site.send(b"GET / HTTP/1.1\r\nX: " + b"x" * protocol.MAX_HEAD_BYTES)
        assert await status(reader) == 400
        assert b"64 KiB" in await reader.read()

    against_a_site(test)


def test_a_client_that_never_reads_costs_only_its_buffers_and_is_dropped(monkeypatch):
    monkeypatch.setattr(protocol, "UNREAD_S", 0.2)

    async def test(site):
        await site.send(b"GET / HTTP/1.1\r\n\r\n")
        await site.abandoned.wait()
        assert site.items_made < 20_000

    against_a_site(test)
