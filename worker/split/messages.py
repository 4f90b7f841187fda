"""What the workers of a line say to each other. docs/split-prefill.md gives the order."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from bonsaiq.native.engine import PAGE_TOKENS, Engine, Span
from bonsaiq.protocol.record import Record
from bonsaiq.protocol.sampling import MAX_INT, Token
from bonsaiq.queue.wire import Wire

Vectors = NDArray[np.float32]
Index = Annotated[int, Field(ge=0, le=MAX_INT)]


class _OfLayers(Record):
    first: Index
    end: Index

    @property
    def layers(self) -> range:
        return range(self.first, self.end)


class Page(_OfLayers):
    kind: Literal["page"] = "page"
    # Its place in the sequence's page table.
    index: Index
    data: bytes


class State(_OfLayers):
    kind: Literal["state"] = "state"
    position: Index
    data: bytes


class Begin(_OfLayers):
    """To a partner, after its layers' pages and state as they stand at `position`."""

    kind: Literal["begin"] = "begin"
    position: Index
    # Who gets its rows.
    successor: str
    # Whether its rows have yet to pass the FFN of the layer before its first.
    takes_ffn: bool


class Rows(Record):
    kind: Literal["rows"] = "rows"
    position: Index
    tokens: tuple[Token, ...] = Field(min_length=1)
    # Whether the owner wants all pages and states as they stand after these rows.
    settles: bool
    data: bytes
    # Each row's (t, y, x), in a prompt with images. Pixels never leave the owner.
    places: bytes = b""

    @classmethod
    def of(cls, span: Span, *, settles: bool) -> Self:
        places = b"" if span.places is None else span.places.astype("<i4").tobytes()
        return cls(position=span.position, tokens=tuple(span.tokens), settles=settles, data=b"", places=places)

    def span(self, pages: list[int], state: int) -> Span:
        places = np.frombuffer(self.places, "<i4").reshape(-1, 3) if self.places else None
        return Span(self.tokens, self.position, pages, state, 0, vectors=self.vectors, places=places)

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def vectors(self) -> Vectors:
        return np.frombuffer(self.data, "<f4").reshape(len(self.tokens), -1)

    def carrying(self, vectors: Vectors) -> Self:
        return self.model_copy(update={"data": vectors.astype("<f4", copy=False).tobytes()})


class Settled(Record):
    """To the owner, after all of a partner's pages and its state up to `position`."""

    kind: Literal["settled"] = "settled"
    position: Index


class Broken(Record):
    """To the owner: messages to or from this worker were lost."""

    kind: Literal["broken"] = "broken"
    address: str


Message = Page | State | Begin | Rows | Settled | Broken


class Envelope(Record):
    line: str
    leg: PositiveInt
    sender: str
    # Counts this sender's messages to this receiver within the leg.
    number: NonNegativeInt
    message: Annotated[Message, Field(discriminator="kind")]


class OutOfOrder(ValueError):
    """A message is missing, or is not one that its sender could have sent now."""


class Post:
    """One leg's messages. Their numbers make sure that a state is never put together with a piece missing."""

    def __init__(self, wire: Wire, line: str, leg: int) -> None:
        self.leg = leg
        self._wire, self._line = wire, line
        self._sent: Counter[str] = Counter()
        self._received: Counter[str] = Counter()

    def send(self, to: str, message: Message) -> None:
        fields = {"line": self._line, "leg": self.leg, "sender": self._wire.address, "number": self._sent[to]}
        self._wire.send(to, Envelope.model_validate(fields | {"message": message}).pack())
        self._sent[to] += 1

    def open(self, envelope: Envelope) -> Message:
        if envelope.number != self._received[envelope.sender] and not isinstance(envelope.message, Broken):
            raise OutOfOrder("a message is missing")
        self._received[envelope.sender] += 1
        return envelope.message


def pages_of(engine: Engine, table: list[int], layers: range, indices: range, tokens: int) -> Iterator[Page]:
    """Of a sequence of so many `tokens`."""
    for index in indices if engine.part_sizes(layers).page_bytes else ():
        data = engine.export_page(table[index], layers, min(PAGE_TOKENS, tokens - index * PAGE_TOKENS))
        yield Page(first=layers.start, end=layers.stop, index=index, data=data)


def state_of(engine: Engine, state: int, layers: range, position: int) -> Iterator[State]:
    """A layer at a time, even one that has no bytes, since each keeps its own position."""
    for layer in layers if engine.part_sizes(engine.all_layers).state_bytes else ():
        data = engine.export_state(state, range(layer, layer + 1), position)
        yield State(first=layer, end=layer + 1, position=position, data=data)
