"""Rewrites a chat into one that the model's template takes.

Each rewrite is made in place, and because of what the template can do and not of what this chat holds, so that a
later turn keeps the prefix of an earlier one.
"""

import json
from itertools import groupby, takewhile

from bonsaiq.api.chat.history import merged
from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.api.chat.tools.offer import CALL_END, CALL_START
from bonsaiq.api.http.body import JsonObject

_TOOLS_NOTE = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write:\n"
    f'{CALL_START}\n{{{{"name": "NAME", "arguments": {{{{...}}}}}}}}\n{CALL_END}'
)


def fit_to_template(template: ChatTemplate, messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    if not template.has_tools:
        messages = [_with_calls_as_text(message) for message in messages]
        if tools:
            note = _TOOLS_NOTE.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
            messages.insert(len(_leading_system(messages)), {"role": "system", "content": note})

    leading = _leading_system(messages)
    head = [merged(leading)] if leading else []
    rest = messages[len(leading) :]
    if not template.takes("system", "user"):
        head, rest = [], head + rest
    if not (template.takes("system", "user", "assistant", "system", "user")):
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]

    roles = [message["role"] for message in rest]
    lacks_user = "user" not in roles and not template.takes("system")
    if lacks_user or (roles[:1] == ["assistant"] and not template.takes("assistant", "user")):
        rest.insert(0, {"role": "user", "content": ""})
    if not (template.takes("user", "user") and template.takes("user", "assistant", "assistant", "user")):
        rest = _with_runs_merged(rest)
    return head + rest


def _leading_system(messages: list[JsonObject]) -> list[JsonObject]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _with_runs_merged(messages: list[JsonObject]) -> list[JsonObject]:
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
    return [message for run in runs for message in (run if run[0]["role"] == "tool" else [merged(run)])]


def _with_calls_as_text(message: JsonObject) -> JsonObject:
    """For a template that knows no tools, or none in a syntax of ours. The model is then asked for the JSON one."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if calls := message.get("tool_calls"):
        texts = [f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}" for call in calls]
        return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *texts]))}
    return message
