"""Rewrites the roles of a chat into an order that the model's template takes.

Each rewrite is made in place, and because of what the template can do and not of what this chat holds, so that a
later turn keeps the prefix of an earlier one.
"""

from collections.abc import Iterator
from itertools import groupby, takewhile
from weakref import WeakKeyDictionary

from bonsaiq.api.chat.formats.chat_format import ChatFormat
from bonsaiq.api.chat.history import bind_results, merged, past_call
from bonsaiq.api.chat.tools.offer import Tool
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.errors import InvalidRequest

_probed: WeakKeyDictionary[ChatFormat, dict[str, bool]] = WeakKeyDictionary()


def fit_to_template(chat_format: ChatFormat, messages: list[JsonObject], *, has_tools: bool) -> list[JsonObject]:
    def takes(*shapes: str) -> bool:
        known = _probed.setdefault(chat_format, {})
        known.update({shape: _probe(chat_format, shape.split()) for shape in shapes if shape not in known})
        return all(known[shape] for shape in shapes)

    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    head = [merged(leading)] if leading else []
    rest = messages[len(leading) :]
    if not takes("system user"):
        head, rest = [], head + rest
    if not takes("system user assistant system user", "user assistant system user", "system user system user"):
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]

    roles = [message["role"] for message in rest]
    lacks_user = "user" not in roles and not takes("system")
    if roles[:1] == ["assistant"]:
        # Llama's templates list the tools in the first message, whatever it is.
        uses_tools = has_tools or "tool" in roles
        lacks_user |= not takes("assistant user") or (uses_tools and not takes("call tool assistant user"))
    if lacks_user:
        rest.insert(0, {"role": "user", "content": ""})
    if not takes("user user", "user assistant assistant user"):
        rest = _with_runs_merged(rest)
    if "tool" in roles and not takes("user call tool user"):
        rest = list(_with_results_answered(rest))
    if not takes("user silence user"):
        rest = [message | {"content": " "} if _is_silence(message) else message for message in rest[:-1]] + rest[-1:]
    if head and rest and rest[-1]["role"] != "user" and not takes("system user assistant"):
        return _with_system_in_last_question(head[0], rest)
    return head + rest


def _probe(chat_format: ChatFormat, shape: list[str]) -> bool:
    """Whether the template renders such messages and drops none. Only a leading system message may change its place."""
    words = [f"probe{place}word" for place in range(len(shape))]
    messages: list[JsonObject] = []
    for kind, word in zip(shape, words, strict=True):
        if kind == "call":
            messages.append({"role": "assistant", "content": "", "tool_calls": [past_call(None, "probe", {"n": word})]})
        else:
            messages.append(
                {"role": "assistant", "content": ""} if kind == "silence" else {"role": kind, "content": word}
            )
    tools = [Tool(name="probe").for_template()] if "call" in shape else []
    try:
        fitted = chat_format.fit(bind_results(messages), [], is_open=False)
        prompt = chat_format.render(fitted, tools, {"add_generation_prompt": True}, is_open=False).text
    except InvalidRequest:
        return False
    places = [prompt.find(word) for kind, word in zip(shape, words, strict=True) if kind != "silence"]
    fixed = places[shape[0] == "system" :]
    return min(places) >= 0 and fixed == sorted(fixed)


def _is_silence(message: JsonObject) -> bool:
    return message["role"] == "assistant" and not (message["content"] or message.get("tool_calls"))


def _with_runs_merged(messages: list[JsonObject]) -> list[JsonObject]:
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
    return [message for run in runs for message in (run if run[0]["role"] == "tool" else [merged(run)])]


def _with_results_answered(messages: list[JsonObject]) -> Iterator[JsonObject]:
    """Mistral's templates let the user speak again only once the assistant has answered."""
    for place, message in enumerate(messages):
        if place and messages[place - 1]["role"] == "tool" and message["role"] == "user":
            yield {"role": "assistant", "content": ""}
        yield message


def _with_system_in_last_question(system: JsonObject, messages: list[JsonObject]) -> list[JsonObject]:
    """Mistral Nemo's template puts it there itself, but drops it if any other message follows."""
    last = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=None)
    if last is None:
        return [system | {"role": "user"}, *messages]
    return [*messages[:last], merged([system, messages[last]]), *messages[last + 1 :]]
