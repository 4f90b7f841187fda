"""Cohere's Command models."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(
    start="<|START_THINKING|>",
    end="<|END_THINKING|>",
    wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
)

CALLS = CallSyntax(
    name="command-r7b",
    tags=("<|START_ACTION|>",),
    lead="[@gap@",
    heads=('{"tool_call_id": "@id@", "tool_name": "@name@", "parameters": ',),
    separator="},@gap@",
    closing="}@gap@]<|END_ACTION|>",
    preamble="{}",
)

R_PLUS_CALLS = CallSyntax(
    name="command-r-plus",
    tags=("Action:\n```json", "Action: ```json"),
    lead="\n[@gap@",
    heads=('{@gap@"tool_name": "@name@",@gap@"parameters": ',),
    separator="@gap@},@gap@",
    closing="@gap@}@gap@]@gap@```",
)
