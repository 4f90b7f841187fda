"""LFM2, which writes a list of Python calls."""

from bonsaiq.api.chat.tools.notations import PythonArguments
from bonsaiq.api.chat.tools.syntax import CallSyntax

CALLS = CallSyntax(
    name="lfm2",
    tags=("<|tool_call_start|>",),
    lead="[",
    heads=("@name@",),
    arguments=PythonArguments(),
    separator=", ",
    closing="]<|tool_call_end|>",
    bare_leads=("[",),
    bare_proofs=("(",),
    taught_by=("<|tool_list_start|>", "List of tools: ["),
)
