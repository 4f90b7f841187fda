"""POST /v1/chat/completions"""

from collections.abc import Iterable, Sequence
from itertools import filterfalse, groupby
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from bonsaiq.api.chat.history import past_call
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, Choice, Tool, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import CallDelta
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest, as_typed, one_of
from bonsaiq.api.dialects.openai import OpenAiDialect, OpenAiRequest
from bonsaiq.api.dialects.parts import MixedContent, Parts, only_text
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.generations import TopLogprobs
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Progress


class CalledFunction(Fields):
    name: str
    arguments: Any = None


class CalledCustomTool(Fields):
    name: str
    input: str = ""


class PastCall(Fields):
    id: str | None = None
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError(f"a call needs a `{self.type}`")
        return self

    def for_template(self) -> JsonObject:
        if self.function:
            return past_call(self.id, self.function.name, read_arguments(self.function.arguments))
        assert self.custom
        return past_call(self.id, self.custom.name, {"input": self.custom.input})


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: MixedContent = Parts()
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    refusal: str = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_thought(cls, fields: Any) -> Any:
        """Anthropic's, Mistral's and LangChain's clients send a past thought as a part of the content."""
        match fields:
            case {"audio": audio} if audio:
                raise ValueError("its `audio` cannot be read; only text is supported")
            case {"role": "assistant", "content": list(parts)} if any(map(_is_thought, parts)):
                texts = [part.get(part["type"]) or part.get("text") for part in parts if _is_thought(part)]
                thoughts = [{"type": "text", "text": only_text(text)} for text in texts if text]
                thought = fields.get("reasoning_content") or fields.get("reasoning") or only_text(thoughts) or None
                return fields | {"content": [*filterfalse(_is_thought, parts)], "reasoning_content": thought}
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a message of the {self.role} needs `content`")
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise ValueError("only a message of the assistant can hold calls")
        return self

    def for_template(self, images: SentImages | None, place: str) -> JsonObject:
        fields = self.model_dump(include={"reasoning_content", "name", "tool_call_id"}, exclude_none=True)
        fields["role"] = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        text = self.content.text(images, f"{place}.content", fields["role"])
        fields["content"] = "\n".join(filter(None, [text, self.refusal]))
        if calls := self.tool_calls or (self.function_call and [PastCall(function=self.function_call)]):
            fields["tool_calls"] = [call.for_template() for call in calls]
        return fields


class ChatTool(Fields):
    type: Annotated[str, one_of("function")] = "function"
    function: Tool

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        """Some clients write a tool flat, as Responses does, and some put only its `strict` there."""
        match fields:
            case {"function": dict(function), "strict": strict} if function.get("strict") is None:
                return fields | {"function": function | {"strict": strict}}
            case {"name": _} if fields.get("function") is None:
                return fields | {"function": fields}
        return fields


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS)


class ToolChoice(Fields):
    type: Annotated[str, one_of("auto", "none", "required", "function", "allowed_tools")]
    function: CalledFunction | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(OpenAiRequest, ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed, str | ToolChoice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    modalities: list[Annotated[str, one_of("text")]] = Field([], fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    n_probs: TopLogprobs = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: needs `logprobs` to be true")
        kind = self.tool_choice.type
        if kind in ("function", "allowed_tools") and not getattr(self.tool_choice, kind):
            raise ValueError(f"tool_choice.{kind}: is required")
        return self

    def common_fields(self) -> JsonObject:
        return {"logprobs": True, "top_logprobs": self.top_logprobs or self.n_probs} if self.n_probs else {}

    def history(self, images: SentImages | None) -> list[JsonObject]:
        return [message.for_template(images, f"messages[{place}]") for place, message in enumerate(self.messages)]

    def offer(self) -> ToolOffer:
        tools, parallel = [tool.function for tool in self.tools], self.parallel_tool_calls
        match self.tool_choice:
            case ToolChoice(type="function", function=CalledFunction(name=name)):
                return ToolOffer(tools, "required", name)
            case ToolChoice(type="allowed_tools", allowed_tools=AllowedTools() as allowed):
                names = {tool.function.name for tool in allowed.tools}
                if unknown := names - {tool.name for tool in tools}:
                    raise InvalidRequest(f"tool_choice: it allows {min(unknown)!r}, which `tools` does not hold")
                return ToolOffer(tools, allowed.mode, parallel=parallel, allowed=names)
        return ToolOffer(tools, cast(Choice, self.tool_choice.type), parallel=parallel)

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

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        if self.request.return_progress:
            yield from self._opening(index)
        yield from super().progress_frames(index, progress)

    def empty_choice(self) -> JsonObject:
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
        content = (
            self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*other) for other in logprobs.top]}
            for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True)
        )
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> JsonObject:
        return self.describe_token(token) | {"logprob": logprob}


def _call(parts: Sequence[CallDelta]) -> JsonObject:
    """Successive parts of one call. Only its start has the id and the name, which clients would join otherwise."""
    call, arguments = parts[0].call, "".join(part.arguments for part in parts)
    if not parts[0].is_first:
        return {"function": {"arguments": arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
