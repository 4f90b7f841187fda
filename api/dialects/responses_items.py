"""The input items and tools of the Responses dialect, as a template reads them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation, model_validator
from pydantic.json_schema import SkipJsonSchema

from bonsaiq.api.chat.history import past_call
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.tools.offer import MAX_TOOLS, Tool, ToolOffer, check_tool_count, read_arguments
from bonsaiq.api.dialects.parts import MixedContent, Parts, Text, tool_note
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.constraints import ResponseFormat
from bonsaiq.api.request.generations import Effort
from bonsaiq.protocol.errors import InvalidRequest

MAX_TOOL_CHANGES = 2048

# Calls and results that are text. Any other `_call` or `_call_output` is a hosted tool's, and is skipped as it is.
_CALLS = ("function_call", "custom_tool_call", "mcp_call", "local_shell_call", "shell_call", "apply_patch_call")
_RESULTS = tuple(f"{kind}_output" for kind in _CALLS)
_TOOL_CHANGES = ("additional_tools", "tool_search_output", "configuration_update")
_OTHERS = ("message", "reasoning", "item_reference", "current_time_reminder")

# A tool's namespace and name.
Origin = tuple[str | None, str]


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


Functions = Annotated[list[Function], Field(max_length=MAX_TOOLS), BeforeValidator(_functions)]


class ToolReference(Fields):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    def origins(self, known: Sequence[Origin]) -> list[Origin]:
        if self.type == "namespace":
            return [origin for origin in known if origin[0] == self.name]
        named = [origin for origin in known if self.type == "function" and origin[1] == self.name]
        # A name alone will do for a tool in a namespace, unless one outside has that name too.
        return [origin for origin in named if origin[0] == self.namespace] or ([] if self.namespace else named)


def _listed(tool: Any) -> Any:
    return [tool]


class ToolEntry(Fields):
    definition: Annotated[Functions, BeforeValidator(_listed, JsonObject)] = Field([])
    reference: ToolReference | None = None


class ToolUpdate(Fields):
    replace: list[ToolEntry] | None = Field(None, max_length=MAX_TOOLS)
    add: list[ToolEntry] = Field([], max_length=MAX_TOOLS)
    remove: list[ToolReference] = Field([], max_length=MAX_TOOLS)

    def size(self) -> int:
        return (self.replace is not None) + len(self.replace or ()) + len(self.add) + len(self.remove)


def _as_update(tools: Any) -> Any:
    return {"add": [{"definition": tool} for tool in tools]} if isinstance(tools, list) else tools


class ReasoningOptions(Fields):
    effort: Effort | None = None


class TextOptions(Fields):
    format: ResponseFormat | None = None


class Item(Fields):
    """One type for every item, so that an error names the field and not each kind of item that it is not."""

    # The item as it came, which is what a stored response keeps.
    sent: SkipJsonSchema[SkipValidation[JsonObject]] = Field({})
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: MixedContent = Parts()
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = Field(None, validation_alias=AliasChoices("arguments", "action", "operation"))
    input: Any = None
    output: MixedContent = Parts()
    status: Any = None
    error: Any = None
    current_time: str = ""
    tools: Annotated[ToolUpdate, BeforeValidator(_as_update, ToolUpdate | list[JsonObject])] = ToolUpdate()
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()

    @model_validator(mode="before")
    @classmethod
    def _choose_type(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type") or ("item_reference" if fields.get("id") and not fields.get("role") else "message")
        if not isinstance(kind, str) or kind in (*_OTHERS, *_CALLS, *_RESULTS, *_TOOL_CHANGES):
            if kind != "configuration_update":
                # These names mean other things, or nothing, in other items.
                return fields | {"type": kind, "sent": fields, "text": None, "reasoning": None}
            return fields | {"type": kind, "sent": fields}
        if not kind.endswith(("_call", "_call_output")):
            raise ValueError(f"items of the type {kind!r:.40} are not supported")
        return {"type": kind, "sent": fields}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a `role`")
        if self.type == "message" and self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a message of the {self.role} needs `content`")
        return self

    def call(self, tools: "Toolbox") -> JsonObject:
        arguments = read_arguments(self.arguments) if self.input is None else {"input": self.input}
        name = tools.flat_name((self.namespace, self.name or self.type.removesuffix("_call")))
        return past_call(self.call_id or self.id, name, arguments)

    def result(self, images: SentImages | None, place: str) -> JsonObject:
        label = f"Error: {self.error or ''}" if self.error or self.status == "failed" else ""
        about = {"tool_call_id": self.call_id or self.id, "name": self.name}
        return {"role": "tool", **about, "content": label + self.output.text(images, f"{place}.output", "tool")}


class Toolbox:
    """The tools of a request, and what its items make of them."""

    def __init__(self, declared: Sequence[Function], items: Sequence[Item]) -> None:
        ToolOffer([tool.model_copy(update={"name": _dotted(tool)}) for tool in declared]).check()
        changes = {place: item.tools for place, item in enumerate(items) if item.type in _TOOL_CHANGES}
        if sum(update.size() for update in changes.values()) > MAX_TOOL_CHANGES:
            raise InvalidRequest(f"input: its items may change the tools {MAX_TOOL_CHANGES} times at most")
        self._tools = {(tool.namespace, tool.name): tool for tool in declared}
        self._offered = set(self._tools)
        self._names = self._flat_names()
        # For each item that changes the tools, by its place: what the model is told there.
        self.notes = {place: "\n".join(self._update(update)) for place, update in changes.items() if update.size()}

    def flat_name(self, origin: Origin) -> str:
        return self._names.get(origin, origin[1])

    def origins(self) -> dict[str, Origin]:
        return {name: origin for origin, name in self._names.items()}

    def tools(self) -> list[Tool]:
        """Those that were taken away too, so that the prompt's start stays as it was."""
        return [Tool.parse(dict(tool) | {"name": self._names[origin]}) for origin, tool in self._tools.items()]

    def offered(self, references: Sequence[ToolReference] | None) -> set[str]:
        origins = self._offered
        if references is not None:
            for reference in references:
                if reference.type == "function" and not reference.origins([*self._tools]):
                    raise InvalidRequest(f"tool_choice: it names {reference.name!r:.140}, which `tools` does not hold")
            origins = origins & {origin for reference in references for origin in reference.origins([*self._tools])}
        return {self._names[origin] for origin in origins}

    def _update(self, update: ToolUpdate) -> Iterator[str]:
        before = set(self._offered)
        if update.replace is not None:
            self._offered.clear()
        for entry in (*(update.replace or ()), *update.add):
            defined = {(tool.namespace, tool.name): tool for tool in entry.definition}
            self._tools |= defined
            check_tool_count(len(self._tools))
            self._offered.update(defined, entry.reference.origins([*self._tools]) if entry.reference else ())
        for reference in update.remove:
            self._offered.difference_update(reference.origins([*self._tools]))
        self._names = self._flat_names()
        for origin in self._tools:
            if (origin in before) != (origin in self._offered):
                yield tool_note(self._names[origin], is_offered=origin in self._offered)

    def _flat_names(self) -> dict[Origin, str]:
        """What the model calls each tool: the name alone, unless two tools share it."""
        counts = Counter(name for _, name in self._tools)
        return {origin: _dotted(tool) if counts[tool.name] > 1 else tool.name for origin, tool in self._tools.items()}


def _dotted(tool: Function) -> str:
    return f"{tool.namespace}.{tool.name}" if tool.namespace else tool.name


def messages_of(items: Sequence[Item], tools: Toolbox, images: SentImages | None) -> list[JsonObject]:
    messages: list[JsonObject] = []

    def assistant(*absent: str) -> JsonObject:
        """A thought, a text and calls, in that order, are one turn."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for place, item in enumerate(items):
        content = item.content.text(images, f"input[{place}].content", item.role or "assistant")
        if item.type == "reasoning":
            assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = content or item.summary
        elif item.type == "message" and item.role == "assistant":
            assistant("content", "tool_calls")["content"] = content
        elif item.type == "message":
            messages.append({"role": "user" if item.role == "user" else "system", "content": content})
        elif item.type == "current_time_reminder":
            messages.append({"role": "system", "content": f"The time is {item.current_time}."})
        elif note := tools.notes.get(place):
            messages.append({"role": "system", "content": note})
        elif item.type in _CALLS:
            assistant().setdefault("tool_calls", []).append(item.call(tools))
        # An MCP call carries its own result.
        if item.type in (*_RESULTS, "mcp_call"):
            messages.append(item.result(images, f"input[{place}]"))
    return messages
