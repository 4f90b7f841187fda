"""What every generating request says besides its prompt, and how that becomes one `Generation` for each choice."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from bonsaiq.api.body import Integer
from bonsaiq.api.config import MAX_DEADLINE_S
from bonsaiq.api.constraints import ConstraintFields
from bonsaiq.api.errors import prompt_too_long
from bonsaiq.api.model import ServedModel
from bonsaiq.api.prompt import MAX_CHOICES, Prompt
from bonsaiq.api.sampling import SamplingFields
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import MAX_STOP_CHARS, MAX_STOPS, MAX_TOP_LOGPROBS, Generation
from bonsaiq.queue.records import Priority
from bonsaiq.queue.routing import Route

TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]

_USE_OUR_CONSTRAINTS = "send `grammar`, `json_schema` or `regex`"
# Fields of other servers that would change the reply, so that ignoring them would mislead.
_UNSUPPORTED = {
    "echo": "the prompt cannot be echoed",
    "suffix": "text cannot be filled in before a suffix",
    "functions": "function calls are not supported",
    "audio": "only text is generated",
    "image_data": "only text is read",
    "lora": "adapters are not supported",
    "guided_json": _USE_OUR_CONSTRAINTS,
    "guided_regex": _USE_OUR_CONSTRAINTS,
    "guided_choice": _USE_OUR_CONSTRAINTS,
    "guided_grammar": _USE_OUR_CONSTRAINTS,
    "structured_outputs": _USE_OUR_CONSTRAINTS,
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class GenerationRequest(SamplingFields, ConstraintFields):
    model: str | None = None
    stream: bool = False
    user: str | None = None
    priority: Priority = "interactive"
    deadline: float | None = Field(None, gt=0, le=MAX_DEADLINE_S)

    max_tokens: Integer = Field(
        -1, ge=-1, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens", "max_new_tokens")
    )
    n: Integer = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = Field(
        [], validation_alias=AliasChoices("stop", "stopping_strings")
    )
    post_sampling_probs: bool = False
    cache_prompt: bool = True
    suffix_reuse: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, reason in _UNSUPPORTED.items():
            if fields.get(name):
                raise ValueError(f"{name}: {reason}")
        return fields

    def prompts(self, model: ServedModel) -> Sequence[Prompt]:
        raise NotImplementedError

    def logprobs_wanted(self) -> int | None:
        """How many alternatives to report beside each token; None for no probabilities at all."""
        raise NotImplementedError

    def generations(self, model: ServedModel) -> list[Generation]:
        """The `n` choices of the first prompt, then those of the next. Slow: call it off the event loop."""
        prompts = self.prompts(model)
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"n: prompts times choices may be {MAX_CHOICES} at most")
        token_limits = [self._token_limit(len(prompt.tokens), model.route) for prompt in prompts]
        sampling, constraint, top_logprobs = self.sampling(model), self.constraint(model), self.logprobs_wanted()
        first_choices = [
            Generation(
                prompt=tuple(prompt.tokens),
                max_tokens=token_limit,
                sampling=sampling,
                constraint=constraint,
                reasoning=prompt.reasoning,
                stop=tuple(filter(None, self.stop)),
                top_logprobs=top_logprobs and min(top_logprobs, model.card.vocab_size),
                post_sampling_probs=self.post_sampling_probs,
                cache_prompt=self.cache_prompt,
                suffix_reuse=self.suffix_reuse,
            )
            for prompt, token_limit in zip(prompts, token_limits, strict=True)
        ]
        return [first.model_copy(update={"choice": choice}) for first in first_choices for choice in range(self.n)]

    def _token_limit(self, prompt_tokens: int, route: Route) -> int:
        room = route.context_limit - prompt_tokens
        if room < (0 if self.max_tokens == 0 else 1):
            raise prompt_too_long(prompt_tokens, route.context_limit)
        return route.room_after(prompt_tokens) if self.max_tokens < 0 else min(self.max_tokens, room)
