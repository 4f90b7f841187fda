"""One reply to be generated. With the model and the KV type, this decides every token of it."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, model_validator

from bonsaiq.protocol.constraint import ConstraintSource
from bonsaiq.protocol.images import Tile, prefix_keys
from bonsaiq.protocol.job import Cost, Job
from bonsaiq.protocol.markup import Answer, Reasoning
from bonsaiq.protocol.sampling import MAX_INT, Sampling, Token

MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_TOP_LOGPROBS = 256


class Generation(Job):
    kind: ClassVar[str] = "generate"

    prompt: tuple[Token, ...] = Field(min_length=1)
    # The pixels behind the prompt's image tokens, in order.
    tiles: tuple[Tile, ...] = ()
    # Fixed at enqueue, so that prompt and reply fit the context. 0 only reads the prompt.
    max_tokens: NonNegativeInt
    # The request set no limit, or one past the context, so `max_tokens` is only the room that the fleet had.
    open_ended: bool = False
    sampling: Sampling = Sampling()
    # Which of a request's `n` replies this is. It keys the noise.
    choice: int = Field(0, ge=0, le=MAX_INT)
    constraint: ConstraintSource | None = None
    reasoning: Reasoning | None = None
    answer: Answer = Answer()
    # The client's, and one of the chat format's.
    stop: tuple[Annotated[str, Field(max_length=MAX_STOP_CHARS)], ...] = Field((), max_length=MAX_STOPS + 1)
    # The client's, and the markers of a hole.
    stop_tokens: tuple[Token, ...] = Field((), max_length=MAX_STOPS + 6)
    # The reply ends before a line with less indentation, and with the first line that ends after so long. 0 is off.
    min_indent: int = Field(0, ge=0, le=MAX_INT)
    time_limit_ms: float = Field(0, ge=0)
    # None reports no probabilities; 0 only the chosen token's.
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    # Report probabilities after the sampler chain instead of the model's own.
    post_sampling_probs: bool = False
    # Progress events also report the prompt's log-probabilities, which needs `cache_prompt` off.
    prompt_logprobs: bool = False
    # Tokens events carry the reply's time so far.
    timed_tokens: bool = False
    # False neither reads the worker's cache nor adds to it.
    cache_prompt: bool = True
    # Allow cached text that follows an edit to be moved, which is approximate.
    suffix_reuse: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_verbatim(cls, fields: Any) -> Any:
        """Stored jobs may name the tokens around a call as `verbatim`. Their constraint binds the text too."""
        if not isinstance(fields, dict) or "verbatim" not in fields:
            return fields
        fields = dict(fields)
        match fields.pop("verbatim"):
            case [start, _]:
                fields["answer"] = {"call_starts": [[start]], "text_first": True}
        return fields

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        """Text follows each, since only a token's row gives logits."""
        starts = [*(tile.at for tile in self.tiles), len(self.prompt)]
        if any(tile.end >= following for tile, following in zip(self.tiles, starts[1:], strict=True)):
            raise ValueError("tiles should lie inside the prompt, in order and apart")
        return self

    def marker_tokens(self) -> list[int]:
        """The tokens that its markers name by id, each once."""
        thought = () if self.reasoning is None else (*self.reasoning.starts, self.reasoning.end)
        markers = (*thought, *self.answer.wrappers, *self.answer.call_starts)
        return sorted({part for marker in markers for part in marker if isinstance(part, int)})

    def cost(self) -> Cost:
        prompt_tokens = len(self.prompt)
        keys = tuple(prefix_keys(self.prompt, self.tiles)) if self.tiles else self.prompt
        cacheable = keys if self.cache_prompt else ()
        return Cost(prompt_tokens, prompt_tokens + self.max_tokens, self.open_ended, cacheable)

    def within(self, context: int) -> Self:
        room = context - len(self.prompt)
        return self.model_copy(update={"max_tokens": room}) if self.open_ended and 0 < room < self.max_tokens else self
