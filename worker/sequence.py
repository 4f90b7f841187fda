"""A job's tokens, and where the engine keeps what it has computed from them."""

from collections.abc import Iterable, Sequence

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

    def next_span(self, rows: int, *, wants_logits: bool, drafts: Sequence[int] = ()) -> Span:
        """The next `rows` tokens, with pages to hold them. Only the last token of all gives logits.

        `drafts` follow that one and give logits too. They enter `tokens` and `computed` only once they are accepted.
        """
        end = self.computed + rows
        self._reserve(end + len(drafts))
        logit_rows = int(wants_logits and end == len(self.tokens)) + len(drafts)
        tokens = [*self.tokens[self.computed : end], *drafts]
        return Span(tokens, self.computed, self._pages, self._state, logit_rows, len(drafts))

    def head_span(self, drafts: Sequence[int]) -> Span:
        """What the MTP head reads to guess the token after `drafts`. One token must be pending."""
        position = self.computed + len(drafts)
        self._reserve(position + 1)
        return Span([drafts[-1] if drafts else self.tokens[-1]], position, self._pages, self._state, 1)

    def _reserve(self, length: int) -> None:
        while len(self._pages) * PAGE_TOKENS < length:
            self._pages.append(self._page_pool.take())

    def close(self) -> None:
        self._page_pool.give_back(self._pages)
        self._state_pool.give_back([self._state])
