"""Phi-4-mini, whose template shows the tools inside the system message and drops the calls."""

from bonsaiq.api.chat.tools.syntax import CallSyntax

# What its makers put before the tools, for a chat that has no system message.
SYSTEM_TEXT = "You are a helpful assistant with some tools."

CALLS = CallSyntax(
    name="phi-4-mini",
    tags=("<|tool_call|>",),
    lead="@gap@[@gap@",
    heads=('{"name": "@name@", "arguments": ',),
    separator="}, ",
    closing="}@gap@]<|/tool_call|>",
    bare_leads=("[",),
    taught_by=("]<|/tool|>",),
    preamble="{}",
)
