"""Messages of any size from worker to worker, through Redis's pub/sub.

Nothing that is published is a key, so it reaches no file and needs no erasing. A message travels in pieces, each of
which is acknowledged, and a sender has at most `WINDOW_BYTES` in Redis. Between two workers, messages arrive whole and
in order, or the sender learns that they may not have.
"""

import contextlib
import queue
import secrets
import struct
import threading
import time
from collections import deque
from typing import NamedTuple

import redis

from bonsaiq.queue.keys import OWN_PREFIX

# A piece holds up Redis's other clients for well under a millisecond, and a 1 Gbit/s link for two.
PIECE_BYTES = 256 * 2**10
WINDOW_BYTES = 4 * PIECE_BYTES
# The most that Redis keeps of what a receiver has already been sent.
FLUSH_BYTES = 4 * WINDOW_BYTES
# 1 Gbit/s, until a long transfer has been timed.
_GUESSED_BYTES_PER_S = 110e6
_TIMED_BYTES = 8 * WINDOW_BYTES
_RETRY_S, _PING_S = 0.1, 1.0

# The sender's address, the piece's serial number, its offset in its message and the message's size. A header alone
# acknowledges the piece of that number.
_HEADER = struct.Struct("<16sQQQ")


class Lost(NamedTuple):
    """Messages to this address, or with None any to or from anyone, may have been lost."""

    address: str | None


class _Piece(NamedTuple):
    offset: int
    total: int
    data: memoryview


class _Sent(NamedTuple):
    to: str
    size: int
    at: float


def _channel(address: str) -> str:
    return f"{OWN_PREFIX}wire:{address}"


