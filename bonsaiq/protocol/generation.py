"""One reply to be generated. With the model and the KV type, this decides every token of it."""

from pydantic import Field, NonNegativeInt

from bonsaiq.protocol.constraint import ConstraintSource
from bonsaiq.protocol.record import Record
from bonsaiq.protocol.sampling import Sampling


class Reasoning(Record):
    """The reply may think first. The constraint then binds only what follows `end_token`."""

    end_token: NonNegativeInt
    # None when the prompt already opened the thought; otherwise the reply may open one with this as its first token.
    start_token: NonNegativeInt | None = None


class Generation(Record):
    prompt: tuple[NonNegativeInt, ...] = Field(min_length=1)
    # Fixed at enqueue, so that prompt and reply fit the context. 0 only reads the prompt.
    max_tokens: NonNegativeInt
    sampling: Sampling = Sampling()
    # Which of a request's `n` replies this is. It keys the noise.
    choice: NonNegativeInt = 0
    constraint: ConstraintSource | None = None
    reasoning: Reasoning | None = None
    stop: tuple[str, ...] = ()
    # None reports no probabilities; 0 only the chosen token's.
    top_logprobs: NonNegativeInt | None = None
    # Report probabilities after the sampler chain instead of the model's own.
    post_sampling_probs: bool = False
