"""GigaChat 3.1, and 3, whose call is a message of its own."""

from dataclasses import replace

from bonsaiq.api.chat.tools.syntax import CallSyntax

CALLS = CallSyntax(
    name="gigachat-3.1",
    tags=("<|function_call|>",),
    heads=('{"name": "@name@", "arguments": ',),
    separator=None,
    closing="}",
    bare_leads=("",),
)

V3_CALLS = replace(CALLS, name="gigachat-3", tags=("<|message_sep|>\n\nfunction call<|role_sep|>",), lead="\n")
