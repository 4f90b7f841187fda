"""Presets: a model under another name, with defaults for what a request leaves out."""

from typing import Self, TypeVar

from pydantic import AliasChoices, ConfigDict, Field, ValidationError, model_validator

from bonsaiq.api.http.body import describe
from bonsaiq.api.request.constraints import ConstraintFields
from bonsaiq.api.request.generations import GenerationRequest, SettingFields, ThinkingFields
from bonsaiq.protocol.sampling import Sampling

RequestT = TypeVar("RequestT", bound=GenerationRequest)

_THINKING = {"enable_thinking", "reasoning_effort"}


class Preset(SettingFields, ThinkingFields):
    """Without a `model` it means the only chat model."""

    model_config = ConfigDict(extra="forbid")

    system_prompt: str = Field("", validation_alias=AliasChoices("system", "system_prompt"))

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        """What depends on the model's vocabulary is checked with each request."""
        try:
            Sampling.model_validate(self.plain_settings())
        except ValidationError as error:
            raise ValueError(describe(error)) from None
        return self

    def apply(self, request: RequestT) -> RequestT:
        """A request's own constraint replaces the preset's, and so does its own word on thinking."""
        names = self.model_fields_set - request.model_fields_set
        if request.given_constraints():
            names -= ConstraintFields.model_fields.keys()
        defaults = dict(self)
        if request.model_fields_set & _THINKING:
            names -= _THINKING
            variables = self.chat_template_kwargs
            defaults["chat_template_kwargs"] = {name: variables[name] for name in variables.keys() - _THINKING}
        return request.model_copy(update={name: defaults[name] for name in names & type(request).model_fields.keys()})
