"""How long a process has been in touch with Redis, which decides whether it may reap."""

import time

# Upkeep runs every second. A longer silence means that Redis, the network or this process stood still.
_LONGEST_GAP_S = 3.0


class Contact:
    def __init__(self) -> None:
        self._since: float | None = None
        self._last = time.monotonic()

    def made(self) -> None:
        now = time.monotonic()
        if self._since is None or now - self._last > _LONGEST_GAP_S:
            self._since = now
        self._last = now

    def lost(self) -> None:
        self._since = None

    @property
    def connected_s(self) -> float:
        return 0.0 if self._since is None or self.silent_s > _LONGEST_GAP_S else self._last - self._since

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last
