"""Llama 3.x, whose call is plain JSON, and the models that were tuned from it to call in other ways."""

from bonsaiq.api.chat.tools.syntax import CallSyntax

# It is cut into JSON's own lexemes, so that an answer in JSON can begin in the same way.
CALLS = CallSyntax(
    name="llama-3",
    tags=("", "<|python_tag|>"),
    lead='{@cut@"name"@cut@: ',
    heads=('"@name@"@cut@, @cut@"parameters"@cut@: ',),
    separator=None,
    closing="}",
    bare_leads=('{@cut@"name"@cut@: ', '{@cut@"type"@cut@: @cut@"function"@cut@, @cut@"name"@cut@: '),
)

FIREFUNCTION_CALLS = CallSyntax(
    name="firefunction",
    tags=("functools[", " functools["),
    heads=('{"name": "@name@", "arguments": ',),
    separator="}, ",
    closing="}]",
    bare_leads=("[",),
    preamble="{}",
)

FUNCTIONARY_3_1_CALLS = CallSyntax(
    name="functionary-3.1",
    tags=("<function=",),
    heads=("@name@>",),
    separator="</function>@gap@<function=",
    closing="</function>",
)

# Every part of a reply names its recipient: `all` for text, or a tool.
FUNCTIONARY_3_2_CALLS = CallSyntax(
    name="functionary-3.2",
    tags=("",),
    lead=">>>",
    heads=("@name@\n",),
    separator="@gap@>>>",
    bare_leads=(">>>",),
    wrappers=(">>>all\n",),
    left_to_model=">>>",
)
