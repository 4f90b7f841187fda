"""Whether a reply that came with a 200 is whole. Prose may stop at its limit; JSON, a grammar or a call may not."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

_LIMITS = ("length", "limit", "max_tokens", "model_context_window_exceeded", "incomplete")
_MAY_HIDE_A_CUT = ("stop", "stop_sequences", "stopping_strings", "stop_token_ids", "response_fields")


@dataclass(frozen=True, slots=True)
class Expected:
    """What a request asked its reply to be."""

    form: Literal["prose", "JSON", "grammar", "tool call"] = "prose"
    # A stop string can cut JSON short, and the reply then says only that it stopped. `response_fields` can hide why.
    must_parse: bool = False


@dataclass(frozen=True)
class _Choice:
    text: str
    has_call: bool
    ending: str | None


def expected_of(body: dict[str, Any], preset_constraint: str | None = None) -> Expected:
    """`preset_constraint` is the field by which the request's preset constrains its replies."""
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [_field(body.get(name), "format") for name in ("text", "output_config")]
    choice = body.get("tool_choice")
    mode = _field(_field(choice, "allowed_tools") or choice, "mode")
    if (mode or _field(choice, "type") or choice) in ("required", "any", "function", "tool"):
        return Expected("tool call")
    if body.get("json_schema") not in (None, "") or any(_field(each, "type") not in (None, "text") for each in formats):
        match body:
            # Such a reply goes on from text that it does not repeat, or repeats its prompt, so it is not JSON alone.
            case {"messages": [*_, {"role": "assistant"}]} | {"input": [*_, {"role": "assistant"}]} | {"echo": True}:
                return Expected("JSON")
        return Expected("JSON", must_parse=any(map(body.get, _MAY_HIDE_A_CUT)))
    if body.get("grammar") or body.get("grammar_string") or body.get("regex"):
        return Expected("grammar")
    if preset_constraint and body.get(preset_constraint) is None:
        return expected_of(body | {preset_constraint: {"type": "json_schema"}})
    return Expected()


def cut_off(expected: Expected, reply: Any) -> str | None:
    """Why the reply cannot be used, or None if it can."""
    for choice in _choices(reply):
        form = "tool call" if choice.has_call else expected.form
        if choice.ending in _LIMITS:
            # A number that was cut off still parses.
            if form != "prose" and not (form == "JSON" and _is_json(choice.text) and not choice.text[-1].isdigit()):
                return f"the reply ran out of tokens inside its {form}; raise `max_tokens`"
        elif form == "JSON" and expected.must_parse and not _is_json(choice.text):
            return "a stop string or the token limit ended the reply inside its JSON"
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
        case {"content": str(text)}:
            yield _Choice(text, False, reply.get("stop_type"))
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
