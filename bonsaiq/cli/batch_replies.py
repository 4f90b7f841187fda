"""Whether a reply that came with a 200 is whole. Prose may stop at its limit; JSON, a grammar or a call may not."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

_LIMITS = ("length", "limit", "max_tokens", "model_context_window_exceeded", "incomplete")


@dataclass(frozen=True, slots=True)
class Expected:
    """What a request asked its reply to be."""

    form: Literal["prose", "JSON", "grammar", "tool call"] = "prose"
    # A stop string can cut JSON short, and the reply then says only that it stopped.
    has_stops: bool = False


@dataclass(frozen=True)
class _Choice:
    text: str
    has_call: bool
    ending: str | None


def expected_of(body: dict[str, Any]) -> Expected:
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [_field(body.get(name), "format") for name in ("text", "output_config")]
    choice = body.get("tool_choice")
    if (_field(choice, "type") or choice) in ("required", "any", "function", "tool"):
        return Expected("tool call")
    if body.get("json_schema") not in (None, "") or any(_field(each, "type") not in (None, "text") for each in formats):
        match body:
            # Such a reply goes on from text that it does not repeat, or repeats its prompt, so it is not JSON alone.
            case {"messages": [*_, {"role": "assistant"}]} | {"input": [*_, {"role": "assistant"}]} | {"echo": True}:
                return Expected("JSON")
        return Expected("JSON", has_stops=bool(body.get("stop") or body.get("stop_sequences")))
    if body.get("grammar") or body.get("grammar_string") or body.get("regex"):
        return Expected("grammar")
    return Expected()


def cut_off(expected: Expected, reply: Any) -> str | None:
    """Why the reply cannot be used, or None if it can."""
    for choice in _choices(reply):
        form = "tool call" if choice.has_call else expected.form
        if choice.ending in _LIMITS:
            # A number that was cut off still parses.
            if form != "prose" and not (form == "JSON" and _is_json(choice.text) and not choice.text[-1].isdigit()):
                return f"the reply ran out of tokens inside its {form}; raise `max_tokens`"
        elif form == "JSON" and expected.has_stops and not _is_json(choice.text):
            return "a stop string ended the reply inside its JSON"
    return None


def _choices(reply: Any) -> Iterator[_Choice]:
    match reply:
        case list():
            for result in reply:
                yield from _choices(result)
        case {"choices": list(choices)}:
            for choice in choices:
                message = choice.get("message") or {"content": choice.get("text")}
                yield _Choice(message.get("content") or "", "tool_calls" in message, choice.get("finish_reason"))
        case {"stop_type": ending, "content": str(text)}:
            yield _Choice(text, False, ending)
        case {"stop_reason": ending, "content": list(blocks)}:
            has_call = any(block["type"] == "tool_use" for block in blocks)
            yield _Choice("".join(block.get("text", "") for block in blocks), has_call, ending)
        case {"status": ending, "output": list(items)}:
            parts = [part for item in items if item["type"] == "message" for part in item["content"]]
            has_call = any(item["type"].endswith("_call") for item in items)
            yield _Choice("".join(part.get("text", "") for part in parts), has_call, ending)


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
