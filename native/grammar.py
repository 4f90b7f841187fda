"""The native grammar matcher. grammar.h describes each call."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsaiq.native._native import ffi, lib
from bonsaiq.native.handle import Handle, check

UNBOUNDED: int = lib.BQ_UNBOUNDED


class Op(IntEnum):
    LITERAL = lib.BQ_OP_LITERAL
    SET = lib.BQ_OP_SET
    TOKEN = lib.BQ_OP_TOKEN
    OTHER_TOKEN = lib.BQ_OP_OTHER_TOKEN
    CALL = lib.BQ_OP_CALL
    SEQUENCE = lib.BQ_OP_SEQUENCE
    CHOICE = lib.BQ_OP_CHOICE
    REPEAT = lib.BQ_OP_REPEAT
    RULE = lib.BQ_OP_RULE


@dataclass(frozen=True)
class Limits:
    work: int = 60_000_000
    memory_bytes: int = 32 << 20


class Vocabulary(Handle):
    def __init__(self, pieces: Sequence[bytes], control_tokens: Collection[int], end_tokens: Collection[int]) -> None:
        self.size = len(pieces)
        kinds = np.full(self.size, lib.BQ_TOKEN_TEXT, np.uint8)
        kinds[list(control_tokens)] = lib.BQ_TOKEN_CONTROL
        kinds[list(end_tokens)] = lib.BQ_TOKEN_END
        offsets = array("I", accumulate(map(len, pieces), initial=0))
        pointer = lib.bq_vocabulary_new(
            b"".join(pieces), ffi.from_buffer("uint32_t[]", offsets), kinds.tobytes(), self.size
        )
        super().__init__(pointer, lib.bq_vocabulary_free)


class CompiledGrammar(Handle):
    def __init__(self, vocabulary: Vocabulary, program: Sequence[int], rules: int, limits: Limits) -> None:
        words = ffi.from_buffer("uint32_t[]", array("I", program))
        pointer = lib.bq_grammar_new(vocabulary.pointer, words, len(words), rules, (limits.work, limits.memory_bytes))
        super().__init__(pointer, lib.bq_grammar_free)

    def held_bytes(self) -> int:
        return int(lib.bq_grammar_bytes(self.pointer))

    def matcher(self, vocabulary: Vocabulary) -> "Matcher":
        return Matcher(lib.bq_matcher_new(self.pointer, vocabulary.pointer), (vocabulary.size + 31) // 32)


class Matcher(Handle):
    def __init__(self, pointer: Any, mask_words: int) -> None:
        super().__init__(pointer, lib.bq_matcher_free)
        self._mask = np.empty(mask_words, np.uint32)
        self._mask_pointer = ffi.from_buffer("uint32_t[]", self._mask)

    def mask(self) -> NDArray[np.uint32]:
        """Valid until the next call."""
        check(lib.bq_matcher_mask(self.pointer, self._mask_pointer))
        return self._mask

    def accept(self, token: int) -> None:
        check(lib.bq_matcher_accept(self.pointer, token))

    def accept_text(self, text: bytes) -> int:
        """Takes a step for each byte that fits, and returns how many did."""
        before = self.steps
        check(lib.bq_matcher_accept_text(self.pointer, text, len(text)))
        return self.steps - before

    def roll_back(self, steps: int) -> None:
        check(lib.bq_matcher_roll_back(self.pointer, steps))

    def reset(self) -> None:
        self.roll_back(self.steps)

    def copy(self) -> "Matcher":
        return Matcher(lib.bq_matcher_copy(self.pointer), len(self._mask))

    def is_complete(self) -> bool:
        return bool(lib.bq_matcher_is_complete(self.pointer))

    @property
    def steps(self) -> int:
        return int(lib.bq_matcher_steps(self.pointer))

    @property
    def work(self) -> int:
        return int(lib.bq_matcher_work(self.pointer))
