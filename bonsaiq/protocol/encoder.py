"""How a model that writes nothing turns a text into a vector, or a query and a document into a score."""

from typing import Literal

from pydantic import Field, PositiveInt

from bonsaiq.protocol.record import Record

Task = Literal["generate", "embed", "rerank"]
# By the names of sentence-transformers.
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Frame(Record):
    """The tokens around a text, or around and between a query and a document."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Encoder(Record):
    task: Literal["embed", "rerank"]
    # Of a vector. A score has one.
    dimensions: PositiveInt
    frame: Frame
    # The results of several are joined end to end.
    pooling: tuple[Pooling, ...] = Field(min_length=1)
    # False leaves a prompt's tokens out of the pooling.
    pools_prompt: bool = True
    # A vector is scaled to length 1, or a score is put through the sigmoid.
    normalizes: bool = True
    # Texts to put in front, by name.
    prompts: dict[str, str] = Field({})
    default_prompt: str = ""
    # A document's tokens are of type 1.
    typed_pairs: bool = False
    # For a reranker that is asked in words: what stands before the prompt, the query and the document.
    labels: tuple[str, str, str] | None = None
