"""The native sampler: a row of logits in, a token and its log-probabilities out."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsaiq.native._native import ffi, lib
from bonsaiq.native.handle import Handle, NativeError, check

MAX_TAIL_TOKENS: int = lib.BQ_DRY_MAX_TAIL

Logits = NDArray[np.float32]


class NoTokenAllowed(NativeError):
    """The mask and the bans together leave nothing to draw."""


@dataclass(frozen=True)
class BreakerTable:
    """DRY's sequence breakers, in the tokens of one vocabulary."""

    # Per token: whether its text holds a whole breaker.
    breaks: NDArray[np.bool_]
    # The rest of a breaker, and the tokens, ascending, whose text ends with what comes before it.
    tails: Mapping[tuple[int, ...], NDArray[np.int32]]

    @property
    def nbytes(self) -> int:
        return self.breaks.nbytes + sum(heads.nbytes for heads in self.tails.values())


class Candidates(Handle):
    """The tokens that the last sampler to run left in the draw. One serves all the samplers of a thread."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(lib.bq_candidates_new(vocab_size), lib.bq_candidates_free)
        self.vocab_size = vocab_size

    def load(self, logits: Logits) -> None:
        """Make every token a candidate, with its logit unchanged."""
        check(lib.bq_candidates_load(self.pointer, _borrow("float[]", logits, self.vocab_size)))

    def logits(self) -> Logits:
        """One per token, with -inf for those that are out of the draw."""
        logits = np.empty(self.vocab_size, np.float32)
        lib.bq_candidates_store(self.pointer, ffi.from_buffer("float[]", logits))
        return logits

    def logprobs(self, token: int, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
        """The log-probability of `token`, and up to `count` (token, log-probability), likeliest first."""
        chosen, top = ffi.new("bq_token_value *", (token, 0)), ffi.new("bq_token_value[]", count)
        listed = lib.bq_candidates_logprobs(self.pointer, chosen, top, count)
        return chosen.value, tuple((entry.token, entry.value) for entry in top[0:listed])


class Scratch:
    """Candidates for each thread that samples from one vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._by_thread: dict[int, Candidates] = {}

    def of_this_thread(self) -> Candidates:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = Candidates(self.vocab_size)
        return self._by_thread[thread]

    def close(self) -> None:
        for candidates in self._by_thread.values():
            candidates.close()


class Sampler(Handle):
    """One reply's sampler chain, with the history that penalties and DRY read and Mirostat's state."""

    def __init__(
        self,
        scratch: Scratch,
        capacity: int,
        stages: Sequence[str],
        settings: Mapping[str, float],
        *,
        biases: Sequence[tuple[int, float]] = (),
        last_resorts: Sequence[int] = (),
        breakers: BreakerTable | None = None,
    ) -> None:
        """`settings` holds the numbers of `bq_sampler_settings`, by name. `capacity` is the longest history."""
        self._scratch = scratch
        # The native sampler borrows these.
        self._arrays = {
            "stages": ffi.new("bq_sampler_stage[]", [getattr(lib, f"BQ_SAMPLE_{name.upper()}") for name in stages]),
            "biases": ffi.new("bq_token_value[]", list(biases)),
            "last_resorts": ffi.new("int32_t[]", list(last_resorts)),
        }
        counts = {"stage_count": len(stages), "bias_count": len(biases), "last_resort_count": len(last_resorts)}
        self._breakers = breakers
        if breakers is not None:
            tails = [
                (len(tail), tail, _borrow("int32_t[]", heads, len(heads)), len(heads))
                for tail, heads in breakers.tails.items()
            ]
            self._arrays["dry_breaks"] = _borrow("bool[]", breakers.breaks, scratch.vocab_size)
            self._arrays["dry_tails"] = ffi.new("bq_dry_tail[]", tails)
            counts["dry_tail_count"] = len(tails)
        fields = {**settings, **self._arrays, **counts, "vocab_size": scratch.vocab_size}
        super().__init__(lib.bq_sampler_new(ffi.new("bq_sampler_settings *", fields), capacity), lib.bq_sampler_free)

    @property
    def candidates(self) -> Candidates:
        return self._scratch.of_this_thread()

    def apply(self, logits: Logits, mask: NDArray[np.uint32] | None = None) -> Candidates:
        """Run the chain. Bit t % 32 of `mask[t // 32]` allows token t. The result is lasts until the thread's next."""
        candidates = self.candidates
        allowed = ffi.NULL if mask is None else _borrow("uint32_t[]", mask, (candidates.vocab_size + 31) // 32)
        candidates.load(logits)
        if not lib.bq_sampler_apply(self.pointer, candidates.pointer, allowed):
            raise NoTokenAllowed(ffi.string(lib.bq_last_error()).decode())
        return candidates

    def draw(self, logits: Logits, mask: NDArray[np.uint32] | None = None) -> int:
        """Run the chain and choose a token. This moves `mu`, but the token is not yet accepted."""
        token: int = lib.bq_sampler_draw(self.pointer, self.apply(logits, mask).pointer)
        return token

    def accept(self, tokens: Sequence[int]) -> None:
        check(lib.bq_sampler_accept(self.pointer, tokens, len(tokens)))

    def pause_dry(self, paused: bool) -> None:
        lib.bq_sampler_pause_dry(self.pointer, paused)

    def mark(self) -> None:
        lib.bq_sampler_mark(self.pointer)

    def rewind(self) -> None:
        """Undo all accepts and draws since `mark`."""
        lib.bq_sampler_rewind(self.pointer)

    @property
    def mu(self) -> float:
        """Mirostat's state."""
        mu: float = lib.bq_sampler_mu(self.pointer)
        return mu

    @mu.setter
    def mu(self, mu: float) -> None:
        lib.bq_sampler_set_mu(self.pointer, mu)


def _borrow(c_type: str, array: NDArray[Any], length: int) -> Any:
    view = ffi.from_buffer(c_type, array)
    if len(view) != length:
        raise ValueError(f"expected a {c_type} of {length} items, not {len(view)}")
    return view
