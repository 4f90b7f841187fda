"""Which of the engine's KV pages, or of its recurrent states, are free."""

from collections.abc import Iterable


class PoolExhausted(Exception):
    """More jobs were started than the memory plan has room for."""


class Pool:
    """Lends the indices below `size`. The last one returned goes out first, so untouched memory stays untouched."""

    def __init__(self, what: str, size: int) -> None:
        self._what = what
        self.size = size
        self._free = list(reversed(range(size)))
        self._lent: set[int] = set()

    @property
    def used(self) -> int:
        return len(self._lent)

    def take(self) -> int:
        if not self._free:
            raise PoolExhausted(f"all {self.size} {self._what} are in use")
        index = self._free.pop()
        self._lent.add(index)
        return index

    def give_back(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._lent.remove(index)
            self._free.append(index)
