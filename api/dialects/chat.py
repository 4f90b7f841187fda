"""POST /v1/chat/completions"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from bonsaiq.api.chat.conversation import past_call
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, Tool, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import CallDelta
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest, join_parts
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.generations import TopLogprobs
from bonsaiq.protocol.events import Done


class CalledFunction(Fields):
    name: str
    arguments: Any = None


class PastCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[JsonObject])
    @classmethod
    def _join_parts(cls, content: Any, info: ValidationInfo) -> Any:
        return join_parts(content, is_tool_result=info.data.get("role") == "tool")

    def for_template(self) -> JsonObject:
        fields = self.model_dump(exclude={"tool_calls"}, exclude_none=True)
        if self.role == "developer":
            fields["role"] = "system"
        if self.tool_calls:
            fields["tool_calls"] = [
                past_call(call.id, call.function.name, read_arguments(call.function.arguments))
                for call in self.tool_calls
            ]
        return fields


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Tool


class NamedFunction(Fields):
    name: str


class ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function"]
    function: NamedFunction | None = None


def as_typed(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ChatRequest(OpenAiRequest, ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed, str | ToolChoice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: needs `logprobs` to be true")
        if self.tool_choice.type == "function" and not self.tool_choice.function:
            raise ValueError("tool_choice.function: is required")
        return self

    def history(self) -> list[JsonObject]:
        return [message.for_template() for message in self.messages]

    def offer(self) -> ToolOffer:
        tools, choice = [tool.function for tool in self.tools], self.tool_choice
        if choice.type == "function":
            return ToolOffer(tools, "required", choice.function.name if choice.function else None)
        return ToolOffer(tools, choice.type, parallel=self.parallel_tool_calls)

    def logprobs_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Chat(OpenAiDialect[ChatRequest], ConversationDialect[ChatRequest]):
    request_type = ChatRequest
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._opened: set[int] = set()

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        yield from self._opening(index)
        fields: JsonObject = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.calls:
            fields["tool_calls"] = [{"index": part.call.index, **_call([part])} for part in delta.calls]
        if delta.content or (delta.logprobs and not fields):
            fields["content"] = delta.content
        if fields:
            yield self.chunk(index, {"delta": fields, "logprobs": self._logprobs(delta)})

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        yield from self._opening(index)
        yield from super().done_frames(index, done)

    def last_choice(self, index: int) -> JsonObject:
        return {"delta": {}}

    def whole_choice(self, index: int, reply: Delta) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [_call(list(parts)) for _, parts in groupby(reply.calls, lambda part: part.call)]
        return {"message": message, "logprobs": self._logprobs(reply)}

    def finish_reason(self, index: int, done: Done) -> str:
        return "tool_calls" if self.ends_with_calls(index, done) else super().finish_reason(index, done)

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


def _call(parts: Sequence[CallDelta]) -> JsonObject:
    """Successive parts of one call. Only its start has the id and the name, which clients would join otherwise."""
    call, arguments = parts[0].call, "".join(part.arguments for part in parts)
    if not parts[0].is_first:
        return {"function": {"arguments": arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
