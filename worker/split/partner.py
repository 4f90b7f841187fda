"""A worker's part in reading another's prompt. It takes the layers that it is given, leg after leg."""

from collections import deque

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.protocol.part import Part
from bonsaiq.worker.cache.entry import pages_for
from bonsaiq.worker.split.kit import Kit, Passage
from bonsaiq.worker.split.messages import (
    Begin,
    Broken,
    Envelope,
    OutOfOrder,
    Page,
    Post,
    Rows,
    Settled,
    State,
    pages_of,
    state_of,
)


class Partner:
    """Its pages are in no entry of the cache, so no prompt can find them."""

    def __init__(self, kit: Kit, job_id: str, part: Part) -> None:
        self.job_id, self.part = job_id, part
        self._kit = kit
        self._post = Post(kit.wire, part.line, 0)
        self._pages: list[int] = []
        # The layers in which its pages and its state have anything of the tenant's.
        self._written: set[int] = set()
        self._begin: Begin | None = None
        self._is_broken = False
        # Rows may overtake the `Begin`, which comes from another worker.
        self._waiting: deque[Rows] = deque()
        self._passage: Passage | None = None
        self._position = self._pages_returned = 0

    def take(self, envelope: Envelope) -> None:
        if envelope.leg > self._post.leg:
            self._kit.wire.abandon()
            self._post = Post(self._kit.wire, self.part.line, envelope.leg)
            self._leave_leg(is_broken=False)
        if envelope.leg < self._post.leg or self._is_broken:
            return
        engine = self._kit.engine
        match message := self._post.open(envelope):
            case Rows():
                self._waiting.append(message)
            case Page() if not self._begin:
                page = self._table(message.index * PAGE_TOKENS + 1)[message.index]
                engine.import_page(page, message.layers, message.data)
                self._written.update(message.layers)
            case State() if not self._begin:
                engine.import_state(self._kit.state, message.layers, message.position, message.data)
                self._written.update(message.layers)
            case Begin() if not self._begin and 0 < message.first < message.end <= self._kit.shape.last_cut:
                self._begin, self._position = message, message.position
                self._pages_returned = message.position // PAGE_TOKENS
                self._written.update(message.layers)
            case _:
                raise OutOfOrder(f"a partner cannot take `{message.kind}` now")

    def lose(self, address: str) -> None:
        """Tells the owner that another partner cannot be reached, and waits for the next leg."""
        self._leave_leg(is_broken=True)
        self._post.send(self.part.owner, Broken(address=address))

    def step(self, budget_s: float) -> bool:
        """False if it has nothing to compute."""
        if not (self._begin and self._waiting):
            return False
        rows = self._waiting[0]
        if not self._passage:
            if rows.position != self._position:
                raise OutOfOrder("rows are missing")
            span = rows.span(self._table(rows.end), self._kit.state)
            self._passage = Passage(self._kit, span, self._begin.layers, takes_ffn=self._begin.takes_ffn)
        if (vectors := self._passage.advance(budget_s)) is not None:
            self._passage, self._position = None, self._waiting.popleft().end
            self._post.send(self._begin.successor, rows.carrying(vectors))
            self._give_back(self._begin.layers, settles=rows.settles)
            self._kit.counts.helped_tokens += len(rows.tokens)
        return True

    def close(self) -> None:
        """Overwrites what it has computed and been sent."""
        kit = self._kit
        kit.wire.abandon()
        for layers in (range(layer, layer + 1) for layer in self._written):
            # This takes the state back to its start, which clears all of a window's ring. An import would not.
            kit.engine.export_state(kit.state, layers, 0)
            zeros = bytes(kit.engine.part_sizes(layers).page_bytes)
            for page in self._pages if zeros else ():
                kit.engine.import_page(page, layers, zeros)
        kit.tier.pages.give_back(self._pages)

    def _leave_leg(self, *, is_broken: bool) -> None:
        self._begin, self._passage, self._is_broken = None, None, is_broken
        self._waiting.clear()

    def _table(self, length: int) -> list[int]:
        if length > self.part.context:
            raise OutOfOrder(f"position {length} is past the prompt's end")
        while len(self._pages) < pages_for(length):
            self._pages.append(self._kit.tier.take_page())
        return self._pages

    def _give_back(self, layers: range, *, settles: bool) -> None:
        """Each page once it is whole. To settle, also the one that is not, and the state."""
        engine, owner, position = self._kit.engine, self.part.owner, self._position
        whole = position // PAGE_TOKENS
        indices = range(self._pages_returned, pages_for(position) if settles else whole)
        self._pages_returned = whole
        for page in pages_of(engine, self._pages, layers, indices, position):
            self._post.send(owner, page)
        if settles:
            for state in state_of(engine, self._kit.state, layers, position):
                self._post.send(owner, state)
            self._post.send(owner, Settled(position=position))
