"""What the reads and the writes of one worker share."""

from dataclasses import dataclass

from bonsaiq.native.engine import Engine
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.store.layout import Layout
from bonsaiq.worker.cache.store.store import Store


@dataclass
class Link:
    """Only the step's thread uses it, since the engine is not to be called during a step."""

    store: Store
    engine: Engine
    memory: MemoryTier
    layout: Layout
    # Reads and writes each have this much memory to themselves, and share room for one state more.
    window_bytes: int
    # What computing a prompt token takes.
    token_s: float
    reading_bytes: int = 0
    writing_bytes: int = 0

    def _has_room(self, size: int, own: int, others: int) -> bool:
        return own + size <= self.window_bytes + max(0, self.layout.state_bytes - max(0, others - self.window_bytes))

    def may_read(self, size: int) -> bool:
        return not self.reading_bytes or self._has_room(size, self.reading_bytes, self.writing_bytes)

    def may_write(self, size: int) -> bool:
        return self._has_room(size, self.writing_bytes, self.reading_bytes)
