"""POST /v1/messages, Anthropic's dialect."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bonsaiq.api.chat.conversation import past_call
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, Tool, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import Call
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.blocks import Block, Blocks, Change
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest, join_parts
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.request.constraints import ResponseFormat
from bonsaiq.api.request.generations import Effort
from bonsaiq.protocol.events import Done

# Claude Code opens its system prompt with this line, which changes with every request and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {"eos": "end_turn", "word": "stop_sequence", "limit": "max_tokens"}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _result_text(content: Any) -> Any:
    return join_parts(content, is_tool_result=True)


class InputBlock(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Annotated[str, BeforeValidator(_result_text, str | list[JsonObject])] = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in ("text", "thinking", "redacted_thinking", "tool_use", "tool_result"):
            raise ValueError(f"it has the type {self.type!r:.40}, and only text is supported")
        return self


Content = Annotated[list[InputBlock], Field(fail_fast=True), BeforeValidator(_as_blocks, str | list[InputBlock])]


def _text(blocks: Sequence[InputBlock]) -> str:
    texts = (block.text for block in blocks if block.type == "text")
    return "\n".join(
        filter(None, (text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts))
    )


class InputMessage(Fields):
    role: Literal["system", "user", "assistant"]
    content: Content

    def for_template(self) -> Iterator[JsonObject]:
        """Each tool result is a message of its own, ahead of the user's text."""
        results = [block for block in self.content if block.type == "tool_result"]
        yield from ({"role": "tool", "tool_call_id": block.tool_use_id, "content": block.content} for block in results)
        message: JsonObject = {"role": self.role, "content": _text(self.content)}
        if thought := "\n".join(block.thinking for block in self.content if block.type == "thinking"):
            message["reasoning_content"] = thought
        if calls := [block for block in self.content if block.type == "tool_use"]:
            message["tool_calls"] = [past_call(call.id, call.name, read_arguments(call.input)) for call in calls]
        if message["content"] or not results:
            yield message


def _own_tools(tools: Any) -> Any:
    """Tools with a versioned type, such as web search, run on Anthropic's servers or come with no schema."""
    if not isinstance(tools, list):
        return tools
    return [tool for tool in tools if not isinstance(tool, dict) or tool.get("type") in (None, "custom")]


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0, lt=2**31)


class OutputFormat(ResponseFormat):
    # This dialect has no such switch, and its clients expect no keys but their own.
    strict: bool = True


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class MessagesRequest(ConversationRequest):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = Field([])
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), BeforeValidator(_own_tools)] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()
    n: Integer = Field(1, ge=1, le=1)

    def common_fields(self) -> JsonObject:
        return {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "response_format": self.output_config.format or self.output_format,
            "user": self.metadata.user_id,
        }

    def thinks_by_default(self) -> bool | None:
        """Anthropic's models think only when asked to, and its clients take the first block for the answer."""
        return False

    def history(self) -> list[JsonObject]:
        system = [{"role": "system", "content": text}] if (text := _text(self.system)) else []
        return [*system, *(part for message in self.messages for part in message.for_template())]

    def offer(self) -> ToolOffer:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolOffer(self.tools, "required", choice.name)
        mode = "required" if choice.type == "any" else choice.type
        return ToolOffer(self.tools, mode, parallel=not choice.disable_parallel_tool_use)


class Messages(ConversationDialect[MessagesRequest]):
    request_type = MessagesRequest

    def __init__(self, request: MessagesRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._blocks = Blocks()
        self._message = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    @staticmethod
    def error_body(error: ApiError) -> JsonObject:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_frame(self, error: ApiError) -> bytes:
        return sse.frame(self.error_body(error), event="error")

    def keep_alive_frame(self) -> bytes:
        return _event("ping")

    def opening_frames(self) -> Iterable[bytes]:
        usage = {"input_tokens": len(self.generations[0].prompt), "output_tokens": 0}
        empty: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self._message | empty)

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        return map(_change_frame, self._blocks.feed(delta))

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        yield from map(_change_frame, self._blocks.close())
        yield _event("message_delta", delta=self._stop(done), usage=_usage(done))
        yield _event("message_stop")

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        self._blocks.fill(replies[0])
        content = [_block(block) for block in self._blocks.blocks]
        return {**self._message, "content": content, **self._stop(endings[0]), "usage": _usage(endings[0])}

    def _stop(self, done: Done) -> JsonObject:
        reason = "tool_use" if self.ends_with_calls(0, done) else _STOP_REASONS[done.reason]
        return {"stop_reason": reason, "stop_sequence": done.stop_word}


def _event(name: str, **fields: Any) -> bytes:
    return sse.frame({"type": name, **fields}, event=name)


def _block(block: Block) -> JsonObject:
    if isinstance(call := block.kind, Call):
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": read_arguments(block.text)}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _change_frame(change: Change) -> bytes:
    step, block = change
    if step == "start":
        return _event("content_block_start", index=block.index, content_block=_block(block))
    if step == "end":
        return _event("content_block_stop", index=block.index)
    if isinstance(block.kind, Call):
        delta = {"type": "input_json_delta", "partial_json": block.parts[-1]}
    elif block.kind == "thought":
        delta = {"type": "thinking_delta", "thinking": block.parts[-1]}
    else:
        delta = {"type": "text_delta", "text": block.parts[-1]}
    return _event("content_block_delta", index=block.index, delta=delta)


def _usage(done: Done) -> JsonObject:
    return {
        "input_tokens": done.prompt_tokens - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "moved_input_tokens": done.moved_tokens,
        "output_tokens": done.completion_tokens,
    }
