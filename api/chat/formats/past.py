"""Writes past calls and their results in the way that a template takes them, so that it drops nothing."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from itertools import takewhile

from bonsaiq.api.chat.formats.probes import CallHabits
from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.api.chat.tools.patterns import NAME, written
from bonsaiq.api.http.body import JsonObject

_TOOLS_NOTE = "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n{example}"


def with_text_for_the_rest(habits: CallHabits, messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    """Tools, calls and results become text, each if the template has no place for it."""

    def as_text(message: JsonObject) -> JsonObject:
        if message["role"] == "tool" and not habits.writes_results:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if not message.get("tool_calls") or habits.writes_calls:
            return message
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        text = _preamble(habits, message["content"]) + habits.syntax.write(calls)
        return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": text}

    messages = [as_text(message) for message in messages]
    if tools and not habits.tools_variable:
        example = habits.syntax.write([("NAME", {"...": "..."})]).replace('{"...": "..."}', "{...}")
        note = _TOOLS_NOTE.format(
            tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools), example=example
        )
        leading = len(list(takewhile(lambda message: message["role"] == "system", messages)))
        messages.insert(leading, {"role": "system", "content": note})
    return messages


def render(template: ChatTemplate, habits: CallHabits, messages: list[JsonObject], variables: JsonObject) -> str:
    """Text that the template would drop beside a call is put in afterwards, where a mark in the call's name shows."""
    if not habits.writes_parallel_calls:
        messages = list(_one_call_each(messages))
    mark = secrets.token_hex(8)
    withheld: list[str] = []

    def fitted(message: JsonObject) -> JsonObject:
        if habits.wants_short_ids and "tool_call_id" in message:
            return message | {"tool_call_id": _short_id(message["tool_call_id"])}
        if not message.get("tool_calls"):
            return message
        calls, content = [_fitted_call(habits, call) for call in message["tool_calls"]], message["content"]
        if content and not habits.writes_text_before_calls:
            calls[0]["function"]["name"] = f"{mark}{len(withheld)}{mark}{calls[0]['function']['name']}"
            withheld.append(content)
            content = ""
        return message | {"tool_calls": calls, "content": content or (None if habits.wants_no_content else "")}

    text = template.render(
        habits.with_tools_placed(variables | {"messages": [fitted(message) for message in messages]})
    )
    if not withheld:
        return text
    first, *rest = re.split(f"{mark}([0-9]+){mark}", text)
    parts = [first]
    for number, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        # A result may repeat the name, and so the mark.
        if withheld[number]:
            before = parts[-1]
            if (start := habits.syntax.start_before(before, len(before))) is None:
                # R1's template writes the tag only before a chat's first call.
                start = len(before.removesuffix(written(habits.syntax.heads[0].partition(NAME)[0])))
            parts[-1] = before[:start] + _preamble(habits, withheld[number]) + before[start:]
            withheld[number] = ""
        parts.append(following)
    return "".join(parts)


def _preamble(habits: CallHabits, content: str) -> str:
    return content and habits.syntax.preamble.format(content)


def _fitted_call(habits: CallHabits, call: JsonObject) -> JsonObject:
    function = dict(call["function"])
    if habits.wants_arguments_as_text:
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function, "id": _short_id(call["id"]) if habits.wants_short_ids else call["id"]}


def _short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters or digits."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:9]


def _one_call_each(messages: list[JsonObject]) -> Iterator[JsonObject]:
    """Calls that were made at once become turns of their own, each before its result."""
    waiting: list[JsonObject] = []
    for message in messages:
        while waiting and (message["role"] != "tool" or message.get("tool_call_id") == waiting[-1]["id"]):
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop()]}
        if calls := message.get("tool_calls"):
            waiting = calls[:0:-1]
        yield message | {"tool_calls": calls[:1]} if calls else message
    yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(waiting))
