"""DeepSeek: JSON between tokens up to V3.1, and its own markup language from V3.2 on."""

from dataclasses import replace

from bonsaiq.api.chat.tools.syntax import CallSyntax
from bonsaiq.api.chat.tools.tagged import TaggedArguments

V3_1_CALLS = CallSyntax(
    name="deepseek-v3.1",
    tags=("<｜tool▁calls▁begin｜>",),
    heads=("<｜tool▁call▁begin｜>@name@<｜tool▁sep｜>",),
    separator="<｜tool▁call▁end｜>",
    closing="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    bare_leads=("",),
    preamble="{}",
)

R1_CALLS = replace(
    V3_1_CALLS,
    name="deepseek-r1",
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>@name@\n```json\n",),
    separator="\n```<｜tool▁call▁end｜>@nl@",
    closing="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)


def _dsml(name: str, section: str) -> CallSyntax:
    return CallSyntax(
        name=name,
        tags=(f"<｜DSML｜{section}>",),
        lead="\n",
        heads=('<｜DSML｜invoke name="@name@">',),
        arguments=TaggedArguments(
            key='\n<｜DSML｜parameter name="@key@" string="',
            string_lead='true">',
            json_lead='false">',
            value_end="</｜DSML｜parameter>",
            end="\n</｜DSML｜invoke>",
        ),
        separator="\n",
        closing=f"\n</｜DSML｜{section}>",
        bare_leads=("",),
    )


V3_2_CALLS = _dsml("deepseek-v3.2", "function_calls")
V4_CALLS = _dsml("deepseek-v4", "tool_calls")
