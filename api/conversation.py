"""From a chat to prompt tokens. Every chat dialect translates its messages into a `Conversation`."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from bonsaiq.api.body import JsonObject
from bonsaiq.api.model import ServedModel
from bonsaiq.api.prompt import Prompt
from bonsaiq.api.template import EFFORTS, ChatTemplate
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import Reasoning


@dataclass(frozen=True)
class Conversation:
    # As templates read them: `role`, `content` as one string, and perhaps `reasoning_content` and `tool_calls`.
    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    # More variables for the template, such as `enable_thinking` and `reasoning_effort`.
    variables: JsonObject = field(default_factory=dict)


def chat_prompt(model: ServedModel, conversation: Conversation) -> Prompt:
    template, shield = model.text.template, model.text.shield
    if template is None:
        raise InvalidRequest(f"the model {model.card.name} has no chat template; send a `prompt` instead of `messages`")

    messages = _merge_leading_system(conversation.messages)
    model.refuse_vast_prompt("".join(message["content"] for message in messages if message["role"] != "assistant"))
    variables = shield.hide(_map_effort(template, conversation.variables) | {"tools": conversation.tools})
    text, is_continued = _render(template, shield.hide(messages), variables)
    model.refuse_vast_prompt(text)
    tokens = model.with_bos(shield.encode(text))
    if not tokens:
        raise InvalidRequest("messages: the model's chat template made an empty prompt of them")
    may_think = not is_continued and variables.get("enable_thinking") is not False
    return Prompt(tokens, _reasoning(model, tokens, may_think))


def _merge_leading_system(messages: list[JsonObject]) -> list[JsonObject]:
    """Most templates take one system message, and some clients send several."""
    leading = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    if len(leading) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(filter(None, leading))}, *messages[len(leading) :]]


def _map_effort(template: ChatTemplate, variables: JsonObject) -> JsonObject:
    variables = dict(variables)
    effort = variables.get("reasoning_effort")
    if effort == "none":
        del variables["reasoning_effort"]
        variables.setdefault("enable_thinking", False)
    elif effort in EFFORTS:
        variables["reasoning_effort"] = template.nearest_effort(effort)
    return variables


def _render(template: ChatTemplate, messages: list[JsonObject], variables: JsonObject) -> tuple[str, bool]:
    """The prompt, and whether it ends inside a final assistant message that the model is to continue."""
    *earlier, last = messages
    if last["role"] == "assistant" and not last.get("tool_calls"):
        if part := next((name for name in ("content", "reasoning_content") if last.get(name)), None):
            # Cutting at a marker drops the turn's closing, and saves the text's last spaces from the template's trim.
            marker = secrets.token_hex(16)
            messages = [*earlier, last | {part: last[part] + marker}]
            text = template.render(variables | {"messages": messages, "add_generation_prompt": False})
            if marker not in text:
                raise InvalidRequest(f"messages: this model's template cannot continue an assistant's {part}")
            return text[: text.index(marker)], True
        messages = earlier
    return template.render(variables | {"messages": messages, "add_generation_prompt": True}), False


def _reasoning(model: ServedModel, prompt: Sequence[int], may_think: bool) -> Reasoning | None:
    """Read the assistant's turn backwards, to see whether the prompt has opened or closed a thought."""
    if model.text.think_tokens is None:
        return None
    start, end = model.text.think_tokens
    for token in reversed(prompt):
        if token == start:
            return Reasoning(end_token=end)
        if token == end:
            return None
        if token in model.tokenizer.control_tokens:
            break
    return Reasoning(end_token=end, start_token=start) if may_think else None
