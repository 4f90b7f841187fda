"""Hermes, whose markup Qwen2.5, Qwen3, Granite 4 and many others share. It also serves a template that has none."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(start="<think>", end="</think>", padding="\n")

CALLS = CallSyntax(
    name="hermes",
    tags=("<tool_call>",),
    lead="\n",
    heads=('{"name": "@name@", "arguments": ',),
    separator="}\n</tool_call>@nl@<tool_call>\n",
    closing="}\n</tool_call>",
    bare_leads=("",),
    taught_by=('<tool_call>\n{"name"',),
)
