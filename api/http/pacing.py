"""Shares the event loop between accounts, so that one with much to render cannot hold up another's tokens."""

import asyncio
import time

_SLICE_S = 0.002


class Pacer:
    """All of one account's responses together get one short slice of each pass of the loop."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._slice_end = 0.0

    async def turn(self) -> None:
        """Call it before each small piece of work."""
        if time.monotonic() > self._slice_end:
            async with self._lock:
                await asyncio.sleep(0)
                self._slice_end = time.monotonic() + _SLICE_S
