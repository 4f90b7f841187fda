"""One model's markup: how a chat becomes its prompt, and which markers its reply will use."""

import secrets
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from bonsaiq.api.chat.formats import past
from bonsaiq.api.chat.formats.known import THOUGHT_SYNTAXES
from bonsaiq.api.chat.formats.plain_schemas import plain_tool
from bonsaiq.api.chat.formats.probes import CallHabits, ThoughtHabits, ends_turn_with, probe_calls, probe_thoughts
from bonsaiq.api.chat.shield import ControlShield
from bonsaiq.api.chat.template import ChatTemplate
from bonsaiq.api.chat.tools.grammar import CallGrammar, bare_starts, call_grammar, tag_starts
from bonsaiq.api.chat.tools.offer import ToolOffer
from bonsaiq.api.chat.tools.patterns import Spelling
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.markup import Answer, Reasoning
from bonsaiq.text.tokenizer import Tokenizer

# Set on a message whose content held a whole thought: continuing it begins the answer, even if no more was there.
_THOUGHT_IS_OVER = "thought_is_over"
_CHATML_END = "<|im_end|>"
_BLANK_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Rendered(NamedTuple):
    # For `ControlShield.encode`.
    text: str
    reasoning: Reasoning | None
    answer: Answer


def special_texts(card: ModelCard, tokenizer: Tokenizer) -> dict[str, str]:
    tokens = {"bos_token": card.bos_token, "eos_token": card.eos_token}
    return {name: "" if token is None else tokenizer.decode([token]) for name, token in tokens.items()}


