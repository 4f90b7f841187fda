"""Which of the engine's KV pages are free, and how many owners the others have."""

from collections.abc import Iterable


class PoolExhausted(Exception):
    """More jobs were started than the memory plan has room for."""


class PagePool:
    """Lends the indices below `size`. The last one returned goes out first, so untouched memory stays untouched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.owners = [0] * size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        if not self._free:
            raise PoolExhausted(f"all {self.size} KV pages are in use")
        page = self._free.pop()
        self.owners[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.owners[page] += 1

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.owners[page] -= 1
            if not self.owners[page]:
                self._free.append(page)
