"""Binds tool results to their calls.

Clients pair the two by id, in any order. Most templates print no id, so the model pairs them by position.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bonsaiq.api.http.body import JsonObject

NO_RESULT = "[This call returned no result.]"
_LABEL_CHARS = 200


def past_call(call_id: str | None, name: str, arguments: JsonObject) -> JsonObject:
    """An entry of a message's `tool_calls`."""
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def merged(messages: Sequence[JsonObject]) -> JsonObject:
    """Messages of one role as one."""
    message = messages[-1] | {"content": ""}
    for part in ("content", "reasoning_content"):
        if text := "\n\n".join(filter(None, (one.get(part) for one in messages))):
            message[part] = text
    calls = [call for one in messages for call in one.get("tool_calls", ())]
    return message | ({"tool_calls": calls} if calls else {})


@dataclass
class _Call:
    id: str
    function: JsonObject
    outputs: list[str] = field(default_factory=list)

    def result(self) -> JsonObject:
        about = {"tool_call_id": self.id, "name": self.function["name"]}
        return {"role": "tool", **about, "content": "\n".join(self.outputs or [NO_RESULT])}


def bind_results(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """A message with calls is followed by one result for each, in their order, unless it ends the chat."""
    bound: list[JsonObject] = []
    # The calls of earlier turns, by id, in a few words.
    earlier: dict[str, str] = {}
    for said, heard in _turns(messages):
        first = next((place for place, message in enumerate(said) if message.get("tool_calls")), len(said))
        bound += said[:first]
        calls = [_Call(call["id"], call["function"]) for one in said[first:] for call in one.get("tool_calls", ())]
        rest = _bind(calls, heard, earlier)
        for call in calls:
            # Some templates look a call up by its id, and some clients give none, or begin at call_0 in each turn.
            label = json.dumps(call.function, ensure_ascii=False)[:_LABEL_CHARS]
            sent_id, number = call.id, 0
            while not call.id or call.id in earlier:
                call.id, number = f"call_{len(earlier)}_{number}", number + 1
            earlier |= dict.fromkeys(filter(None, (sent_id, call.id)), label)
        if calls:
            entries = [past_call(call.id, **call.function) for call in calls]
            bound.append(merged(said[first:]) | {"tool_calls": entries})
            bound += [call.result() for call in calls if heard]
        bound += rest
    return bound


def _turns(messages: Sequence[JsonObject]) -> Iterator[tuple[list[JsonObject], list[JsonObject]]]:
    """What the assistant said at a stretch, and all that it heard before it spoke again."""
    said: list[JsonObject] = []
    heard: list[JsonObject] = []
    for message in messages:
        if message["role"] == "assistant" and heard:
            yield said, heard
            said, heard = [], []
        (said if message["role"] == "assistant" else heard).append(message)
    yield said, heard


def _bind(calls: list[_Call], heard: list[JsonObject], earlier: dict[str, str]) -> list[JsonObject]:
    """Gives each result to its call: by id, else by the tool's name, else in order. Returns the other messages."""
    by_id: dict[str, deque[_Call]] = {}
    by_name: dict[str, deque[_Call]] = {}
    for call in calls:
        by_id.setdefault(call.id, deque()).append(call)
        by_name.setdefault(call.function["name"], deque()).append(call)
    by_id.pop("", None)

    unbound = []
    for message in heard:
        if message["role"] == "tool" and (same := by_id.get(message.get("tool_call_id", ""))):
            # The last call of an id also takes any further results for it.
            (same.popleft() if len(same) > 1 else same[0]).outputs.append(message["content"])
        else:
            unbound.append(message)

    rest, in_order = [], deque(calls)
    for message in unbound:
        label = earlier.get(message.get("tool_call_id", ""))
        waiting = by_name.get(message.get("name", ""), in_order)
        while waiting and waiting[0].outputs:
            waiting.popleft()
        if message["role"] != "tool":
            rest.append(message)
        elif waiting and not label:
            waiting[0].outputs.append(message["content"])
        else:
            rest.append(_stray(message["content"], label))
    return rest


def _stray(output: str, label: str | None) -> JsonObject:
    """A result whose call is long past, or was trimmed away. Templates refuse that, or give it to the wrong call."""
    head = f"The result of the earlier call {label}:\n" if label else ""
    return {"role": "user", "content": f"{head}<tool_response>\n{output}\n</tool_response>"}
