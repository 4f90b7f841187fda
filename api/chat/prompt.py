"""Prompts as tokens, and the `prompt` field of the completion routes."""

from dataclasses import dataclass, field
from typing import Any

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.errors import prompt_too_long
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.images import Tile
from bonsaiq.protocol.markup import Answer, Reasoning

MAX_CHOICES = 128


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    reasoning: Reasoning | None = None
    answer: Answer = field(default_factory=Answer)
    tiles: tuple[Tile, ...] = ()
    # These end its reply, besides the model's end tokens.
    stop_tokens: tuple[int, ...] = ()
    # Some of the request's text was left out, so that the rest fits.
    truncated: bool = False


def is_prompt_list(value: Any) -> bool:
    """A list that holds a token id is one prompt; any other list holds several."""
    return isinstance(value, list) and bool(value) and not any(type(item) is int for item in value)


def raw_prompts(model: ServedModel, value: Any) -> list[Prompt]:
    """Read a text, a list of ids and texts, or a list of those. The client writes the markers here, so they count."""
    if not is_prompt_list(value):
        return [_raw_prompt(model, value, "prompt")]
    if len(value) > MAX_CHOICES:
        raise InvalidRequest(f"prompt: a request may hold {MAX_CHOICES} prompts at most")
    return [_raw_prompt(model, item, f"prompt[{index}]") for index, item in enumerate(value)]


def _raw_prompt(model: ServedModel, value: Any, place: str) -> Prompt:
    if isinstance(value, dict) and "prompt_string" in value:
        if value.get("multimodal_data"):
            raise InvalidRequest(f"{place}.multimodal_data: only text is read here; images go in a chat's messages")
        value, place = value["prompt_string"], f"{place}.prompt_string"
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        raise InvalidRequest(
            f"{place}: should be a string, a list of token ids, a {{prompt_string}}, or a list of these"
        )
    if len(parts) > model.route.context_limit:
        raise prompt_too_long(len(parts), model.route.context_limit, exact=False)
    model.check_tokens([part for part in parts if not isinstance(part, str)], place)
    model.refuse_vast_prompt("".join(part for part in parts if isinstance(part, str)))

    tokens: list[int] = []
    for part in parts:
        tokens += model.tokenizer.encode(part, parse_special=True) if isinstance(part, str) else [part]
    if parts and isinstance(parts[0], str):
        tokens = model.with_bos(tokens)
    if not tokens:
        raise InvalidRequest(f"{place}: is empty, and the model needs at least one token")
    return Prompt(tokens)
