"""GLM 4.5 and later. Up to 4.6, each tag of a call stands on a line of its own."""

from bonsaiq.api.chat.tools.syntax import CallSyntax
from bonsaiq.api.chat.tools.tagged import TaggedArguments

CALLS = CallSyntax(
    name="glm",
    tags=("<tool_call>",),
    heads=("@name@",),
    arguments=TaggedArguments(
        key="@nl@<arg_key>@key@</arg_key>@nl@<arg_value>", value_end="</arg_value>", end="@nl@</tool_call>"
    ),
    separator="@nl@<tool_call>",
    bare_leads=("",),
    bare_proofs=("<arg_key>", "\n<arg_key>"),
)
