"""Makes the native sampler that a request's settings describe."""

import math
from collections.abc import Sequence

from bonsaiq.native.sampler import Sampler, Scratch
from bonsaiq.protocol.sampling import Sampling
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.reply.breakers import BreakerTables

# Every other field is a number that has the same name in C.
_TRANSLATED = {"samplers", "logit_bias", "ignore_eos", "dry_sequence_breakers"}


class SamplerFactory:
    """The samplers of one model. Any thread may create one, and draw from it."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], suppressed: Sequence[int] = ()) -> None:
        self._end_tokens = end_tokens
        self._suppressed = suppressed
        self._breakers = BreakerTables(tokenizer)
        self._scratch = Scratch(len(tokenizer.pieces))

    def create(self, sampling: Sampling, capacity: int, choice: int = 0) -> Sampler:
        """A sampler with an empty history, which has room for `capacity` tokens."""
        return Sampler(
            self._scratch,
            capacity,
            sampling.samplers,
            sampling.model_dump(exclude=_TRANSLATED) | {"choice": choice},
            biases=[(token, -math.inf if bias is None else bias) for token, bias in sampling.logit_bias],
            # Not banned outright: a constraint that is complete may allow nothing else.
            last_resorts=[*self._suppressed, *(self._end_tokens if sampling.ignore_eos else ())],
            breakers=self._breakers.get(sampling.dry_sequence_breakers) if sampling.dry_multiplier else None,
        )

    def close(self) -> None:
        self._scratch.close()
