"""Mistral's three generations of calls, and the thought of Magistral and Ministral."""

from dataclasses import replace

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax

THOUGHT = ThoughtSyntax(start="[THINK]", end="[/THINK]", in_content=True)

# Ministral and Devstral.
CALLS = CallSyntax(
    name="mistral",
    tags=("[TOOL_CALLS]",),
    heads=("@name@[ARGS]",),
    separator="[TOOL_CALLS]",
    bare_leads=("",),
    preamble="{}",
)

SMALL_CALLS = replace(CALLS, name="mistral-small", heads=("@name@[CALL_ID]@id@[ARGS]", "@name@[ARGS]"))

NEMO_CALLS = CallSyntax(
    name="mistral-nemo",
    tags=("[TOOL_CALLS]",),
    lead="@gap@[",
    heads=('{"name": "@name@", "arguments": ',),
    trailer=', "id": "@id@"',
    separator="}, ",
    closing="}]",
    bare_leads=("[",),
    preamble="{}",
)
