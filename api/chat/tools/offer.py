"""The tools that a request offers, whatever its dialect."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, AliasChoices, Field

from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.protocol.errors import InvalidRequest

MAX_TOOLS = 512

Choice = Literal["auto", "none", "required"]


def _check_name(name: str) -> str:
    if not (0 < len(name) <= 128 and name.isprintable()) or set(name) & set(' <>"\\'):
        raise ValueError('should have 1 to 128 characters, and no space, <, >, " or \\')
    return name


class Tool(Fields):
    name: Annotated[str, AfterValidator(_check_name)]
    description: str | None = None
    parameters: JsonObject | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    def for_template(self) -> JsonObject:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


@dataclass(frozen=True)
class ToolOffer:
    tools: Sequence[Tool] = ()
    choice: Choice = "auto"
    # The one tool that must be called, once.
    named: str | None = None
    parallel: bool = True
    # If only some may be called. The others stay in the prompt, so that its cache holds.
    allowed: Collection[str] | None = None

    def check(self) -> None:
        names = [tool.name for tool in self.tools]
        check_tool_count(len(names))
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InvalidRequest(f"tools: two of them are called {repeated}")

    def callable_tools(self) -> list[Tool]:
        self.check()
        tools = [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]
        tools = [tool for tool in tools if self.choice != "none" and self.named in (None, tool.name)]
        if self.choice == "required" and not tools:
            missing = "a tool" if self.named is None else f"{self.named!r:.140}"
            raise InvalidRequest(f"tool_choice: it asks for {missing}, which is not among the tools on offer")
        return tools


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise InvalidRequest(f"tools: a request may offer {MAX_TOOLS} at most")


def read_arguments(arguments: Any) -> JsonObject:
    """The object in a call's JSON text. A call that was cut off keeps what it had; a broken one has no arguments."""
    if isinstance(arguments, str):
        try:
            arguments = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
        except ValueError:
            return {}
    return arguments if isinstance(arguments, dict) else {}
