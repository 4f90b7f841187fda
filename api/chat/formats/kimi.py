"""Kimi K2."""

from bonsaiq.api.chat.tools.syntax import CallSyntax

CALLS = CallSyntax(
    name="kimi-k2",
    tags=("<|tool_calls_section_begin|>",),
    heads=("<|tool_call_begin|>functions.@name@:@id@<|tool_call_argument_begin|>",),
    separator="<|tool_call_end|>",
    closing="<|tool_call_end|><|tool_calls_section_end|>",
    bare_leads=("",),
)
