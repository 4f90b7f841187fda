"""Messages between workers: whole and in order, or known to be lost; bounded in Redis, and never on its disk."""

import contextlib
import random

import pytest

from bonsaiq.queue.connection import connect
from bonsaiq.queue.keys import OWN_PREFIX
from bonsaiq.queue.wire import FLUSH_BYTES, PIECE_BYTES, WINDOW_BYTES, Lost, Wire
from tests.support.redis_server import RedisServer, wait_until


@pytest.fixture
def open_wire():
    with contextlib.ExitStack() as stack:

        def open_it(server, patience_s=60):
            wire = stack.enter_context(contextlib.closing(Wire(connect(server.url), patience_s)))
            wait_until(lambda: wire.is_listening)
            return wire

        yield open_it


def received(wire, count):
    arrived = []
    wait_until(lambda: arrived.extend(wire.receive(0.1)) or len(arrived) >= count)
    return arrived


def test_messages_of_any_size_arrive_whole_and_in_order_and_reach_no_file(open_wire):
    sizes = (1, PIECE_BYTES, PIECE_BYTES + 1, 40 * 2**20, 7)  # one is larger than a subscriber's buffer may be
    messages = [random.Random(size).randbytes(size) for size in sizes]
    with RedisServer(durable=True) as server:
        a, b, c = (open_wire(server) for _ in range(3))
        before = server.client.info()["used_memory_peak"]
        for message in messages:
            a.send(c.address, message)
        b.send(c.address, bytes(WINDOW_BYTES))
        assert [message for message in received(c, 6) if message != bytes(WINDOW_BYTES)] == messages
        assert not a.receive() and a.backlog_bytes == 0
        assert server.client.info()["used_memory_peak"] < before + FLUSH_BYTES + 4 * WINDOW_BYTES
        assert server.client.info("persistence")["aof_current_size"] < 1000 and not server.client.keys()


def test_a_frozen_receiver_is_sent_one_window_and_then_reported(open_wire, server):
    wire, frozen = open_wire(server, patience_s=0.3), server.client.pubsub()
    frozen.subscribe(f"{OWN_PREFIX}wire:frozen")
    frozen.get_message(timeout=60)
    wire.send("frozen", bytes(10 * WINDOW_BYTES))
    assert received(wire, 1) == [Lost("frozen")]
    assert (wire.sent_bytes, wire.backlog_bytes) == (WINDOW_BYTES, 0)


def test_a_message_to_nobody_is_reported_at_once(open_wire, server):
    wire = open_wire(server, patience_s=3600)
    wire.send("nobody", b"hello")
    assert received(wire, 1) == [Lost("nobody")]


def test_a_restart_of_redis_is_reported_and_outlived(open_wire, server):
    a, b = open_wire(server), open_wire(server)
    server.restart()
    assert received(a, 1)[0] == received(b, 1)[0] == Lost(None)
    wait_until(lambda: a.is_listening and b.is_listening)
    wait_until(lambda: a.send(b.address, b"again") or b"again" in b.receive(0.2))
