"""The XML calls of Bonsai 2, Qwen3.5 and Qwen3-Coder, and Seed-OSS's variant of them."""

from dataclasses import replace

from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.tools.syntax import CallSyntax
from bonsaiq.api.chat.tools.tagged import TaggedArguments

CALLS = CallSyntax(
    name="qwen-xml",
    tags=("<tool_call>",),
    lead="\n",
    heads=("<function=@name@>",),
    arguments=TaggedArguments(key="\n<parameter=@key@>\n", value_end="\n</parameter>", end="\n</function>"),
    separator="\n</tool_call>@nl@<tool_call>\n",
    closing="\n</tool_call>",
    bare_leads=("",),
    bare_proofs=("\n",),
)

SEED_THOUGHT = ThoughtSyntax(start="<seed:think>", end="</seed:think>")

SEED_CALLS = replace(
    CALLS,
    name="seed-oss",
    tags=("<seed:tool_call>",),
    arguments=TaggedArguments(key="\n<parameter=@key@>", value_end="</parameter>", end="\n</function>"),
    separator="\n</seed:tool_call>@nl@<seed:tool_call>\n",
    closing="\n</seed:tool_call>",
)
