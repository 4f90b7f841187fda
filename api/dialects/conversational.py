"""What the three chat dialects share: planning a reply to messages, and reading it as thought, text and tool calls."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import AfterValidator

from bonsaiq.api.chat.conversation import Conversation, chat_prompt
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt
from bonsaiq.api.chat.reasoning import ReasoningSplitter
from bonsaiq.api.chat.tools.grammar import call_grammar
from bonsaiq.api.chat.tools.offer import ToolOffer
from bonsaiq.api.chat.tools.parser import CallParser
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.request.generations import GenerationRequest, Plan, ThinkingFields
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.events import Done, Tokens

MAX_MESSAGES = 16384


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
    def history(self) -> list[JsonObject]:
        """The messages of a `Conversation`."""

    @abstractmethod
    def offer(self) -> ToolOffer: ...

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
        conversation = Conversation(
            self.history(), self.offer().tools, variables, self.continue_final_message, self.add_generation_prompt
        )
        prompt = chat_prompt(model, conversation)
        if prompt.reasoning is None or self.reasoning_budget < 0:
            return prompt
        closing = tuple(model.tokenizer.encode("\n", parse_special=False))
        limit = {"budget": self.reasoning_budget, "closing": closing}
        return replace(prompt, reasoning=prompt.reasoning.model_copy(update=limit))

    def plan(self, model: ServedModel) -> Plan:
        prompts, offer = [self.prompt(model)], self.offer()
        self.check_room(model, prompts)
        constraint = self.constraint(model)
        if offer.callable_tools() and (self.grammar or self.regex):
            raise InvalidRequest("tools: they can go with a JSON Schema, but not with a `grammar` or a `regex`")

        marks = model.text.call_tokens
        strict = self.response_format.is_strict()
        if calls := call_grammar(offer, model.template().call_syntax, self.answer_schema(), strict_answer=strict):
            return Plan(self.generations(model, prompts, calls.source, verbatim=marks), calls)
        request = self
        if offer.tools and marks:
            # The model sees tools that it may not call, and nothing would read a call.
            request = self.model_copy(update={"logit_bias": [*self.logit_bias, [marks[0], False]]})
        return Plan(request.generations(model, prompts, constraint))


RequestT = TypeVar("RequestT", bound=ConversationRequest)


class ConversationDialect(Dialect[RequestT]):
    def __init__(self, request: RequestT, model: ServedModel) -> None:
        super().__init__(request, model)
        self._splitters = {
            index: ReasoningSplitter(generation.reasoning, model.tokenizer)
            for index, generation in enumerate(self.generations)
            if generation.reasoning
        }
        grammar = self.plan.calls
        self._parsers = {index: CallParser(grammar) for index in range(request.n)} if grammar else {}

    def read(self, index: int, event: Tokens) -> Delta:
        delta = super().read(index, event)
        raw_thought = ""
        if splitter := self._splitters.get(index):
            delta.reasoning, delta.content = splitter.feed(event.tokens, event.text)
            if self.request.reasoning_format == "none":
                delta.reasoning, raw_thought = "", event.text.removesuffix(delta.content)
        if parser := self._parsers.get(index):
            delta.content, delta.calls = parser.feed(delta.content)
        delta.content = raw_thought + delta.content
        return delta

    def flush(self, index: int) -> Delta | None:
        content = self._parsers[index].flush() if self._parsers else ""
        return Delta(content) if content else None

    def thought_tokens(self, index: int) -> int:
        return self._splitters[index].thought_tokens if index in self._splitters else 0

    def ends_with_calls(self, index: int, done: Done) -> bool:
        """Not if the last one was cut off, since a client would then run it."""
        return done.reason == "eos" and bool(self._parsers and self._parsers[index].calls)
