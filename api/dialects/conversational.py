"""What the three chat dialects share: planning a reply to messages, and reading it as thought, text and tool calls."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import AfterValidator

from bonsaiq.api.chat.conversation import Conversation, chat_prompt
from bonsaiq.api.chat.images.sent import SentImages
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt
from bonsaiq.api.chat.reader import ReplyReader
from bonsaiq.api.chat.tools.offer import ToolOffer
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.request.generations import GenerationRequest, Plan, ThinkingFields
from bonsaiq.grammar.schema.engine import TextMatcher
from bonsaiq.protocol.constraint import LarkSource
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Tokens

MAX_MESSAGES = 16384
NO_CALLS_NOTE = "No tool can be called in this turn. Answer in plain text."


def one_of(*known: str) -> AfterValidator:
    """Unlike a Literal, it names what it refuses: that is often a feature of another server, and no typo."""

    def check(value: str) -> str:
        if value not in known:
            raise ValueError(f"{value!r:.40} is not supported; it should be {' or '.join(map(repr, known))}")
        return value

    return AfterValidator(check)


def as_typed(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ConversationRequest(GenerationRequest, ThinkingFields):
    continue_final_message: bool = True
    add_generation_prompt: bool = True

    @abstractmethod
    def history(self, images: SentImages | None) -> list[JsonObject]:
        """The messages of a `Conversation`. It adds their images to `images`."""

    @abstractmethod
    def offer(self) -> ToolOffer: ...

    def earlier_messages(self, model: ServedModel) -> list[JsonObject]:
        """Those before `history`, if the request holds them as the model's tokens."""
        return []

    def thinks_by_default(self) -> bool | None:
        """None leaves it to the template."""
        return None

    def prompt(self, model: ServedModel) -> Prompt:
        switch = False if self.reasoning_budget == 0 else self.enable_thinking
        if switch is None and self.reasoning_effort is None:
            switch = self.thinks_by_default()
        settings = [("enable_thinking", switch), ("reasoning_effort", self.reasoning_effort)]
        settings += self.chat_template_kwargs.items()
        variables = {name: value for name, value in settings if value is not None}
        images = model.new_images()
        messages, offer = [*self.earlier_messages(model), *self.history(images)], self.offer()
        if self.system_prompt and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        needs_note = offer.tools and offer.choice == "none" and not model.chat_format().can_ban_calls()
        if needs_note and messages[-1]["role"] != "assistant":
            # At the end, so that the prompt's cache holds.
            messages = [*messages, {"role": "system", "content": NO_CALLS_NOTE}]
        conversation = Conversation(
            messages, offer.tools, variables, self.continue_final_message, self.add_generation_prompt, images
        )
        prompt = chat_prompt(model, conversation)
        if prompt.reasoning is None or prompt.reasoning.budget is not None or self.reasoning_budget < 0:
            return prompt
        return replace(prompt, reasoning=prompt.reasoning.model_copy(update={"budget": self.reasoning_budget}))

    def plan(self, model: ServedModel) -> Plan:
        prompt, offer, chat_format = self.prompt(model), self.offer(), model.chat_format()
        self.check_room(model, [prompt])
        constraint, schema = self.constraint(model), self.answer_schema()
        if offer.callable_tools() and (self.grammar or self.regex):
            raise InvalidRequest("tools: they can go with a JSON Schema, but not with a `grammar` or a `regex`")

        prefill = prompt.answer.prefill if constraint and offer.choice != "required" else ""
        if prefill and schema and isinstance(constraint, LarkSource):
            _check_prefill(prefill, constraint)
        answer = prompt.answer.model_copy(update={"prefill": prefill})
        # An answer that has begun cannot turn into calls.
        calls = None if prefill else chat_format.call_grammar(offer, schema, strict=self.response_format.is_strict())
        request = self.model_copy(update={"stop": [*chat_format.stops, *self.stop]})
        if calls:
            constraint, answer = calls.source, calls.answer(answer)
        elif offer.tools:
            # The model sees tools that it may not call, and nothing would read a call.
            bans = [[token, False] for token in chat_format.call_tokens()]
            request = request.model_copy(update={"logit_bias": [*self.logit_bias, *bans]})
            answer = answer if constraint else chat_format.without_calls(answer, offer)
        return Plan(request.generations(model, [replace(prompt, answer=answer)], constraint), calls)


def _check_prefill(prefill: str, schema: LarkSource) -> None:
    text = prefill.encode()
    if (fitting := TextMatcher(schema.text).first_mismatch(text)) not in (None, len(text)):
        raise InvalidRequest(
            "messages: the final assistant message is continued, so it must begin a value of the JSON Schema, "
            f"which does not allow {text[fitting:].decode(errors='replace')[:40]!r} at byte {fitting}"
        )


RequestT = TypeVar("RequestT", bound=ConversationRequest)


class ConversationDialect(Dialect[RequestT]):
    def __init__(self, request: RequestT, model: ServedModel) -> None:
        super().__init__(request, model)
        raw_thought = request.reasoning_format == "none"
        self._readers = [ReplyReader(model, one, self.plan.calls, raw_thought=raw_thought) for one in self.generations]

    def read(self, index: int, event: Tokens) -> Delta:
        delta = super().read(index, event)
        parts = self._readers[index].feed(event.tokens, event.text)
        delta.reasoning, delta.content, delta.calls = parts.reasoning, parts.content, parts.calls
        return delta

    def flush(self, index: int) -> Delta | None:
        parts = self._readers[index].flush()
        return Delta(parts.content, parts.reasoning) if parts.content or parts.reasoning else None

    def thought_tokens(self, index: int) -> int:
        return self._readers[index].thought_tokens

    def ends_with_calls(self, index: int, done: Done) -> bool:
        """Not if the last one was cut off, since a client would then run it."""
        return done.reason == "eos" and bool(self._readers[index].calls)