class _Reception:
    """Puts pieces together, and says which to acknowledge.

    Valkey 9 frees what it has sent a subscriber only once it has nothing more to send it, and drops one that is so
    charged 32 MB. So now and then answers are held back, until a ping has gone there and back with no piece between.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._begun: dict[bytes, bytearray] = {}
        self._owed: list[tuple[str, int]] = []
        self._heard_at = 0.0
        self._unflushed_bytes = 0
        self._awaits_pong = self._is_quiet = False

    def take(self, data: bytes) -> bytes | None:
        """The message that this piece completes."""
        sender, serial, offset, total = _HEADER.unpack_from(data)
        self._heard_at, self._is_quiet = time.monotonic(), False
        self._unflushed_bytes += len(data)
        earlier = self._begun.pop(sender, bytearray())
        message = earlier if offset else bytearray()
        if len(message) != offset:
            return None  # and no answer tells the sender
        self._owed.append((sender.decode(errors="replace"), serial))
        message += memoryview(data)[_HEADER.size :]
        if len(message) < total:
            self._begun[sender] = message
            return None
        return bytes(message)

    def hear_pong(self) -> None:
        if self._awaits_pong and self._is_quiet:
            self._unflushed_bytes = 0
        self._awaits_pong = False
        if time.monotonic() - self._heard_at > self._patience_s:
            self._begun.clear()  # what a sender left that died, or abandoned a message

    def wants_a_ping(self) -> bool:
        if self._awaits_pong or self._unflushed_bytes < FLUSH_BYTES:
            return False
        self._awaits_pong = self._is_quiet = True
        return True

    def answers(self) -> list[tuple[str, int]]:
        if self._unflushed_bytes >= FLUSH_BYTES:
            return []
        owed, self._owed = self._owed, []
        return owed


class Wire:
    def __init__(self, connection: redis.Redis, patience_s: float) -> None:
        """A piece that is not acknowledged within `patience_s` is lost."""
        self.address = secrets.token_hex(8)
        self.is_listening = False
        self.bytes_per_s = _GUESSED_BYTES_PER_S
        self.sent_bytes = 0
        # Given to `send`, and not yet published.
        self.backlog_bytes = 0
        self._connection, self._patience_s = connection, patience_s
        self._inbox: queue.SimpleQueue[bytes | Lost] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._waiting: dict[str, deque[_Piece]] = {}
        self._unanswered: dict[int, _Sent] = {}
        self._serial = 0
        # When the window was last empty, and what has been acknowledged since.
        self._burst_began, self._burst_bytes = 0.0, 0
        self._closed = False
        for work in (self._keep_sending, self._keep_listening):
            threading.Thread(target=work, name="wire", daemon=True).start()

    def send(self, to: str, message: bytes) -> None:
        """Returns at once."""
        view, size = memoryview(message), len(message)
        with self._changed:
            pieces = (_Piece(at, size, view[at : at + PIECE_BYTES]) for at in range(0, size, PIECE_BYTES))
            self._waiting.setdefault(to, deque()).extend(pieces)
            self.backlog_bytes += size
            self._changed.notify()

    def receive(self, timeout_s: float = 0) -> list[bytes | Lost]:
        """All that has arrived. It waits only for the first."""
        arrived: list[bytes | Lost] = []
        with contextlib.suppress(queue.Empty):
            while True:
                arrived.append(self._inbox.get(timeout=0 if arrived else timeout_s))
        return arrived

    def abandon(self) -> None:
        """Drops what has not been sent, and stops waiting for answers."""
        with self._changed:
            self._waiting.clear()
            self._unanswered.clear()
            self.backlog_bytes = 0

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _keep_sending(self) -> None:
        while self._send_next():
            pass

    def _send_next(self) -> bool:
        with self._changed:
            while not (self._closed or self._may_send()):
                self._changed.wait(self._patience_s / 8 if self._unanswered else None)
            if self._closed:
                return False
            # Receivers take turns, so that a state on its way to the owner does not hold up the next partner's rows.
            to = next(iter(self._waiting))
            pieces = self._waiting.pop(to)
            piece = pieces.popleft()
            if pieces:
                self._waiting[to] = pieces
            if not self._unanswered:
                self._burst_began, self._burst_bytes = time.monotonic(), 0
            self._serial += 1
            self._unanswered[self._serial] = _Sent(to, len(piece.data), time.monotonic())
            self.backlog_bytes -= len(piece.data)
            self.sent_bytes += len(piece.data)
        header = _HEADER.pack(self.address.encode(), self._serial, piece.offset, piece.total)
        try:
            if not self._connection.publish(_channel(to), header + piece.data):
                self._lose(to)
        except redis.RedisError:
            self._lose(None)
        return True

    def _may_send(self) -> bool:
        oldest = next(iter(self._unanswered.values()), None)
        if oldest and time.monotonic() - oldest.at > self._patience_s:
            self._lose(oldest.to)
        return bool(self._waiting) and sum(s.size for s in self._unanswered.values()) + PIECE_BYTES <= WINDOW_BYTES

    def _lose(self, address: str | None) -> None:
        self.abandon()
        self._inbox.put(Lost(address))

    def _keep_listening(self) -> None:
        while not self._closed:
            with contextlib.suppress(redis.RedisError), self._connection.pubsub() as pubsub:
                pubsub.subscribe(_channel(self.address))
                self._listen(pubsub)
            if self.is_listening:
                self.is_listening = False
                self._lose(None)
            time.sleep(_RETRY_S)

    def _listen(self, pubsub: redis.client.PubSub) -> None:
        reception = _Reception(self._patience_s)
        while not self._closed:
            match pubsub.get_message(timeout=_PING_S):
                case None:
                    pubsub.ping()  # finds a link that died in silence
                case {"type": "subscribe"}:
                    if self.is_listening:  # redis-py has connected again by itself
                        self._lose(None)
                    self.is_listening = True
                case {"type": "pong"}:
                    reception.hear_pong()
                case {"type": "message", "data": bytes(data)} if len(data) == _HEADER.size:
                    self._note_answer(_HEADER.unpack(data)[1])
                case {"type": "message", "data": bytes(data)} if len(data) > _HEADER.size:
                    if message := reception.take(data):
                        self._inbox.put(message)
            if reception.wants_a_ping():
                pubsub.ping()
            for sender, serial in reception.answers():
                self._connection.publish(_channel(sender), _HEADER.pack(self.address.encode(), serial, 0, 0))

    def _note_answer(self, serial: int) -> None:
        with self._changed:
            if sent := self._unanswered.pop(serial, None):
                self._burst_bytes += sent.size
                if self._burst_bytes >= _TIMED_BYTES:
                    now = time.monotonic()
                    self.bytes_per_s += (self._burst_bytes / (now - self._burst_began) - self.bytes_per_s) / 2
                    self._burst_began, self._burst_bytes = now, 0
                self._changed.notify()
