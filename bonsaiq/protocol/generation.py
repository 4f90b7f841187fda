"""One reply to be generated. With the model and the KV type, this decides every token of it."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt

from bonsaiq.protocol.constraint import ConstraintSource
from bonsaiq.protocol.job import Cost, Job
from bonsaiq.protocol.record import Record
from bonsaiq.protocol.sampling import MAX_INT, Sampling, Token

MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_TOP_LOGPROBS = 256
# Models leave a blank line between thought and answer. Tokens of newlines alone, up to this many newlines, may follow
# the thought without being part of the answer.
MAX_GAP_NEWLINES = 2


class Reasoning(Record):
    """The reply may think first. The constraint then binds only what follows `end_token`."""

    end_token: Token
    # None when the prompt already opened the thought; otherwise the reply may open one with this as its first token.
    start_token: Token | None = None
    # After this many tokens of thought, the reply is given `closing` and then `end_token`, without a draw.
    budget: NonNegativeInt | None = None
    closing: tuple[Token, ...] = ()


class Generation(Job):
    kind: ClassVar[str] = "generate"

    prompt: tuple[Token, ...] = Field(min_length=1)
    # Fixed at enqueue, so that prompt and reply fit the context. 0 only reads the prompt.
    max_tokens: NonNegativeInt
    # The request set no limit, so `max_tokens` is only the room that the fleet had.
    open_ended: bool = False
    sampling: Sampling = Sampling()
    # Which of a request's `n` replies this is. It keys the noise.
    choice: int = Field(0, ge=0, le=MAX_INT)
    constraint: ConstraintSource | None = None
    reasoning: Reasoning | None = None
    stop: tuple[Annotated[str, Field(max_length=MAX_STOP_CHARS)], ...] = Field((), max_length=MAX_STOPS)
    # None reports no probabilities; 0 only the chosen token's.
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    # Report probabilities after the sampler chain instead of the model's own.
    post_sampling_probs: bool = False
    # Progress events also report the prompt's log-probabilities, which needs `cache_prompt` off.
    prompt_logprobs: bool = False
    # Tokens events carry the reply's time so far.
    timed_tokens: bool = False
    # DRY is off from the first of these tokens to the second: a tool's arguments must often copy the prompt.
    verbatim: tuple[Token, Token] | None = None
    # False neither reads the worker's cache nor adds to it.
    cache_prompt: bool = True
    # Allow cached text that follows an edit to be moved, which is approximate.
    suffix_reuse: bool = False

    def cost(self) -> Cost:
        prompt_tokens = len(self.prompt)
        cacheable = self.prompt if self.cache_prompt else ()
        return Cost(prompt_tokens, prompt_tokens + self.max_tokens, self.open_ended, cacheable)

    def within(self, context: int) -> Self:
        room = context - len(self.prompt)
        return self.model_copy(update={"max_tokens": room}) if self.open_ended and 0 < room < self.max_tokens else self
