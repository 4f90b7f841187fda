"""From a chat to prompt tokens. Every chat dialect translates its messages into a `Conversation`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bonsaiq.api.chat.history import bind_results
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt
from bonsaiq.api.chat.roles import fit_to_template
from bonsaiq.api.chat.template import EFFORTS, ChatTemplate
from bonsaiq.api.chat.tools.offer import Tool
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.errors import InvalidRequest


@dataclass(frozen=True)
class Conversation:
    # As templates read them: `role`, `content` as one string, and perhaps `reasoning_content` and `tool_calls`.
    messages: list[JsonObject]
    tools: Sequence[Tool] = ()
    # More variables for the template, such as `enable_thinking` and `reasoning_effort`.
    variables: JsonObject = field(default_factory=dict)
    continue_final_message: bool = True
    add_generation_prompt: bool = True
    # Those whose stand-ins the messages hold.
    images: SentImages | None = None


def chat_prompt(model: ServedModel, conversation: Conversation) -> Prompt:
    chat_format = model.chat_format()
    tools = [tool.for_template() for tool in conversation.tools]
    history = bind_results(conversation.messages)
    last = history[-1]
    # A final assistant message is continued. One that made calls is complete.
    is_open = conversation.continue_final_message and last["role"] == "assistant" and not last.get("tool_calls")

    # A template may drop the thoughts inside earlier answers, so those are counted only once it has run.
    model.refuse_vast_prompt("".join(message["content"] for message in history if message["role"] != "assistant"))
    messages = fit_to_template(chat_format, chat_format.fit(history, tools, is_open=is_open), has_tools=bool(tools))
    variables = _map_effort(chat_format.template, conversation.variables)
    variables["add_generation_prompt"] = conversation.add_generation_prompt
    text, reasoning, answer = chat_format.render(messages, tools, variables, is_open=is_open)
    model.refuse_vast_prompt(text)
    images = conversation.images
    text, tiles = images.write_into(text) if images else (text, ())
    tokens = model.with_bos(chat_format.shield.encode(text))
    if images and tiles:
        tokens, tiles = images.spread(tokens, tiles)
    if not tokens:
        raise InvalidRequest("messages: the model's chat template made an empty prompt of them")
    return Prompt(tokens, reasoning, answer, tiles)


def _map_effort(template: ChatTemplate, variables: JsonObject) -> JsonObject:
    variables = dict(variables)
    effort = variables.get("reasoning_effort")
    if effort == "none":
        del variables["reasoning_effort"]
        variables.setdefault("enable_thinking", False)
    elif effort in EFFORTS:
        variables["reasoning_effort"] = template.nearest_effort(effort)
    return variables
