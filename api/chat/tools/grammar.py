"""The constraint on a reply that may call tools: each call names an offered tool and obeys its schema."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bonsaiq.api.chat.tools.arguments import Arguments
from bonsaiq.api.chat.tools.offer import Tool, ToolOffer
from bonsaiq.api.chat.tools.patterns import NAME, Spelling, fixed_start, marker_as_text
from bonsaiq.api.chat.tools.syntax import CallSyntax
from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema.compile import lark_source, schema_rules
from bonsaiq.grammar.schema.engine import HEADER, TextMatcher
from bonsaiq.grammar.schema.form import Form, Members
from bonsaiq.grammar.schema.limits import Budget
from bonsaiq.grammar.schema.normalise import normalise
from bonsaiq.grammar.schema.tools import ToolCompiler
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.markup import Answer, Marker

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class CallGrammar:
    source: LarkSource
    syntax: CallSyntax
    # By tool name.
    arguments: Mapping[str, Arguments]
    # What shows that the calls have begun.
    starts: tuple[Marker, ...]
    # Whether free text may come before them. The grammar is then of the calls alone.
    text_first: bool
    is_required: bool

    def answer(self, plain: Answer) -> Answer:
        """The markers of an answer that may hold these calls."""
        wrappers = () if self.is_required else plain.wrappers
        return Answer(
            wrappers=wrappers, call_starts=self.starts, text_first=self.text_first, text_is_free=self.text_first
        )


def call_grammar(
    offer: ToolOffer,
    syntax: CallSyntax,
    spelling: Spelling,
    answer_schema: JsonObject | None = None,
    *,
    strict_answer: bool = False,
) -> CallGrammar | None:
    """With `answer_schema`, a reply is either calls or an answer that fits it."""
    if not (tools := offer.callable_tools()):
        return None
    compiler = ToolCompiler()
    rule_names = {tool.name: f"tool{index}" for index, tool in enumerate(tools)}
    arguments = {
        tool.name: _arguments(compiler, tool, rule_names[tool.name], syntax, spelling)
        for tool in sorted(tools, key=lambda tool: not tool.strict)
    }

    text_first = offer.choice == "auto" and not answer_schema
    # Where a call is forced the model writes the tag too, as it should.
    bare_leads = syntax.bare_leads if text_first or "" in syntax.tags else ()
    # A separator may be the beginning of the closing, so its lexeme runs on to the name, where the two must differ.
    shared = "" if syntax.separator is None else syntax.heads[0].partition(NAME)[0]
    openings = dict.fromkeys(text + shared for text in (*(tag + syntax.lead for tag in syntax.tags), *bare_leads))
    heads = [head.removeprefix(shared) for head in syntax.heads]
    calls = (f"{spelling.lark(head, name)} {rule}" for name, rule in rule_names.items() for head in heads)
    more, closing = "", syntax.closing
    if syntax.separator is not None and offer.parallel and not offer.named:
        # Some models write a newline after every call. It must not commit them to another.
        more, closing = f"({spelling.lark(syntax.separator + shared)} call)*", closing + "@nl@"
    rules = [
        f"calls: ({' | '.join(map(spelling.lark, openings))}) call {more} {spelling.lark(closing)}\n",
        "call: (" + "\n  | ".join(calls) + f") ({spelling.lark(syntax.trailer)})?\n",
        *(compiled.rules for compiled in arguments.values()),
    ]
    if offer.choice == "auto" and answer_schema:
        rules += ["start: answer | calls\n", schema_rules(answer_schema, "answer", strict=strict_answer)]
    else:
        rules.append("start: calls\n")

    spelled = lark_source("".join(rules) + spelling.token_rules(as_text=True), "tools")
    source = LarkSource(text=HEADER + "".join(rules) + spelling.token_rules())
    starts = tag_starts(syntax, spelling)
    starts += _fitting(bare_starts(syntax, list(rule_names), spelling), spelled) if bare_leads else []
    return CallGrammar(source, syntax, arguments, tuple(starts), text_first, offer.choice == "required")


def tag_starts(syntax: CallSyntax, spelling: Spelling) -> list[Marker]:
    return [spelling.marker(tag) for tag in syntax.tags if tag]


def bare_starts(syntax: CallSyntax, names: list[str], spelling: Spelling) -> list[Marker]:
    """How a call of one of these tools begins without its tag."""
    head = fixed_start(syntax.heads[0]).rstrip(" ")
    patterns = [lead + head + proof for lead in syntax.bare_leads for proof in syntax.bare_proofs]
    return [spelling.marker(pattern, name) for pattern in patterns for name in names]


def _fitting(starts: list[Marker], grammar: LarkSource) -> list[Marker]:
    """Those that the grammar can go on from: a tool without parameters has no first argument, say."""
    matcher = TextMatcher(grammar.text)

    def fits(marker: Marker) -> bool:
        text = marker_as_text(marker).encode()
        return matcher.first_mismatch(text) in (None, len(text))

    return list(filter(fits, starts))


def _arguments(compiler: ToolCompiler, tool: Tool, name: str, syntax: CallSyntax, spelling: Spelling) -> Arguments:
    def build(schema: JsonObject, budget: Budget) -> Arguments:
        form = normalise(schema, budget, strict=tool.strict)
        return syntax.arguments.compile(form, _objects(form, schema), name, spelling)

    try:
        return compiler.compile(tool.parameters or _NO_PARAMETERS, build, strict=tool.strict)
    except InvalidRequest as error:
        raise InvalidRequest(f"tools: the strict tool {tool.name}: {error}") from None


def _objects(form: Form, schema: JsonObject) -> list[Members]:
    """A tool that lists no properties and asks for no others takes no arguments."""
    objects = [option for option in form.root.options if isinstance(option, Members)]
    if not objects:
        raise InvalidRequest("its schema must describe an object")
    if schema.get("properties") != {} or schema.get("additionalProperties", False) is not False:
        return objects
    if schema.get("patternProperties"):
        return objects

    def declared(option: Members) -> Members:
        members = tuple(member for member in option.members if isinstance(member.key, str) or member.required)
        return replace(option, members=members) if len(members) >= option.low else option

    return [declared(option) for option in objects]
