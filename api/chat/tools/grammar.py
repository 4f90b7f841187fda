"""The constraint on a reply that may call tools: free text until a call opens, and then the tool's schema."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bonsaiq.api.chat.tools.arguments import Arguments, json_arguments, literal, text_without, xml_arguments
from bonsaiq.api.chat.tools.offer import CALL_END, CALL_START, CallSyntax, Tool, ToolOffer
from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema.compile import lark_source, schema_rules
from bonsaiq.grammar.schema.lark import print_pattern
from bonsaiq.grammar.schema.limits import MAX_STEPS, Budget, TooComplex
from bonsaiq.grammar.schema.regex import Regexes
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.protocol.errors import InvalidRequest

# For all tools of a request together. Each has the limit of one schema too.
MAX_TOTAL_STEPS = 2 * MAX_STEPS

# The text before a tool's name, between the name and the arguments, and after them.
FRAMES = {
    CallSyntax.XML: ("\n<function=", ">\n", f"\n{CALL_END}"),
    CallSyntax.JSON: ('\n{"name": "', '", "arguments": ', f"}}\n{CALL_END}"),
}

_NO_PARAMETERS = {"type": "object", "properties": {}}
_DEFINITIONS = ("$defs", "definitions")


@dataclass(frozen=True)
class CallGrammar:
    source: LarkSource
    syntax: CallSyntax
    # By tool name.
    arguments: Mapping[str, Arguments]
    # Whether text may come before the first call. If not, a reply that does not begin with a call has none.
    has_preamble: bool


def call_grammar(
    offer: ToolOffer, syntax: CallSyntax, answer_schema: JsonObject | None, *, strict_answer: bool = False
) -> CallGrammar | None:
    """With `answer_schema`, a reply is either calls or an answer that fits it."""
    if not (tools := offer.callable_tools()):
        return None
    compiler = _Compiler(xml_arguments if syntax is CallSyntax.XML else json_arguments)
    rule_names = {tool.name: f"tool{index}" for index, tool in enumerate(tools)}
    strict_first = sorted(tools, key=lambda tool: not tool.strict)
    arguments = {tool.name: compiler.compile(tool, rule_names[tool.name]) for tool in strict_first}

    before, between, after = FRAMES[syntax]
    calls = (f"{literal(before + name + between)} {rule} {literal(after)}" for name, rule in rule_names.items())
    rules = ["call: " + "\n  | ".join(calls) + "\n", *(compiled.rules for compiled in arguments.values())]
    rules.append(f"NEXT_CALL: /\\n{{0,2}}/ {literal(CALL_START)}\n")
    rules.append("calls: call (NEXT_CALL call)*\n" if offer.parallel and not offer.named else "calls: call\n")

    has_preamble = offer.choice == "auto" and not answer_schema
    if has_preamble:
        regexes = Regexes(Budget())
        text = text_without(regexes, CALL_START)
        rules.append(print_pattern(regexes, regexes.both(text, regexes.negate(regexes.empty)), "answer"))
        rules.append(print_pattern(regexes, regexes.seq(text, regexes.text(CALL_START)), "preamble"))
        start = "answer? | preamble calls"
    elif offer.choice == "auto":
        rules.append(schema_rules(answer_schema, "answer", strict=strict_answer))
        start = f"answer | {literal(CALL_START)} calls"
    else:
        start = f"{literal(CALL_START)} calls"
    return CallGrammar(lark_source(f"start: {start}\n" + "".join(rules), "tools"), syntax, arguments, has_preamble)


class _Compiler:
    def __init__(self, build: Callable[[JsonObject, str, Budget, bool], Arguments]) -> None:
        self._build = build
        self._steps = 0

    def compile(self, tool: Tool, name: str) -> Arguments:
        """A strict tool is enforced whole or refused. Any other is enforced as far as it can be."""
        schema = tool.parameters or _NO_PARAMETERS
        try:
            return self._attempt(schema, name, tool.strict)
        except InvalidRequest as error:
            if tool.strict:
                raise InvalidRequest(f"tools: the strict tool {tool.name}: {error}") from None
        for looser in self._loosened(schema):
            with contextlib.suppress(InvalidRequest):
                return self._attempt(looser, name)
        return self._build({"type": "object"}, name, Budget(), False)

    def _attempt(self, schema: JsonObject, name: str, strict: bool = False) -> Arguments:
        if self._steps > MAX_TOTAL_STEPS:
            raise InvalidRequest(f"the schemas together take more than {MAX_TOTAL_STEPS:,} steps to compile")
        budget = Budget()
        try:
            return self._build(schema, name, budget, strict)
        except (TooComplex, RecursionError) as error:
            raise InvalidRequest(f"its schema is too complex: {error}") from None
        finally:
            self._steps += budget.steps + 100

    def _loosened(self, schema: JsonObject) -> Iterator[JsonObject]:
        """First only the parameters that are at fault lose their finer keywords, and then all do."""
        properties = schema.get("properties")
        if isinstance(properties, dict):
            definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
            kept: JsonObject = {}
            for key, value in properties.items():
                kept[key] = {}
                for candidate in (value, _outline(value)):
                    with contextlib.suppress(InvalidRequest):
                        self._attempt({"properties": {key: candidate}, "required": [key], **definitions}, "trial")
                        kept[key] = candidate
                        break
            yield schema | {"properties": kept}
            yield _outline(schema) | {"properties": kept}
        yield _outline(schema)


def _outline(schema: Any) -> Any:
    """The schema with only the keywords that give a value its shape."""
    if not isinstance(schema, dict):
        return schema
    outline = {key: schema[key] for key in ("type", "enum", "const", "required", "nullable", "$ref") if key in schema}
    for key in ("properties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            outline[key] = {name: _outline(part) for name, part in schema[key].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            outline[key] = _outline(schema[key])
    if isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        outline["anyOf"] = [_outline(branch) for branch in branches]
    return outline
