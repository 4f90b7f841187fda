"""Constraints from JSON Schema and regexes, matched by llguidance."""

import threading
from collections.abc import Iterable
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from bonsaiq.grammar.schema.engine import failure, make_matcher, make_vocabulary
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.constraints.base import ConstraintError, Mask


class GuidanceCompiler:
    """Holds one model's token trie. Any thread may call `create`.

    Nothing compiled is cached: a matcher's work limits count what it has not computed before, so a shared one would
    make a job's fate depend on earlier jobs. Compiling takes a few milliseconds.
    """

    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        self._end_tokens = tuple(sorted(end_tokens))
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None
        self._building = threading.Lock()

    def vocabulary(self) -> LLTokenizer:
        """llguidance cannot store its trie, and takes up to a second, which a start should not wait for."""
        with self._building:
            if self._vocabulary is None:
                tokenizer = self._tokenizer
                self._vocabulary = make_vocabulary(tokenizer.pieces, tokenizer.control_tokens, self._end_tokens)
            return self._vocabulary

    def create(self, source: LarkSource) -> "GuidanceConstraint":
        matcher = make_matcher(self.vocabulary(), source.text)
        if matcher.is_error():
            raise ConstraintError(f"the constraint does not compile: {failure(matcher)}")
        return GuidanceConstraint(matcher, self.vocabulary().vocab_size, self._end_tokens)


class GuidanceConstraint:
    def __init__(self, matcher: LLMatcher, vocab_size: int, end_tokens: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._mask = np.zeros((vocab_size + 31) // 32, np.uint32)
        self._mask_address = self._mask.ctypes.data
        self._accepted = 0
        # End tokens are kept from the matcher, whose text they do not change.
        self._accepted_ends = 0

    def mask(self) -> Mask:
        if self._accepted_ends:
            self._mask[:] = 0
            for token in self._end_tokens:
                self._mask[token // 32] |= np.uint32(1 << token % 32)
            return self._mask
        self._matcher.unsafe_compute_mask_ptr(self._mask_address, self._mask.nbytes)
        self._check()
        return self._mask

    def accept(self, token: int) -> None:
        if token in self._end_tokens and self.is_complete():
            self._accepted_ends += 1
        elif not self._accepted_ends and 0 <= token < self._vocab_size and self._matcher.try_consume_tokens([token]):
            self._accepted += 1
        else:
            self._check()
            raise ConstraintError(f"the constraint does not allow token {token} here")

    def roll_back(self, count: int) -> None:
        if not 0 <= count <= self._accepted + self._accepted_ends:
            raise ConstraintError(f"cannot roll back {count} of {self._accepted + self._accepted_ends} tokens")
        ends = min(count, self._accepted_ends)
        self._accepted_ends -= ends
        self._accepted -= count - ends
        self._matcher.rollback(count - ends)
        self._check()

    def reset(self) -> None:
        self.roll_back(self._accepted + self._accepted_ends)

    def copy(self) -> Self:
        twin = type(self)(self._matcher.deep_copy(), self._vocab_size, self._end_tokens)
        twin._accepted, twin._accepted_ends = self._accepted, self._accepted_ends
        return twin

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def close(self) -> None:
        """The matcher is freed with this object."""

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(f"the constraint cannot go on: {failure(self._matcher)}")
