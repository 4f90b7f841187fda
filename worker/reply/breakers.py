"""DRY's sequence breakers, translated into the tokens of a vocabulary."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bonsaiq.native.sampler import MAX_TAIL_TOKENS, BreakerTable
from bonsaiq.text.tokenizer import Tokenizer

MAX_BREAKER_BYTES = 40
MAX_CACHED_TABLES = 32
MAX_CACHED_BYTES = 32 * 2**20


class BreakerTables:
    """Builds the tables of one vocabulary, and keeps those that were used last. Any thread may ask."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # All tokens' texts end to end, so that a breaker is looked for in all of them at once.
        self._text = np.frombuffer(b"".join(tokenizer.pieces), np.uint8)
        self._token_ends = np.cumsum([len(piece) for piece in tokenizer.pieces])
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(tokenizer.pieces) if len(piece) == 1}
        self._cache: OrderedDict[frozenset[bytes], BreakerTable] = OrderedDict()
        self._cache_lock = threading.Lock()

    def get(self, breakers: Iterable[str]) -> BreakerTable:
        key = frozenset(breaker.encode()[:MAX_BREAKER_BYTES] for breaker in breakers if breaker)
        table = self._cache.get(key) or self._build(key)
        with self._cache_lock:
            cache = self._cache
            cache[key] = table
            cache.move_to_end(key)
            while len(cache) > MAX_CACHED_TABLES or sum(kept.nbytes for kept in cache.values()) > MAX_CACHED_BYTES:
                cache.popitem(last=False)
        return table

    def _build(self, breakers: Iterable[bytes]) -> BreakerTable:
        breaks = np.zeros(len(self._token_ends), np.bool_)
        tails: dict[tuple[int, ...], NDArray[np.int32]] = {}
        for breaker in breakers:
            *partial, whole = self._find(breaker)
            breaks[whole] = True
            for length, ending in enumerate(partial, 1):
                heads = ending[np.isin(ending, whole, invert=True, kind="table")]
                if len(heads) and (tail := self._encode(breaker[length:])[:MAX_TAIL_TOKENS]):
                    tails[tail] = np.union1d(tails[tail], heads) if tail in tails else heads
        return BreakerTable(breaks, tails)

    def _find(self, breaker: bytes) -> list[NDArray[np.int32]]:
        """For each proper prefix of `breaker`, the tokens that end with it. Last, those that hold all of it."""
        ends = np.flatnonzero(self._text == breaker[0]) + 1
        tokens = np.searchsorted(self._token_ends, ends).astype(np.int32)
        found = []
        for byte in breaker[1:]:
            inside = ends < self._token_ends[tokens]
            found.append(tokens[~inside])
            ends, tokens = ends[inside], tokens[inside]
            goes_on = self._text[ends] == byte
            ends, tokens = ends[goes_on] + 1, tokens[goes_on]
        return [*found, tokens]

    def _encode(self, tail: bytes) -> tuple[int, ...]:
        """A tail may begin or end inside a character. Such bytes become one token each."""
        tokens: list[int] = []
        characters = tail.decode(errors="surrogateescape")
        for is_stray, run in itertools.groupby(characters, lambda character: "\udc80" <= character <= "\udcff"):
            text = "".join(run)
            if is_stray:
                tokens += [self._byte_tokens.get(byte, -1) for byte in text.encode(errors="surrogateescape")]
            else:
                tokens += self._tokenizer.encode(text, parse_special=False)
        return tuple(tokens)