class ChatFormat:
    def __init__(self, card: ModelCard, tokenizer: Tokenizer) -> None:
        self.template = template = ChatTemplate(card.chat_template or "", special_texts(card, tokenizer))
        self.shield = ControlShield(tokenizer)
        self._tokenizer, end_tokens = tokenizer, card.end_tokens
        self.calls = probe_calls(template)
        tags = " ".join(self.calls.syntax.tags)
        if any(text in tags for text, token in tokenizer.added_tokens.items() if token in end_tokens):
            # The reply would be over before the call began.
            self.calls = CallHabits()
        self.thoughts = probe_thoughts(template, self.calls) or self._thoughts_of_vocabulary()
        # Under `--chat-template chatml`, a model may end its turn with text, or with a token that ends nothing.
        lacks_end = tokenizer.token_id(_CHATML_END) not in end_tokens and ends_turn_with(template, _CHATML_END)
        self.stops = [_CHATML_END] if lacks_end else []

        def spelling(markup: str, tokens: frozenset[int] | set[int]) -> Spelling:
            added = tokenizer.added_tokens.items()
            return Spelling({text: token for text, token in added if token in tokens and text in markup}, end_tokens)

        # A grammar matches every other token by its text, so only control tokens mark a call by their id.
        self._call_spelling = spelling(self.calls.syntax.all_markup(), tokenizer.control_tokens)
        thought = self.thoughts and self.thoughts.syntax
        markup = "".join((thought.start, thought.end, *thought.wrappers)) if thought else ""
        self._thought_spelling = spelling(markup, set(tokenizer.added_tokens.values()))

    def fit(self, messages: list[JsonObject], tools: list[JsonObject], *, is_open: bool) -> list[JsonObject]:
        """Shields the messages, and moves what the template has no place for. Their roles may change."""
        split = [self._with_thought_apart(message) for message in messages[:-1]]
        split.append(self._with_thought_apart(messages[-1], is_open=is_open))
        hidden = [*map(self._with_mentions_disguised, self.shield.hide(split))]
        return past.with_text_for_the_rest(self.calls, hidden, self.shield.hide(tools))

    def render(
        self, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject, *, is_open: bool
    ) -> Rendered:
        """For messages from `fit`. With `is_open`, the reply continues the last one."""
        tools = [tool | {"function": {"name": ""} | _BLANK_TOOL | tool["function"]} for tool in tools]
        variables = {name: value for name, value in variables.items() if name != "tools"}
        if "enable_thinking" in variables:
            # Granite's and DeepSeek's name for it.
            variables.setdefault("thinking", variables["enable_thinking"])
        variables = self.shield.hide(variables) | self.calls.variables(self.shield.hide(tools))
        if is_open and (messages[-1]["content"] or messages[-1].get(_THOUGHT_IS_OVER)):
            return self._continue_answer(messages, variables)
        if is_open and (thought := messages[-1].get("reasoning_content")) is not None and self.thoughts:
            return self._continue_thought(self.thoughts, messages[:-1], variables, thought)
        if is_open and messages[-1].get("reasoning_content"):
            raise InvalidRequest("messages: this model does not think, so its reasoning_content cannot be continued")

        text = self._text(messages[:-1] if is_open else messages, variables)
        if variables["add_generation_prompt"]:
            text = text.removesuffix(self.calls.syntax.left_to_model)
        if self.thoughts is None or self.thoughts.syntax.is_closed_by(text):
            return Rendered(text, None, self._answer(text))
        is_opened, is_off = self._is_opened(self.thoughts, text), variables.get("enable_thinking") is False
        if is_opened and is_off:
            gap = "\n" * text.endswith("\n")
            return Rendered(text + gap + self.thoughts.syntax.end + 2 * gap, None, self._answer(text))
        reasoning = self._reasoning(self.thoughts, is_opened=is_opened)
        # A model that has no switch, or ignores it, has its thought closed as soon as it opens one.
        return Rendered(text, reasoning.model_copy(update={"budget": 0}) if is_off else reasoning, self._answer(text))

    def call_grammar(self, offer: ToolOffer, answer_schema: JsonObject | None, *, strict: bool) -> CallGrammar | None:
        return call_grammar(offer, self.calls.syntax, self._call_spelling, answer_schema, strict_answer=strict)

    def call_tokens(self) -> list[int]:
        """The tokens that do nothing but open a call."""
        return [token for tag in self.calls.syntax.tags if (token := self._tokenizer.token_id(tag)) is not None]

    def can_ban_calls(self) -> bool:
        """Whether the model's usual way to open a call is one of those tokens."""
        return self._tokenizer.token_id(self.calls.syntax.tags[0]) is not None

    def without_calls(self, answer: Answer, offer: ToolOffer) -> Answer:
        """For free text from a model that sees tools and may call none."""
        syntax, spelling = self.calls.syntax, self._call_spelling
        # Denied the tag's token, a model may spell it out.
        starts = [*tag_starts(syntax, spelling), *tag_starts(syntax, Spelling({}))]
        starts += bare_starts(syntax, [tool.name for tool in offer.tools], spelling)
        return answer.model_copy(
            update={"call_starts": tuple(dict.fromkeys(starts)), "text_first": True, "ends_at_call": True}
        )

    def describe(self) -> JsonObject:
        thought = self.thoughts and self.thoughts.syntax
        return {
            "tool_calls": self.calls.syntax.name,
            "fallback": not self.calls.is_native,
            "thought": thought and {"start": thought.start, "end": thought.end},
            "wrappers": [*self.calls.syntax.wrappers, *(thought.wrappers if thought and not thought.asked_by else ())],
        }

    def summary(self) -> str:
        """For the log."""
        thought = f"thinks after {self.thoughts.syntax.start} and " if self.thoughts else ""
        if self.calls.is_native:
            return f"{thought}calls tools in its own syntax ({self.calls.syntax.name})"
        return f"{thought}has no known syntax for tool calls, so it gets the fallback: JSON in <tool_call> tags"

    def _thoughts_of_vocabulary(self) -> ThoughtHabits | None:
        added = self._tokenizer.added_tokens
        syntaxes = (one for one in THOUGHT_SYNTAXES if one.start in added and one.end in added and not one.asked_by)
        return next((ThoughtHabits(replace(syntax, wrappers=())) for syntax in syntaxes), None)

    def _with_thought_apart(self, message: JsonObject, *, is_open: bool = False) -> JsonObject:
        """A client may send a thought back as it was written, in front of the answer."""
        habits = self.thoughts
        if habits is None or message["role"] != "assistant":
            return message
        thought, rest = habits.syntax.split(message["content"], is_opened=habits.opened is not None)
        if rest is None:
            return message | {"content": "", "reasoning_content": thought} if is_open else message
        has_place = habits.field or habits.writes_tags or habits.syntax.in_content
        if rest == message["content"] or not has_place:
            return message if message.get("reasoning_content") else _without(message, "reasoning_content")
        thoughts = dict.fromkeys(filter(None, (message.get("reasoning_content"), thought)))
        return message | {"content": rest, "reasoning_content": "\n\n".join(thoughts), _THOUGHT_IS_OVER: True}

    def _with_mentions_disguised(self, message: JsonObject) -> JsonObject:
        """Many templates cut an answer at a thought's tag, even where the answer only speaks of it."""
        habits, content = self.thoughts, message["content"]
        if habits is None or message["role"] != "assistant":
            return message
        if habits.syntax.split(content, is_opened=True)[1] != content:
            return message
        return message | {"content": reduce(self.shield.disguise, (habits.syntax.start, habits.syntax.end), content)}

    def _text(self, messages: list[JsonObject], variables: JsonObject) -> str:
        def placed(message: JsonObject, habits: ThoughtHabits) -> JsonObject:
            if not (thought := message.get("reasoning_content")):
                return message
            if habits.syntax.in_content and not habits.field:
                return message | {"content": habits.syntax.start + thought + habits.syntax.end + message["content"]}
            return message | {habits.field or "reasoning_content": thought}

        if self.thoughts:
            messages = [placed(message, self.thoughts) for message in messages]
        try:
            return past.render(self.template, self.calls, messages, variables)
        except InvalidRequest:
            if not (tools := variables.get("tools")):
                raise
        return past.render(self.template, self.calls, messages, variables | {"tools": [*map(plain_tool, tools)]})

    def _continue_answer(self, messages: list[JsonObject], variables: JsonObject) -> Rendered:
        # Cutting at a mark drops the turn's closing, and saves the text's last spaces from the template's trim.
        content, mark = messages[-1]["content"], secrets.token_hex(16)
        marked = [*messages[:-1], messages[-1] | {"content": content + mark}]
        text, found, _ = self._text(marked, variables | {"add_generation_prompt": False}).partition(mark)
        if not found:
            raise InvalidRequest("messages: this model's template cannot continue an assistant's content")
        prefill = self.shield.reveal(content)
        if self.thoughts:
            prefill = self.thoughts.syntax.split(prefill, is_opened=False)[1] or ""
        return Rendered(text, None, self._answer(text).model_copy(update={"prefill": prefill.lstrip()}))

    def _continue_thought(
        self, habits: ThoughtHabits, messages: list[JsonObject], variables: JsonObject, thought: str
    ) -> Rendered:
        text = self._text(messages, variables | dict.fromkeys(("add_generation_prompt", "enable_thinking"), True))
        if not self._is_opened(habits, text):
            text += habits.lead + habits.syntax.start + habits.syntax.padding
        return Rendered(text + thought, self._reasoning(habits, is_opened=True), self._answer(text))

    def _is_opened(self, habits: ThoughtHabits, text: str) -> bool:
        return text.rstrip().endswith((habits.opened or habits.syntax.start).rstrip())

    def _reasoning(self, habits: ThoughtHabits, *, is_opened: bool) -> Reasoning:
        syntax, marker = habits.syntax, self._thought_spelling.marker
        starts = () if is_opened else dict.fromkeys((syntax.start, habits.lead + syntax.start))
        closing = self._tokenizer.tokens_within(syntax.padding)[-1:]
        return Reasoning(starts=tuple(map(marker, starts)), end=marker(syntax.end), closing=tuple(closing))

    def _answer(self, prompt: str) -> Answer:
        wrappers = [self._call_spelling.marker(wrapper) for wrapper in self.calls.syntax.wrappers]
        if self.thoughts and self.thoughts.syntax.asked_by in prompt:
            wrappers += map(self._thought_spelling.marker, self.thoughts.syntax.wrappers)
        return Answer(wrappers=tuple(wrappers))


def _without(message: JsonObject, name: str) -> JsonObject:
    return {key: value for key, value in message.items() if key != name}
