"""What the reads and the writes of one worker share."""

from dataclasses import dataclass

from bonsaiq.native.engine import Engine
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.store.layout import Layout
from bonsaiq.worker.cache.store.store import Store

# While jobs run, states that can wait in memory get this share of the steps' time, of which a few writes are saved up.
_STATE_SHARE, _MOST_SAVED_STATES = 0.015, 3
# How fast one core copies, encrypts and writes.
_WRITTEN_BYTES_PER_S = 400e6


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
    # No step is to come, so a write holds nobody up.
    is_idle: bool = False
    _earned_bytes: float = 0

    @property
    def affords_a_state(self) -> bool:
        return self.is_idle or self._earned_bytes >= self.layout.state_bytes

    def earn(self, step_s: float) -> None:
        earned = self._earned_bytes + step_s * _STATE_SHARE * _WRITTEN_BYTES_PER_S
        self._earned_bytes = min(earned, _MOST_SAVED_STATES * self.layout.state_bytes)

    def pay_for_a_state(self) -> None:
        self._earned_bytes = max(0, self._earned_bytes - self.layout.state_bytes)

    def _has_room(self, size: int, own: int, others: int) -> bool:
        return own + size <= self.window_bytes + max(0, self.layout.state_bytes - max(0, others - self.window_bytes))

    def may_read(self, size: int) -> bool:
        return not self.reading_bytes or self._has_room(size, self.reading_bytes, self.writing_bytes)

    def may_write(self, size: int) -> bool:
        return self._has_room(size, self.writing_bytes, self.reading_bytes)
