"""Apriel, whose thought is marked in plain words."""

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(
    start="Here are my reasoning steps:", end="[BEGIN FINAL RESPONSE]", padding="\n", wrappers=("[END FINAL RESPONSE]",)
)

CALLS = CallSyntax(
    name="apriel",
    # The prompt of 1.5 names both.
    tags=("<tool_calls>", "<tool_call>"),
    lead="[",
    heads=('{"name": "@name@", "arguments": ',),
    separator="}, ",
    closing="}]</tool_calls>",
    bare_leads=("[",),
)
