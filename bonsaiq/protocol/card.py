"""What an API needs to know of a model, so that it needs no model file."""

from pydantic import Field

from bonsaiq.protocol.encoder import Encoder, Task
from bonsaiq.protocol.images import ImageRules
from bonsaiq.protocol.record import Record


class ModelCard(Record):
    name: str
    # In the format of Hugging Face's tokenizer.json, whatever file it came from.
    tokenizer_json: str
    # Rows of the output layer. Ids past the tokenizer's last are padding and have no text.
    vocab_size: int
    chat_template: str | None
    bos_token: int | None
    eos_token: int | None
    add_bos: bool
    # Every token that ends a reply.
    end_tokens: tuple[int, ...]
    # What the model's files forbid it to write. Stored only if there are any.
    suppressed_tokens: tuple[int, ...] = Field((), exclude_if=lambda tokens: not tokens)
    # Fields of `Sampling` that the model's files recommend.
    sampling_defaults: dict[str, int | float]
    # A name of `recommended.py`. It travels with the model's version, since the first release reads such cards.
    sampling_advice: str | None = Field(None, exclude=True)
    trained_context: int
    # Prompt plus reply, per request. A worker lowers it to what it planned memory for.
    context_limit: int
    # For a model that embeds or reranks. Others store no such field, so that the first release can read their cards.
    encoder: Encoder | None = Field(None, exclude_if=lambda encoder: encoder is None)
    # For a model with a vision tower, likewise.
    images: ImageRules | None = Field(None, exclude_if=lambda images: images is None)

    @property
    def task(self) -> Task:
        return self.encoder.task if self.encoder else "generate"
