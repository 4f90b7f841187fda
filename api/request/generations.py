"""What every generating request says besides its prompt, and how that becomes one `Generation` for each choice."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation, model_validator

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import MAX_CHOICES, Prompt, raw_prompts
from bonsaiq.api.chat.tools.grammar import CallGrammar
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.api.http.errors import prompt_too_long
from bonsaiq.api.request.constraints import ConstraintFields
from bonsaiq.api.request.sampling import SamplingFields
from bonsaiq.protocol.constraint import ConstraintSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import MAX_STOP_CHARS, MAX_STOPS, MAX_TOP_LOGPROBS, Generation
from bonsaiq.queue.records import Priority
from bonsaiq.queue.routing import Route

MAX_DEADLINE_S = 30 * 24 * 3600

TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_OnePrompt = str | list[int | str] | JsonObject
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]

_USE_OUR_CONSTRAINTS = "send `grammar`, `json_schema` or `regex`"
# Fields of other servers that would change the reply, so that ignoring them would mislead.
_UNSUPPORTED = {
    "echo": "only /v1/completions echoes the prompt",
    "suffix": "only /v1/completions and /api/generate fill in text before a suffix",
    "functions": "send `tools` instead",
    "function_call": "send `tool_choice` instead",
    "web_search_options": "the model cannot search the web",
    "moderation": "there is no model for moderation",
    "adaptive_target": "there is no adaptive-p sampler",
    "n_indent": "only a completion can be ended by its indentation",
    "t_max_predict_ms": "only a completion can be ended by the clock; send `n_predict`, or a `deadline`",
    "audio": "only text is generated",
    "image_data": "only text is read here; images go in a chat's messages",
    "lora": "adapters are not supported",
    "previous_response_id": "only /v1/responses continues a stored response",
    "conversation": "send `previous_response_id` to /v1/responses, or the whole history",
    "background": "send the request to /v1/jobs instead",
    "guided_json": _USE_OUR_CONSTRAINTS,
    "guided_regex": _USE_OUR_CONSTRAINTS,
    "guided_choice": _USE_OUR_CONSTRAINTS,
    "guided_grammar": _USE_OUR_CONSTRAINTS,
    "structured_outputs": _USE_OUR_CONSTRAINTS,
}
_TOKEN_LIMIT_NAMES = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


def _is_off(value: Any) -> bool:
    """What clients send for a feature that they do not use. An empty object turns one on with its defaults."""
    return value <= 0 if isinstance(value, int | float) else value in (None, "", [])


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class ThinkingFields(Fields):
    """For chats. A raw prompt has no thought that the server knows of."""

    # The system message of a chat that opens with none.
    system_prompt: str = ""
    chat_template_kwargs: JsonObject = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    reasoning_budget: Integer = Field(-1, ge=-1, lt=2**31, validation_alias=AliasChoices(*_BUDGET_NAMES))

    @model_validator(mode="after")
    def _check_switch(self) -> Self:
        if not isinstance(self.chat_template_kwargs.get("enable_thinking"), bool | None):
            raise ValueError("chat_template_kwargs.enable_thinking: should be true or false")
        return self


class SettingFields(SamplingFields, ConstraintFields):
    """What a request or a preset may say about any reply."""

    model: str | None = None
    priority: Priority = "interactive"
    deadline: float | None = Field(None, gt=0, le=MAX_DEADLINE_S)
    max_tokens: Integer = Field(-1, ge=-1, validation_alias=AliasChoices(*_TOKEN_LIMIT_NAMES))
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed, str | list[str])] = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences", "stopping_strings")
    )
    stop_token_ids: list[Integer] = Field([], max_length=MAX_STOPS)
    cache_prompt: bool = True
    suffix_reuse: bool = False


@dataclass(frozen=True)
class Plan:
    # The `n` choices of the first prompt, then those of the next.
    generations: list[Generation]
    # How to read the tool calls in their replies, if there may be any.
    calls: CallGrammar | None = None
    # Whether a prompt was shortened to fit.
    truncated: bool = False


class GenerationRequest(SettingFields):
    # The dialect's own fields that cannot be honoured, each with the reason.
    unsupported: ClassVar[Mapping[str, str]] = {}

    stream: bool = False
    # False erases the reply once it is delivered.
    store: bool = True
    user: str | None = None
    n: Integer = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    post_sampling_probs: bool = False
    timings_per_token: bool = False
    return_progress: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, reason in {**_UNSUPPORTED, **cls.unsupported}.items():
            if not _is_off(fields.get(name)) and name not in cls.model_fields:
                raise ValueError(f"{name}: {reason}")
        return fields

    @classmethod
    def parse(cls, fields: JsonObject) -> Self:
        return super().parse(fields).with_common_fields()

    def with_common_fields(self) -> Self:
        given = {name: value for name, value in self.common_fields().items() if value is not None}
        return self.model_copy(update=given)

    def common_fields(self) -> JsonObject:
        """Common fields that this dialect gives in a form of its own."""
        return {}

    @abstractmethod
    def plan(self, model: ServedModel) -> Plan:
        """Templates, tokenises and checks. That is slow, so call it off the event loop."""

    def logprobs_wanted(self) -> int | None:
        """How many alternatives to report beside each token; None for no probabilities at all."""
        return None

    def thinks(self, prompt: Prompt) -> bool:
        """Some models have other sampling defaults for a reply without a thought."""
        return prompt.reasoning is not None and prompt.reasoning.budget != 0

    def check_room(self, model: ServedModel, prompts: Sequence[Prompt]) -> None:
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"n: prompts times choices may be {MAX_CHOICES} at most")
        for prompt in prompts:
            if len(prompt.tokens) + (self.max_tokens != 0) > model.route.context_limit:
                raise prompt_too_long(len(prompt.tokens), model.route.context_limit)

    def generations(
        self, model: ServedModel, prompts: Sequence[Prompt], constraint: ConstraintSource | None, **fields: Any
    ) -> list[Generation]:
        """For prompts that have passed `check_room`. `fields` are further fields of `Generation`."""
        model.check_tokens(self.stop_token_ids, "stop_token_ids")
        sampling, top_logprobs = self.sampling(model, thinks=self.thinks(prompts[0])), self.logprobs_wanted()
        first_choices = [
            Generation(
                prompt=tuple(prompt.tokens),
                tiles=prompt.tiles,
                max_tokens=self._token_limit(len(prompt.tokens), model.route),
                open_ended=not 0 <= self.max_tokens <= model.route.context_limit - len(prompt.tokens),
                sampling=sampling,
                constraint=constraint,
                reasoning=prompt.reasoning,
                answer=prompt.answer,
                stop_tokens=(*self.stop_token_ids, *prompt.stop_tokens),
                stop=tuple(filter(None, self.stop)),
                top_logprobs=top_logprobs and min(top_logprobs, model.card.vocab_size),
                post_sampling_probs=self.post_sampling_probs,
                timed_tokens=self.timings_per_token,
                cache_prompt=self.cache_prompt,
                suffix_reuse=self.suffix_reuse,
                **fields,
            )
            for prompt in prompts
        ]
        return [first.model_copy(update={"choice": choice}) for first in first_choices for choice in range(self.n)]

    def _token_limit(self, prompt_tokens: int, route: Route) -> int:
        if self.max_tokens < 0:
            return route.room_after(prompt_tokens)
        return min(self.max_tokens, route.context_limit - prompt_tokens)


class PromptRequest(GenerationRequest):
    """A request whose client writes the whole prompt."""

    # Checked against the model, in `raw_prompts`.
    prompt: SkipValidation[_OnePrompt | list[_OnePrompt]]
    n_indent: Integer = Field(0, lt=2**31)
    t_max_predict_ms: float = 0

    def thinks(self, prompt: Prompt) -> bool:
        """Nothing tells, and these models think unless they are told not to."""
        return True

    def prompts(self, model: ServedModel) -> list[Prompt]:
        return raw_prompts(model, self.prompt)

    def plan(self, model: ServedModel, **fields: Any) -> Plan:
        prompts = self.prompts(model)
        self.check_room(model, prompts)
        fields |= {"min_indent": max(0, self.n_indent), "time_limit_ms": max(0, self.t_max_predict_ms)}
        generations = self.generations(model, prompts, self.constraint(model), **fields)
        return Plan(generations, truncated=any(prompt.truncated for prompt in prompts))
