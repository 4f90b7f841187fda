"""Rewrites a chat into one that the model's template takes.

Each rewrite is made in place, and because of what the template can do and not of what this chat holds, so that a
later turn keeps the prefix of an earlier one.
"""

from itertools import groupby, takewhile

from bonsaiq.api.chat.history import merged
from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.api.http.body import JsonObject


def fit_to_template(template: ChatTemplate, messages: list[JsonObject]) -> list[JsonObject]:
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
