"""POST /v1/responses"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import AfterValidator, BeforeValidator, Field

from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, Choice, ToolOffer
from bonsaiq.api.chat.tools.parser import Call
from bonsaiq.api.dialects.base import Delta
from bonsaiq.api.dialects.blocks import Block, Blocks, Change
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest, as_typed, one_of
from bonsaiq.api.dialects.responses_items import (
    Functions,
    Item,
    ReasoningOptions,
    TextOptions,
    Toolbox,
    ToolReference,
    messages_of,
)
from bonsaiq.api.dialects.responses_store import item_id, response_id
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _check_included(name: str) -> str:
    if name == "message.output_text.logprobs":
        raise ValueError(f"{name} is not supported; the chat and completion routes give log-probabilities")
    return name


class ResponsesToolChoice(ToolReference):
    type: Annotated[str, one_of("auto", "none", "required", "function", "allowed_tools")]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference] = Field([], max_length=MAX_TOOLS)


class CacheOptions(Fields):
    prewarm: bool = False


class ResponsesRequest(ConversationRequest):
    unsupported: ClassVar[Mapping[str, str]] = {"prompt": "there are no saved prompts; send `instructions` and `input`"}

    input: Annotated[
        list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_items, str | list[Item])
    ] = Field([])
    previous_response_id: str | None = None
    instructions: str | None = None
    tools: Functions = Field([])
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(as_typed, str | ResponsesToolChoice)] = (
        ResponsesToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    metadata: JsonObject = Field({})
    prompt_cache_options: CacheOptions = CacheOptions()
    n: Integer = Field(1, ge=1, le=1)
    # Log-probabilities are for the chat and completion routes.
    top_logprobs: Integer = Field(0, ge=0, le=0)
    include: list[Annotated[str, AfterValidator(_check_included)]] = Field([], fail_fast=True)

    def common_fields(self) -> JsonObject:
        newest_first: list[Item | ResponsesRequest] = [*reversed(self.input), self]
        return {
            "reasoning_effort": next(filter(None, (source.reasoning.effort for source in newest_first)), None),
            "response_format": next(filter(None, (source.text.format for source in newest_first)), None),
            "max_tokens": 0 if self.prompt_cache_options.prewarm else None,
        }

    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.input)

    def offer(self) -> ToolOffer:
        box, choice = self.toolbox(), self.tool_choice
        if choice.type == "function":
            named = min(box.offered([choice]), default=choice.name)
            return ToolOffer(box.tools(), "required", named, allowed=box.offered(None))
        is_limited = choice.type == "allowed_tools"
        mode = choice.mode if is_limited else cast(Choice, choice.type)
        allowed = box.offered(choice.tools if is_limited else None)
        return ToolOffer(box.tools(), mode, parallel=self.parallel_tool_calls, allowed=allowed)

    def history(self, images: SentImages | None) -> list[JsonObject]:
        if not self.input:
            raise InvalidRequest("input: is required")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*system, *messages_of(self.input, self.toolbox(), images)] or [{"role": "user", "content": ""}]


class Responses(ConversationDialect[ResponsesRequest]):
    request_type = ResponsesRequest

    def __init__(self, request: ResponsesRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._blocks = Blocks()
        self._numbers = itertools.count()
        self._origins = request.toolbox().origins()
        self._done: Done | None = None
        # The response as it was last sent, once it has ended.
        self.finished: JsonObject = {}

    def error_frame(self, error: ApiError) -> bytes:
        """OpenAI's client raises on the first event, which has an `error`. Codex waits for the second."""
        fault = {"code": error.fields["type"], "message": str(error)}
        failed = self._response([]) | {"status": "failed", "error": fault}
        return self._event("error", **fault, error=error.fields) + self._event("response.failed", response=failed)

    def keep_alive_frame(self) -> bytes:
        """An event, since Codex's idle timer sees no comments."""
        return self._event("response.in_progress", response=self._response([]))

    def opening_frames(self) -> Iterable[bytes]:
        yield self._event("response.created", response=self._response([]))
        yield self.keep_alive_frame()

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        for change in self._blocks.feed(delta):
            yield from self._change_frames(change)

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        self._done = done
        for change in self._blocks.close():
            yield from self._change_frames(change)
        response = self._finished(done)
        yield self._event(f"response.{response['status']}", response=response)

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject:
        self._done = endings[0]
        self._blocks.fill(replies[0])
        return self._finished(endings[0])

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return sse.frame({"type": name, "sequence_number": next(self._numbers), **fields}, event=name)

    def _change_frames(self, change: Change) -> Iterator[bytes]:
        step, block = change
        place: JsonObject = {"item_id": self._item_id(block), "output_index": block.index}
        if isinstance(block.kind, Call):
            stem, whole = "response.function_call_arguments", "arguments"
        else:
            stem, whole = ("response.reasoning_text" if block.kind == "thought" else "response.output_text"), "text"
            place["content_index"] = 0
        extra: JsonObject = {"logprobs": []} if block.kind == "text" else {}

        if step == "start":
            item: JsonObject = (
                self._item(block) | {"status": "in_progress"} | ({"content": []} if whole == "text" else {})
            )
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if whole == "text":
                yield self._event("response.content_part.added", **place, part=_part(block))
        elif step == "part":
            yield self._event(f"{stem}.delta", **place, delta=block.parts[-1], **extra)
        else:
            yield self._event(f"{stem}.done", **place, **{whole: block.text}, **extra)
            if whole == "text":
                yield self._event("response.content_part.done", **place, part=_part(block))
            yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _item_id(self, block: Block) -> str:
        prefix = "fc" if isinstance(block.kind, Call) else {"thought": "rs", "text": "msg"}[block.kind]
        return item_id(prefix, self.job_ids[0], block.index)

    def _item(self, block: Block) -> JsonObject:
        is_cut = self._done is not None and self._done.reason == "limit" and block is self._blocks.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if isinstance(call := block.kind, Call):
            namespace, name = self._origins[call.name]
            called = {"type": "function_call", "call_id": call.id, "name": name, "arguments": block.text}
            return item | called | ({"namespace": namespace} if namespace else {})
        if block.kind == "thought":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _response(self, output: list[JsonObject]) -> JsonObject:
        request, choice = self.request, self.request.tool_choice
        return {
            "id": response_id(self.job_ids[0]),
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": "in_progress",
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": request.store,
            "previous_response_id": request.previous_response_id,
            "metadata": request.metadata,
            "instructions": request.instructions,
            "max_output_tokens": self.generations[0].max_tokens,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": choice.model_dump(exclude_unset=True)
            if choice.type in ("function", "allowed_tools")
            else choice.type,
            "tools": [{"type": "function", **tool.model_dump(exclude={"namespace"})} for tool in request.tools],
        }

    def _finished(self, done: Done) -> JsonObject:
        is_cut = done.reason == "limit"
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": done.cached_tokens,
                "cache_write_tokens": self.cache_writes(done),
                "moved_tokens": done.moved_tokens,
            },
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens(0)},
            "total_tokens": done.prompt_tokens + done.completion_tokens,
        }
        self.finished = self._response([self._item(block) for block in self._blocks.blocks]) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage,
        }
        return self.finished


def _part(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
