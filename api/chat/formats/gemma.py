"""Gemma 4."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.notations import GemmaArguments
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(start="<|channel>thought", end="<channel|>", padding="\n")

CALLS = CallSyntax(
    name="gemma-4",
    tags=("<|tool_call>",),
    heads=("call:@name@",),
    arguments=GemmaArguments(),
    separator="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    bare_leads=("",),
    bare_proofs=("{",),
    preamble="{}",
)
