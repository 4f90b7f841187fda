"""Apertus."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(start="<|inner_prefix|>", end="<|inner_suffix|>")

CALLS = CallSyntax(
    name="apertus",
    tags=("<|tools_prefix|>",),
    lead="[",
    heads=('{"@name@": ',),
    separator="}, ",
    closing="}]<|tools_suffix|>",
    bare_leads=("[",),
)
