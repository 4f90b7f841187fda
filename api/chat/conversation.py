"""From a chat to prompt tokens. Every chat dialect translates its messages into a `Conversation`."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from bonsaiq.api.chat.history import bind_results
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt
from bonsaiq.api.chat.roles import fit_to_template
from bonsaiq.api.chat.template import EFFORTS, ChatTemplate
from bonsaiq.api.chat.tools.offer import Tool
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.generation import Reasoning


@dataclass(frozen=True)
class Conversation:
    # As templates read them: `role`, `content` as one string, and perhaps `reasoning_content` and `tool_calls`.
    messages: list[JsonObject]
    tools: Sequence[Tool] = ()
    # More variables for the template, such as `enable_thinking` and `reasoning_effort`.
    variables: JsonObject = field(default_factory=dict)
    continue_final_message: bool = True
    add_generation_prompt: bool = True


def chat_prompt(model: ServedModel, conversation: Conversation) -> Prompt:
    template, shield = model.template(), model.text.shield
    tools = [tool.for_template() for tool in conversation.tools]
    history = bind_results(conversation.messages)
    last = history[-1]
    # A final assistant message is continued. One that made calls is complete.
    is_open = conversation.continue_final_message and last["role"] == "assistant" and not last.get("tool_calls")
    messages = fit_to_template(template, history, tools)

    # A template may drop the thoughts inside earlier answers, so those are counted only once it has run.
    model.refuse_vast_prompt("".join(message["content"] for message in messages if message["role"] != "assistant"))
    variables = _map_effort(template, conversation.variables) | {
        "tools": tools if tools and template.has_tools else None,
        "add_generation_prompt": conversation.add_generation_prompt,
    }
    text, is_continued = _render(template, shield.hide(messages), shield.hide(variables), is_open)
    model.refuse_vast_prompt(text)
    tokens = model.with_bos(shield.encode(text))
    if not tokens:
        raise InvalidRequest("messages: the model's chat template made an empty prompt of them")
    may_think = not is_continued and variables.get("enable_thinking") is not False
    return Prompt(tokens, _reasoning(model, tokens, may_think))


def _map_effort(template: ChatTemplate, variables: JsonObject) -> JsonObject:
    variables = dict(variables)
    effort = variables.get("reasoning_effort")
    if effort == "none":
        del variables["reasoning_effort"]
        variables.setdefault("enable_thinking", False)
    elif effort in EFFORTS:
        variables["reasoning_effort"] = template.nearest_effort(effort)
    return variables


def _render(
    template: ChatTemplate, messages: list[JsonObject], variables: JsonObject, is_open: bool
) -> tuple[str, bool]:
    """The prompt, and whether it ends inside the last message."""
    if is_open:
        *messages, last = messages
        if part := next((name for name in ("content", "reasoning_content") if last.get(name)), None):
            # Cutting at a marker drops the turn's closing, and saves the text's last spaces from the template's trim.
            marker = secrets.token_hex(16)
            messages.append(last | {part: last[part] + marker})
            text = template.render(variables | {"messages": messages, "add_generation_prompt": False})
            if marker not in text:
                raise InvalidRequest(f"messages: this model's template cannot continue an assistant's {part}")
            return text[: text.index(marker)], True
    return template.render(variables | {"messages": messages}), False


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
