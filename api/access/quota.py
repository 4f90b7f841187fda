"""A bound on what one tenant's open requests may hold in this process."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from bonsaiq.queue.errors import OverLimit


class Quota:
    def __init__(self, limit: int, refusal: str) -> None:
        self._limit = limit
        self._refusal = refusal
        self._held: Counter[str] = Counter()

    @contextmanager
    def hold(self, tenant: str, amount: int = 1) -> Iterator[None]:
        """A tenant that holds nothing gets any amount, since waiting could not help it."""
        if tenant in self._held and self._held[tenant] + amount > self._limit:
            raise OverLimit(self._refusal, 1)
        self._held[tenant] += amount
        try:
            yield
        finally:
            self._held[tenant] -= amount
            if not self._held[tenant]:
                del self._held[tenant]
