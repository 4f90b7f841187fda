"""A running job's hold on the cache: its pages and state, and the checkpoints and moves that lie ahead of it."""

from collections.abc import Iterable

from bonsaiq.native.engine import PAGE_TOKENS, Cells
from bonsaiq.worker.cache.checkpoints import END_SLACK_TOKENS
from bonsaiq.worker.cache.entry import Checkpoint, Entry, pages_for
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.store.fetch import Fetch
from bonsaiq.worker.cache.store.recording import Recording
from bonsaiq.worker.cache.suffix import Move


class CacheHandle:
    """Nothing that it holds is evicted. A job uses the methods down to `close`; the others are for `PrefixCache`."""

    def __init__(
        self,
        tier: MemoryTier,
        entry: Entry,
        checkpoints: Iterable[int],
        partings: Iterable[int],
        *,
        shared: bool,
        reuses_suffix: bool,
    ) -> None:
        self.entry = entry
        self.state = tier.states.take()
        # Tokens of the prompt that it did not compute, and how many of those were moved.
        self.cached = self.moved = 0
        self.looked_up = not shared
        self.reuses_suffix = reuses_suffix
        # From the store, before its look-up is done, and into the store, after that.
        self.fetch: Fetch | None = None
        self.recording: Recording | None = None
        # Where later prompts are likeliest to part from this one.
        self.partings = set(partings)
        self._tier = tier
        self._checkpoints_due = set(checkpoints)
        # Each with the donor's checkpoint at its end, on a recurrent model.
        self._moves: list[tuple[Move, Checkpoint | None]] = []
        tier.open(entry, shared=shared)

    def window(self, length: int) -> range:
        """The positions below `length` that the next step may compute. Call `PrefixCache.prepare` first."""
        return range(self.entry.computed, min([length, *self.pauses]) if self.looked_up else 0)

    @property
    def pauses(self) -> list[int]:
        """Where it should come to stand, as far as is known yet."""
        recorded = self.recording.pauses if self.recording else ()
        return [*self._checkpoints_due, *(move.to for move, _ in self._moves), *recorded]

    @property
    def has_moves(self) -> bool:
        return bool(self._moves)

    def pages(self, length: int) -> list[int]:
        """The page table, with room for `length` tokens."""
        while len(self.entry.pages) * PAGE_TOKENS < length:
            self.entry.pages.append(self._tier.take_page())
        return self.entry.pages

    def commit(self, tokens: list[int], computed: int) -> None:
        """The pages and the state now stand for `tokens[:computed]`."""
        assert isinstance(self.entry.tokens, list)
        self.entry.tokens += tokens[len(self.entry.tokens) : computed]
        self.entry.computed = computed

    def close(self) -> None:
        if self.fetch:
            self.fetch.cancel()
        if self.recording:
            self.recording.note(stopping=True)
            self.recording.ended = True
        self._tier.close(self.entry, self.state)

    @property
    def is_exact(self) -> bool:
        return not self._moves and self.entry.first_moved is None

    def adopt(self, source: Entry, length: int) -> None:
        """Begins with the first `length` tokens of `source`."""
        tier, entry = self._tier, self.entry
        tier.touch(source)
        if tier.recurrent:
            tier.states.share(entry, [held for held in source.checkpoints.values() if held.position <= length])
            tier.states.touch(entry.checkpoints[length])
            tier.memory.copy_state(self.state, entry.checkpoints[length].state, length)
        entry.pages = source.pages[: pages_for(length)]
        tier.pages.share(entry.pages)
        if length % PAGE_TOKENS:
            entry.pages[-1] = tier.unshare(entry.pages[-1])
        self._begin_at(length)

    def borrow_pages(self, source: Entry, length: int) -> None:
        """The whole pages of its first `length` tokens, which a fetch then need not read."""
        self.entry.pages = source.pages[: length // PAGE_TOKENS]
        self._tier.pages.share(self.entry.pages)

    def keep_fetched(self, length: int) -> None:
        """Begins with the first `length` tokens of what a fetch has brought, which may be none."""
        self._tier.pages.give_back(self.entry.pages[pages_for(length) :])
        del self.entry.pages[pages_for(length) :]
        if length:
            self._begin_at(length)
            if self._tier.recurrent:
                self._tier.states.save(self.entry, self.state)

    def _begin_at(self, length: int) -> None:
        self.entry.computed = length
        self.cached = min(length, self.entry.prompt_length)
        self._checkpoints_due = {due for due in self._checkpoints_due if due > length}

    def checkpoint_near(self, position: int) -> None:
        """Makes sure that a checkpoint will lie at `position`, or shortly before."""
        if self._tier.recurrent:
            near = (due for due in self._checkpoints_due if position - END_SLACK_TOKENS <= due <= position)
            position = max(near, default=position)
            self._checkpoints_due.add(position)
        self.partings.add(position)

    def move_from(self, donor: Entry, moves: list[Move]) -> None:
        """Copies the cells now, while the donor is there. They lie past `computed`, where nothing reads them yet."""
        tier = self._tier
        if not tier.make_room(pages_for(moves[-1].end) - len(self.entry.pages), sparing=donor):
            return
        tier.touch(donor)
        self.entry.continues = True
        pages = self.pages(moves[-1].end)
        for move in moves:
            tier.memory.move_cells(Cells(pages, move.to), Cells(donor.pages, move.source), move.length)
            if checkpoint := donor.checkpoints.get(move.source + move.length):
                tier.states.touch(checkpoint)
            self._moves.append((move, checkpoint))

    def do_what_is_due(self) -> None:
        """Leaves a checkpoint if one is due here, and skips over moved cells if they begin here."""
        # A splice skips places, and a split prefill may have passed one when another prompt asks for it.
        self._checkpoints_due = {due for due in self._checkpoints_due if due >= self.entry.computed}
        if self.entry.computed in self._checkpoints_due:
            self._checkpoints_due.remove(self.entry.computed)
            self._tier.states.save(self.entry, self.state)
        if self._moves and self._moves[0][0].to == self.entry.computed:
            self._splice(*self._moves.pop(0))
            self.do_what_is_due()

    def _splice(self, move: Move, checkpoint: Checkpoint | None) -> None:
        """Each splice loads a state. One kept from the first would end on the last edit, and not on this text."""
        tier, entry = self._tier, self.entry
        if checkpoint:
            if not checkpoint.holders:  # evicted meanwhile, so these tokens are computed after all
                return
            tier.memory.copy_state(self.state, checkpoint.state, checkpoint.position)
        tier.memory.move_state(self.state, move.end)
        if entry.first_moved is None:
            entry.first_moved = move.to
        entry.computed = move.end
        self.cached += move.length
        self.moved += move.length
        tier.stats.moved_tokens += move.length
