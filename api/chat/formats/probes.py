"""Learns a template's markup and habits by rendering small chats through it. Its source is never searched."""

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from bonsaiq.api.chat.formats import phi
from bonsaiq.api.chat.formats.known import CALL_SYNTAXES, FALLBACK_CALLS, THOUGHT_SYNTAXES
from bonsaiq.api.chat.formats.thought import ThoughtSyntax
from bonsaiq.api.chat.history import past_call
from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.api.chat.tools.grammar import call_grammar
from bonsaiq.api.chat.tools.offer import Tool, ToolOffer, read_arguments
from bonsaiq.api.chat.tools.parser import CallParser
from bonsaiq.api.chat.tools.patterns import Spelling
from bonsaiq.api.chat.tools.syntax import CallSyntax
from bonsaiq.api.chat.tools.tagged import TaggedArguments
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.errors import InvalidRequest

_QUESTION, _TEXT, _THOUGHT, _RESULT, _PURPOSE = (f"probe{word}" for word in ("ask", "text", "muse", "found", "purpose"))
_ARGUMENTS = {"city": 'pro"be', "days": 3}
_PROPERTIES = {"city": {"type": "string", "description": "?"}, "days": {"type": "integer", "description": "?"}}
_TOOL = Tool(name="probe_tool", description=_PURPOSE, parameters={"type": "object", "properties": _PROPERTIES})
_USER = {"role": "user", "content": _QUESTION}
_SHORT_ID, _OTHER_IDS = "probe1234", ("call_probe_0123456789", "c0")


@dataclass(frozen=True)
class CallHabits:
    syntax: CallSyntax = FALLBACK_CALLS
    # Whether the syntax is the model's own.
    is_native: bool = False
    # The variable through which it shows the tools, if it does.
    tools_variable: str | None = None
    # Whether it reads them from a field of the system message instead, as text.
    tools_in_system: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    wants_arguments_as_text: bool = False
    wants_short_ids: bool = False
    wants_no_content: bool = False
    writes_parallel_calls: bool = True
    writes_text_before_calls: bool = True

    def variables(self, tools: list[JsonObject]) -> JsonObject:
        if not (tools and self.tools_variable):
            return {}
        return {self.tools_variable: tools if self.tools_variable == "tools" else json.dumps(tools, indent=4)}

    def with_tools_placed(self, variables: JsonObject) -> JsonObject:
        """`variables` are all that the template gets, with the messages."""
        if not (self.tools_in_system and variables.get("tools")):
            return variables
        messages = list(variables["messages"])
        has_system = bool(messages) and messages[0]["role"] == "system"
        system = messages.pop(0) if has_system else {"role": "system", "content": phi.SYSTEM_TEXT}
        listed = json.dumps([tool["function"] for tool in variables["tools"]], ensure_ascii=False)
        return variables | {"messages": [system | {"tools": listed}, *messages]}


@dataclass(frozen=True)
class ThoughtHabits:
    syntax: ThoughtSyntax
    # The field of a message that it reads a past thought from.
    field: str | None = None
    # Whether it puts the tags into past turns.
    writes_tags: bool = False
    # White space that it writes between the turn's header and the start.
    lead: str = ""
    # The end of a prompt in which it has opened the thought.
    opened: str | None = None


def _render(template: ChatTemplate, messages: list[JsonObject], /, **variables: Any) -> str:
    try:
        return template.render({"messages": [_USER, *messages], "add_generation_prompt": False, **variables})
    except InvalidRequest:
        return ""


def _calling(
    habits: CallHabits, text: str = "", *, count: int = 1, call_id: str = _SHORT_ID, arguments: JsonObject = _ARGUMENTS
) -> JsonObject:
    calls = [past_call(f"{call_id[:-1]}{number}", _TOOL.name, arguments) for number in range(count)]
    for call in calls if habits.wants_arguments_as_text else ():
        call["function"]["arguments"] = json.dumps(arguments)
    return {"role": "assistant", "content": text or (None if habits.wants_no_content else ""), "tool_calls": calls}


def _calls_in(text: str, syntax: CallSyntax) -> tuple[int, int]:
    """Where the probe's calls begin in this syntax, and how many there are."""
    for head in syntax.head_regex([_TOOL.name]).finditer(text):
        start = syntax.start_before(text, head.start() + head[0].index(_TOOL.name))
        if start is not None and (grammar := call_grammar(ToolOffer([_TOOL]), syntax, Spelling({}))):
            calls = CallParser(grammar).feed(text[start:])
            if calls and read_arguments(calls[0].arguments) == _ARGUMENTS:
                return start, sum(read_arguments(call.arguments) == _ARGUMENTS for call in calls)
    return -1, 0


