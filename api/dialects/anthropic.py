"""POST /v1/messages, Anthropic's dialect."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import Call
from bonsaiq.api.dialects.anthropic_blocks import (
    ClientTool,
    Content,
    InputMessage,
    TurnConfig,
    is_server_tool,
    shown_text,
)
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.blocks import Block, Blocks, Change
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.request.constraints import ResponseFormat
from bonsaiq.protocol.events import Done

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


def _own_tools(tools: Any) -> Any:
    return [*filterfalse(is_server_tool, tools)] if isinstance(tools, list) else tools


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0, lt=2**31)


class OutputFormat(ResponseFormat):
    # This dialect has no such switch, and its clients expect no keys but their own.
    strict: bool = True


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class MessagesRequest(ConversationRequest):
    unsupported: ClassVar[Mapping[str, str]] = {
        "compaction": "a conversation cannot be compacted here; ask the model for a summary",
        "container": "no code is run on the server",
        "mcp_servers": "no tools are run on the server; send them as `tools`",
        "thread": "messages are not stored; send the whole history",
    }

    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = Field([])
    tools: Annotated[list[ClientTool], Field(max_length=MAX_TOOLS), BeforeValidator(_own_tools)] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()
    n: Integer = Field(1, ge=1, le=1)

    def common_fields(self) -> JsonObject:
        efforts = (message.output_config.effort for message in reversed(self.messages))
        return {
            # `between_tools` is thinking turned off. Its notes between calls are plain text here.
            "enable_thinking": self.thinking and self.thinking.type in ("enabled", "adaptive"),
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": next(filter(None, efforts), self.output_config.effort),
            "response_format": self.output_config.format or self.output_format,
            "user": self.metadata.user_id,
        }

    def thinks_by_default(self) -> bool | None:
        """Anthropic's models think only when asked to, and its clients take the first block for the answer."""
        return False

    def history(self, images: SentImages | None) -> list[JsonObject]:
        last_user = max((place for place, message in enumerate(self.messages) if message.role == "user"), default=0)
        system = shown_text(self.system, images, "system", "system")
        messages = [{"role": "system", "content": system}] if system else []
        for place, message in enumerate(self.messages):
            if not (message.role == "system" and message.clear_at == "next_user_message" and place < last_user):
                messages += message.for_template(images, f"messages[{place}].content")
        return messages or [{"role": "user", "content": ""}]

    def offer(self) -> ToolOffer:
        tools = [tool.plain() for tool in self.tools]
        ToolOffer(tools).check()
        known = {tool.name: tool for tool in tools}
        allowed = set(known)
        for block in (block for message in self.messages for block in message.content):
            if (change := block.changed_tool()) and (name := change.tool_name()):
                if change.definition:
                    known[name] = change.definition.plain()
                (allowed.add if block.type == "tool_addition" else allowed.discard)(name)

        tools, choice = [*known.values()], self.tool_choice
        if choice.type == "tool":
            return ToolOffer(tools, "required", choice.name, allowed=allowed)
        mode = "required" if choice.type == "any" else choice.type
        return ToolOffer(tools, mode, parallel=not choice.disable_parallel_tool_use, allowed=allowed)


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
        yield _event("message_delta", delta=self._stop(done), usage=self._usage(done))
        yield _event("message_stop")

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        self._blocks.fill(replies[0])
        content = [_block(block) for block in self._blocks.blocks]
        return {**self._message, "content": content, **self._stop(endings[0]), "usage": self._usage(endings[0])}

    def _stop(self, done: Done) -> JsonObject:
        reason = "tool_use" if self.ends_with_calls(0, done) else _STOP_REASONS[done.reason]
        if self.filled_context(done):
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": done.stop_word}

    def _usage(self, done: Done) -> JsonObject:
        return {
            "input_tokens": done.prompt_tokens - done.cached_tokens,
            "cache_read_input_tokens": done.cached_tokens,
            # Clients add this to `input_tokens`, which already counts what is written.
            "cache_creation_input_tokens": 0,
            "moved_input_tokens": done.moved_tokens,
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.thought_tokens(0)},
        }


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
