"""Granite 3.x, whose templates show the tools and drop the calls."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(
    start="<think>", end="</think>", wrappers=("<response>", "</response>"), asked_by="<response></response>"
)

V3_2_THOUGHT = ThoughtSyntax(
    start="Here is my thought process:", end="Here is my response:", padding="\n", asked_by="'Here is my response:'"
)

CALLS = CallSyntax(
    name="granite-3",
    tags=("<|tool_call|>", "<tool_call>"),
    lead="@gap@[@gap@",
    heads=('{"name": "@name@", "arguments": ',),
    separator="}, ",
    closing="}@gap@]",
    bare_leads=("[",),
    taught_by=("<|start_of_role|>available_tools<|end_of_role|>", "<|start_of_role|>tools<|end_of_role|>"),
)
