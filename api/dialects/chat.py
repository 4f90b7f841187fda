"""POST /v1/chat/completions"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from bonsaiq.api.body import Fields, Integer, JsonObject
from bonsaiq.api.conversation import Conversation, chat_prompt
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.model import ServedModel
from bonsaiq.api.prompt import Prompt
from bonsaiq.api.reasoning import ReasoningSplitter
from bonsaiq.api.request import TopLogprobs
from bonsaiq.protocol.events import Done, Tokens

MAX_MESSAGES = 16384


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"part {index} has the type {kind!r:.40}, and only text is supported")
            case _:
                raise ValueError(f'part {index} should be {{"type": "text", "text": "..."}}')
    return "\n".join(texts)


def _decode_arguments(arguments: Any) -> Any:
    """They travel as JSON text, and templates walk them as an object."""
    try:
        return pydantic_core.from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        raise ValueError("should hold a JSON object") from None


class CalledFunction(Fields):
    name: str
    arguments: Annotated[JsonObject, BeforeValidator(_decode_arguments)] = Field({})


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self) -> JsonObject:
        fields = {name: value for name, value in self.model_dump(exclude_none=True).items() if value != []}
        return fields | {"role": "system"} if self.role == "developer" else fields


class ChatRequest(OpenAiRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[JsonObject] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    chat_template_kwargs: JsonObject = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    reasoning_budget: Integer = -1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise ValueError('tools: tool calls are not supported; leave `tools` out, or set `tool_choice` to "none"')
        if self.reasoning_budget != -1:
            raise ValueError('reasoning_budget: is not supported; `reasoning_effort` "none" turns thinking off')
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: needs `logprobs` to be true")
        if not isinstance(self.chat_template_kwargs.get("enable_thinking"), bool | None):
            raise ValueError("chat_template_kwargs.enable_thinking: should be true or false")
        return self

    def prompts(self, model: ServedModel) -> list[Prompt]:
        settings = [("enable_thinking", self.enable_thinking), ("reasoning_effort", self.reasoning_effort)]
        variables = {
            name: value for name, value in [*settings, *self.chat_template_kwargs.items()] if value is not None
        }
        messages = [message.for_template() for message in self.messages]
        return [chat_prompt(model, Conversation(messages, self.tools or None, variables))]

    def logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Chat(OpenAiDialect[ChatRequest]):
    request_type = ChatRequest
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._splitters = {
            index: ReasoningSplitter(job.reasoning, model.tokenizer)
            for index, job in enumerate(self.generations)
            if job.reasoning and request.reasoning_format != "none"
        }
        self._opened: set[int] = set()

    def read(self, index: int, event: Tokens) -> Delta:
        delta = super().read(index, event)
        if splitter := self._splitters.get(index):
            delta.reasoning, delta.content = splitter.feed(event.tokens, event.text)
        return delta

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        yield from self._opening(index)
        texts = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.content or (delta.logprobs and not texts):
            texts["content"] = delta.content
        if texts:
            yield self.chunk(index, {"delta": texts, "logprobs": self._logprobs(delta)})

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        yield from self._opening(index)
        yield from super().done_frames(index, done)

    def last_choice(self, index: int) -> JsonObject:
        return {"delta": {}}

    def whole_choice(self, index: int, reply: Delta) -> JsonObject:
        message = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        return {"message": message, "logprobs": self._logprobs(reply)}

    def _opening(self, index: int) -> Iterable[bytes]:
        """The role waits for the first token, since benchmarks time the first chunk."""
        if index not in self._opened:
            self._opened.add(index)
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _logprobs(self, delta: Delta) -> JsonObject | None:
        if not self.request.logprobs:
            return None
        content = [
            self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*other) for other in logprobs.top]}
            for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> JsonObject:
        return self.describe_token(token) | {"logprob": logprob}
