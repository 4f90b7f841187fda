"""A job's tokens, and where the engine keeps what it has computed from them."""

from collections.abc import Iterable

from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.worker.pool import Pool


class TokenSequence:
    def __init__(self, tokens: Iterable[int], page_pool: Pool, state_pool: Pool) -> None:
        self.tokens = list(tokens)
        # The engine has read tokens[:computed].
        self.computed = 0
        self._page_pool = page_pool
        self._state_pool = state_pool
        self._pages: list[int] = []
        self._state = state_pool.take()

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def next_span(self, rows: int, *, wants_logits: bool) -> Span:
        """The next `rows` tokens, with pages to hold them. Only the last token of all gives logits."""
        end = self.computed + rows
        while len(self._pages) * PAGE_TOKENS < end:
            self._pages.append(self._page_pool.take())
        logit_rows = int(wants_logits and end == len(self.tokens))
        return Span(self.tokens[self.computed : end], self.computed, self._pages, self._state, logit_rows)

    def close(self) -> None:
        self._page_pool.give_back(self._pages)
        self._state_pool.give_back([self._state])
