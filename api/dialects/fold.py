"""A whole reply is the sum of its stream."""

import io
from collections.abc import AsyncGenerator
from typing import Any

from bonsaiq.api.chat.tools.parser import CallDelta
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.request.logprobs import LogprobList
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Progress

# A reply that is not streamed is held until it ends. These take 100 MB.
MAX_WHOLE_ALTERNATIVES = 1 << 23

# What happened, and to which choice. The first update is None: the jobs are queued.
Updates = AsyncGenerator[tuple[int, Delta | Progress | Done | None], None]


async def fold(dialect: Dialect[Any], updates: Updates) -> tuple[list[Delta], list[Done]]:
    sums = [_ReplySum() for _ in dialect.generations]
    endings: dict[int, Done] = {}
    alternatives = 0
    async for index, update in updates:
        if isinstance(update, Done):
            endings[index] = update
        elif update is not None:
            alternatives += sum(len(entry.top) for entry in update.logprobs)
            if alternatives > MAX_WHOLE_ALTERNATIVES:
                raise InvalidRequest(
                    f"the reply has more than {MAX_WHOLE_ALTERNATIVES:,} alternatives; stream it, or use /v1/jobs"
                )
            if isinstance(update, Delta):
                sums[index].add(update)
    return [each.whole() for each in sums], [endings[index] for index in sorted(endings)]


class _ReplySum:
    """One choice's deltas so far, in little more memory than their text."""

    def __init__(self) -> None:
        self._content, self._reasoning = io.StringIO(), io.StringIO()
        self._tokens: list[int] = []
        self._logprobs = LogprobList()
        self._calls: list[CallDelta] = []

    def add(self, delta: Delta) -> None:
        self._content.write(delta.content)
        self._reasoning.write(delta.reasoning)
        self._tokens += delta.tokens
        self._logprobs.extend(delta.logprobs)
        self._calls += delta.calls

    def whole(self) -> Delta:
        return Delta(self._content.getvalue(), self._reasoning.getvalue(), self._tokens, self._logprobs, self._calls)