def probe_calls(template: ChatTemplate) -> CallHabits:
    def render(habits: CallHabits, *messages: JsonObject) -> str:
        variables = {"messages": [_USER, *messages], **habits.variables([_TOOL.for_template()])}
        return _render(template, [], **habits.with_tools_placed(variables))

    showing = [CallHabits(tools_variable=name) for name in ("tools", "functions")]
    showing.append(CallHabits(tools_variable="tools", tools_in_system=True))
    habits = next((habits for habits in showing if _PURPOSE in render(habits)), CallHabits())
    writers = (
        replace(trial, syntax=syntax, writes_calls=True)
        for no_content, as_text in product((False, True), repeat=2)
        for trial in [replace(habits, wants_no_content=no_content, wants_arguments_as_text=as_text)]
        for text in [render(habits, _calling(trial))]
        for syntax in CALL_SYNTAXES
        if _calls_in(text, syntax)[1]
    )
    prompt = render(habits) if habits.tools_variable else ""
    teachers = (replace(habits, syntax=one) for one in CALL_SYNTAXES if any(sign in prompt for sign in one.taught_by))
    if (found := next(writers, None) or next(teachers, None)) is None:
        # It is not shown the tools, since it might teach a syntax that the grammar would then forbid.
        return CallHabits()

    said = _calling(found) if found.writes_calls else {"role": "assistant", "content": _TEXT}
    result = {"role": "tool", "content": _RESULT, "name": _TOOL.name, "tool_call_id": f"{_SHORT_ID[:-1]}0"}
    found = replace(found, is_native=True, writes_results=_RESULT in render(found, said, result))
    if not found.writes_calls:
        return found
    with_text, with_none = render(found, _calling(found, _TEXT)), render(found, said | {"content": None})
    is_none_neater = 0 < len(with_none) < len(render(found, said)) and bool(_calls_in(with_none, found.syntax)[1])
    if isinstance(tagged := found.syntax.arguments, TaggedArguments):
        nested = render(found, _calling(found, arguments={"list": [_TEXT], "object": {"key": _TEXT}}))
        found = replace(found, syntax=replace(found.syntax, arguments=replace(tagged, python=repr(_TEXT) in nested)))
    return replace(
        found,
        wants_short_ids=not all(render(found, _calling(found, call_id=other)) for other in _OTHER_IDS),
        wants_no_content=found.wants_no_content or is_none_neater,
        writes_parallel_calls=_calls_in(render(found, _calling(found, count=2)), found.syntax)[1] == 2,
        # Text that comes out as a thought does not count.
        writes_text_before_calls=0 <= with_text.find(_TEXT) < _calls_in(with_text, found.syntax)[0]
        and not any(thought.start + _TEXT in with_text for thought in THOUGHT_SYNTAXES)
        # DeepSeek V3's writes only the text beside a chat's first call.
        and (not found.writes_results or _TEXT in render(found, said, result, _calling(found, _TEXT))),
    )


def probe_thoughts(template: ChatTemplate, calls: CallHabits) -> ThoughtHabits | None:
    """None if the template shows no sign of a thought. The model may still have the tokens for one."""
    answer = {"role": "assistant", "content": _TEXT}
    turns = [answer, _calling(calls)] if calls.writes_calls else [answer]
    fields = {
        field: [_render(template, [turn | {field: _THOUGHT}]) for turn in turns]
        for field in ("reasoning_content", "thinking", "reasoning")
    }
    field = next((name for name, texts in fields.items() if any(_THOUGHT in text for text in texts)), None)
    pasts = fields[field or "reasoning_content"]
    prompt, *others = (
        _render(template, [], add_generation_prompt=True, **switch)
        for switch in ({}, {"enable_thinking": False}, {"thinking": True})
    )
    shown = "".join([prompt, *others, *pasts])

    def is_known(syntax: ThoughtSyntax) -> bool:
        if syntax.asked_by:
            return syntax.asked_by in shown
        stripped = _render(template, [answer | {"content": syntax.start + _THOUGHT + syntax.end + _TEXT}, _USER])
        return syntax.start in shown or syntax.end in shown or (_TEXT in stripped and _THOUGHT not in stripped)

    if (syntax := next(filter(is_known, THOUGHT_SYNTAXES), None)) is None:
        return None
    _, start, rest = prompt.rpartition(_QUESTION)[2].rpartition(syntax.start)
    lead = next((past[len(prompt) :].partition(syntax.start)[0] for past in pasts if past.startswith(prompt)), "")
    return ThoughtHabits(
        syntax,
        field,
        writes_tags=any(syntax.start in past.rpartition(_QUESTION)[2] for past in pasts),
        lead=lead if lead.isspace() else "",
        opened=start + rest if start and syntax.end not in rest else None,
    )


def ends_turn_with(template: ChatTemplate, text: str) -> bool:
    return _TEXT + text in _render(template, [{"role": "assistant", "content": _TEXT}])
