"""What every request to embed or rerank says besides its texts."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import Fields, Integer
from bonsaiq.api.http.json_stream import Pieces
from bonsaiq.api.request.generations import MAX_DEADLINE_S
from bonsaiq.api.request.texts import Cut, EncodePlan, Framer
from bonsaiq.protocol.encoder import Encoder, Task
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.queue.records import Priority

MAX_TEXTS = 100_000

# A text's vector, or its score, as little-endian float32.
Rows = AsyncIterator[bytes]


def _truncation(value: Any) -> Any:
    """Cohere's words are understood too."""
    if isinstance(value, bool):
        return "end" if value else "none"
    if not isinstance(value, str) or value.lower() not in ("none", "end", "start"):
        raise ValueError('should be true, false, "start" or "end"')
    return value.lower()


Truncation = Annotated[Literal["none", "end", "start"], BeforeValidator(_truncation, bool | str)]


class EncodeRequest(Fields):
    task: ClassVar[Task]
    # Nothing of it stays in Redis once it is delivered.
    store: ClassVar[bool] = False

    model: str | None = None
    user: str | None = None
    priority: Priority = "interactive"
    deadline: float | None = Field(None, gt=0, le=MAX_DEADLINE_S)
    truncate: Truncation = "none"
    # vLLM's way to ask: so many tokens, or -1 for the model's limit.
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)
    prompt_name: str | None = None
    # A prompt of the client's own.
    instruction: str | None = None

    @abstractmethod
    def plan(self, model: ServedModel) -> EncodePlan:
        """Checks and tokenises every text, which is slow."""

    @abstractmethod
    def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        """The answer's JSON."""

    def framer(self, model: ServedModel, likely_prompts: tuple[str, ...] = ()) -> Framer:
        """The first of `likely_prompts` that the model has stands in for `prompt_name`."""
        encoder = encoder_of(model)
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens: should be above 0, or -1 for the model's limit")
        limit = None if self.truncate == "none" and not self.truncate_prompt_tokens else model.route.context_limit
        if self.truncate_prompt_tokens and self.truncate_prompt_tokens > 0:
            limit = self.truncate_prompt_tokens
        return Framer(model, encoder, self._prompt(encoder, likely_prompts), Cut(limit, self.truncate == "start"))

    def _prompt(self, encoder: Encoder, likely_prompts: tuple[str, ...]) -> str:
        if self.instruction is not None:
            if self.prompt_name is not None:
                raise InvalidRequest("send either `instruction` or `prompt_name`")
            return self.instruction
        if self.prompt_name is None:
            known = (encoder.prompts[name] for name in likely_prompts if encoder.prompts.get(name))
            return next(known, "" if set(likely_prompts) & encoder.prompts.keys() else encoder.default_prompt)
        if self.prompt_name not in encoder.prompts:
            names = f"its prompts are {', '.join(encoder.prompts)}" if encoder.prompts else "its files name none"
            raise InvalidRequest(f"prompt_name: the model has no {self.prompt_name!r:.100}; {names}")
        return encoder.prompts[self.prompt_name]


def encoder_of(model: ServedModel) -> Encoder:
    assert model.card.encoder, "the catalog finds a model by its task"
    return model.card.encoder
