"""The messages and tools of Anthropic's dialect, as a template reads them."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SkipValidation, model_validator
from pydantic.json_schema import SkipJsonSchema

from bonsaiq.api.chat.history import past_call
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.tools.offer import Tool, read_arguments
from bonsaiq.api.dialects.parts import MixedContent, Parts, join_pieces, read_part, tool_note
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.generations import Effort

# Claude Code opens its system prompt with this line, which changes with every request and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_ASSISTANTS_BLOCKS = ("thinking", "redacted_thinking", "tool_use")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


def is_server_tool(tool: Any) -> bool:
    """Tools with a versioned type, such as web search, run on Anthropic's servers or come with no schema."""
    return isinstance(tool, dict) and tool.get("type") not in (None, "custom")


class ClientTool(Tool):
    input_examples: list[JsonObject] = Field([], fail_fast=True)

    def plain(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        return Tool(name=self.name, description=description, parameters=self.parameters, strict=self.strict)


class ChangedTool(Fields):
    """By name or by definition. It has neither where it is a server's tool, which the model is never offered."""

    name: str | None = None
    definition: ClientTool | None = None

    @model_validator(mode="before")
    @classmethod
    def _skip_server_tools(cls, fields: Any) -> Any:
        match fields:
            case {"type": "tool_definition", "definition": definition} if not is_server_tool(definition):
                return {"definition": definition}
            case {"type": "tool_reference", "name": name}:
                return {"name": name}
            case {"type": "mcp_tool_reference" | "mcp_toolset_reference"} | {"definition": _}:
                return {}
        raise ValueError("should be a tool_reference with a `name`, or a tool_definition with a `definition`")

    def tool_name(self) -> str | None:
        return self.definition.name if self.definition else self.name


class InputBlock(Fields):
    """One type for every block, so that an error names the field and not each kind of block that it is not."""

    type: str
    text: str = ""
    # All that a block of the type "text" shows, whatever type it came with.
    shown: SkipJsonSchema[SkipValidation[Parts]] = Parts()
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: MixedContent = Parts()
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"
    tool: ChangedTool | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_as_text(cls, fields: Any) -> Any:
        match fields:
            case {"type": str(kind)} if kind not in ("tool_result", *_ASSISTANTS_BLOCKS, *_TOOL_CHANGES):
                return {"type": "text", "shown": Parts(tuple(read_part(fields)))}
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in _TOOL_CHANGES and self.tool is None:
            raise ValueError(f"a {self.type} needs a `tool`")
        return self

    def changed_tool(self) -> ChangedTool | None:
        return self.tool if self.type in _TOOL_CHANGES else None

    def shown_pieces(self, images: SentImages | None, place: str, role: str) -> list[str]:
        if (tool := self.changed_tool()) and (name := tool.tool_name()):
            return [tool_note(name, is_offered=self.type == "tool_addition")]
        texts = self.shown.texts(images, place, role) if self.type == "text" else []
        if texts and texts[0].startswith(_BILLING_LINE):
            texts[0] = texts[0].partition("\n")[2]
        return texts if any(texts) else []

    def result(self, images: SentImages | None, place: str) -> JsonObject:
        """No template has a place for a result's state but its text."""
        state = "failed" if self.is_error else self.status
        label = {"failed": "Error: ", "running": "Still running: ", "completed": ""}[state]
        text = self.content.text(images, f"{place}.content", "tool")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": label + text}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[list[InputBlock], Field(fail_fast=True), BeforeValidator(_as_blocks, str | list[InputBlock])]


def shown_text(blocks: Sequence[InputBlock], images: SentImages | None, place: str, role: str) -> str:
    shown = (block.shown_pieces(images, f"{place}[{index}]", role) for index, block in enumerate(blocks))
    return join_pieces([text for texts in shown for text in texts])


class TurnConfig(Fields):
    effort: Effort | None = None


class InputMessage(Fields):
    role: Literal["system", "user", "assistant"]
    content: Content = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "content" not in self.model_fields_set and not (self.role == "system" and self.output_config.effort):
            raise ValueError(f"a message of the {self.role} needs `content`")
        for block in self.content:
            if block.type in _ASSISTANTS_BLOCKS and self.role != "assistant":
                raise ValueError(f"a {block.type} block belongs in a message of the assistant")
        return self

    def for_template(self, images: SentImages | None, place: str) -> Iterator[JsonObject]:
        """Each tool result is a message of its own, ahead of the user's text."""
        blocks = enumerate(self.content)
        results = [block.result(images, f"{place}[{index}]") for index, block in blocks if block.type == "tool_result"]
        yield from results
        message: JsonObject = {"role": self.role, "content": shown_text(self.content, images, place, self.role)}
        if thought := "\n".join(block.thinking for block in self.content if block.type == "thinking"):
            message["reasoning_content"] = thought
        if calls := [block for block in self.content if block.type == "tool_use"]:
            message["tool_calls"] = [past_call(call.id, call.name, read_arguments(call.input)) for call in calls]
        if message["content"] or thought or calls or not (results or self.role == "system"):
            yield message
