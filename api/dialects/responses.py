"""POST /v1/responses. Nothing is stored, so a client sends the whole history each time."""

import itertools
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
from bonsaiq.api.dialects.chat import as_typed
from bonsaiq.api.dialects.conversational import MAX_MESSAGES, ConversationDialect, ConversationRequest, join_parts
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.api.http.errors import ApiError
from bonsaiq.api.request.constraints import ResponseFormat
from bonsaiq.api.request.generations import Effort
from bonsaiq.protocol.events import Done

_Parts = str | list[JsonObject]
Text = Annotated[str, BeforeValidator(join_parts, _Parts)]


def _result_text(output: Any) -> Any:
    return join_parts(output, is_tool_result=True)


class Item(Fields):
    """One type for every item, so that an error names the field and not each kind of item that it is not."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Annotated[str, BeforeValidator(_result_text, _Parts)] = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a `role`")
        if self.type not in ("message", "reasoning") and not self.type.endswith(("_call", "_call_output")):
            raise ValueError(f"items of the type {self.type!r:.40} are not supported; send the whole history")
        return self


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Function(Tool):
    namespace: str | None = None


def _functions(tools: Any) -> Any:
    """Those inside namespaces too. Tools of other types run on OpenAI's servers, or take no JSON."""
    if not isinstance(tools, list):
        return tools
    functions = []
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": name, "tools": list(inside)}:
                functions += [one | {"namespace": name} if isinstance(one, dict) else one for one in _functions(inside)]
            case {"type": str(kind)} if kind != "function":
                pass
            case _:
                functions.append(tool)
    return functions


class ResponsesToolChoice(Fields):
    type: Literal["auto", "none", "required", "function"]
    name: str = ""


class ReasoningOptions(Fields):
    effort: Effort | None = None


class TextOptions(Fields):
    format: ResponseFormat | None = None


class ResponsesRequest(ConversationRequest):
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, str | list[Item]),
    ]
    instructions: str | None = None
    tools: Annotated[list[Function], Field(max_length=MAX_TOOLS), BeforeValidator(_functions)] = Field([])
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(as_typed, str | ResponsesToolChoice)] = (
        ResponsesToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    metadata: JsonObject = Field({})
    n: Integer = Field(1, ge=1, le=1)
    # Log-probabilities are for the chat and completion routes.
    top_logprobs: Integer = Field(0, ge=0, le=0)

    def common_fields(self) -> JsonObject:
        return {"reasoning_effort": self.reasoning.effort, "response_format": self.text.format}

    def flat_names(self) -> dict[tuple[str | None, str], str]:
        """What the model calls each (namespace, name): the name alone, unless two tools share it."""
        names = [tool.name for tool in self.tools]
        return {
            (tool.namespace, tool.name): (
                f"{tool.namespace}.{tool.name}" if tool.namespace and names.count(tool.name) > 1 else tool.name
            )
            for tool in self.tools
        }

    def offer(self) -> ToolOffer:
        names, choice = self.flat_names(), self.tool_choice
        tools = [Tool.parse(dict(tool) | {"name": names[tool.namespace, tool.name]}) for tool in self.tools]
        if choice.type == "function":
            return ToolOffer(tools, "required", choice.name)
        return ToolOffer(tools, choice.type, parallel=self.parallel_tool_calls)

    def history(self) -> list[JsonObject]:
        messages: list[JsonObject] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        names = self.flat_names()

        def assistant(*absent: str) -> JsonObject:
            """A thought, a text and calls, in that order, are one turn."""
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if item.type == "reasoning":
                assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                    item.content or item.summary
                )
            elif item.type == "message" and item.role == "assistant":
                assistant("content", "tool_calls")["content"] = item.content
            elif item.type == "message":
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = read_arguments(item.arguments) if item.input is None else {"input": item.input}
                name = names.get((item.namespace, item.name), item.name)
                assistant().setdefault("tool_calls", []).append(past_call(item.call_id, name, arguments))
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        return messages or [{"role": "user", "content": ""}]


class Responses(ConversationDialect[ResponsesRequest]):
    request_type = ResponsesRequest

    def __init__(self, request: ResponsesRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._id = secrets.token_hex(16)
        self._blocks = Blocks()
        self._numbers = itertools.count()
        self._origins = {flat: origin for origin, flat in request.flat_names().items()}
        self._done: Done | None = None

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
        return f"{prefix}_{self._id}{block.index}"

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
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": "in_progress",
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "metadata": request.metadata,
            "instructions": request.instructions,
            "max_output_tokens": self.generations[0].max_tokens,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": choice.model_dump() if choice.type == "function" else choice.type,
            "tools": [{"type": "function", **tool.model_dump(exclude={"namespace"})} for tool in request.tools],
        }

    def _finished(self, done: Done) -> JsonObject:
        is_cut = done.reason == "limit"
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "moved_tokens": done.moved_tokens},
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens(0)},
            "total_tokens": done.prompt_tokens + done.completion_tokens,
        }
        return self._response([self._item(block) for block in self._blocks.blocks]) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage,
        }


def _part(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
