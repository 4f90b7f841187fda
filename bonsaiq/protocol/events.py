"""What a job's log holds: any number of Progress, Tokens and Vectors events, then one Done or Failed."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from bonsaiq.protocol.record import Record, unpack_fields


class Logprobs(Record):
    chosen: float
    # (token, log-probability), likeliest first.
    top: tuple[tuple[int, float], ...] = ()


class Progress(Record):
    """How far the prompt has been read."""

    kind: Literal["progress"] = "progress"
    processed: int
    total: int
    # Of `processed`, those that came from the cache, and those of them that suffix reuse moved.
    cached: int = 0
    moved: int = 0
    # How many are reading it. Like `Done.prefill_workers` it is stored only above 1, for the first release's APIs.
    workers: int = Field(1, exclude_if=lambda workers: workers == 1)
    elapsed_ms: float
    # If asked for: those of the prompt's tokens that this step predicted, the last at min(processed, total - 1).
    logprobs: tuple[Logprobs, ...] = ()


class Tokens(Record):
    """New tokens, and the text that became certain with them. The reply is all `text` joined."""

    kind: Literal["tokens"] = "tokens"
    tokens: tuple[int, ...]
    text: str
    logprobs: tuple[Logprobs, ...] | None = None
    # Mirostat's state after these tokens, which a resume cannot rebuild from tokens alone.
    mirostat_mu: float | None = None
    # Likewise: an end token was drawn after this many tokens of thought, and the thought is being closed instead.
    # It is stored only then, so that an API of the first release can read the log during an upgrade.
    thought_cut: int | None = Field(None, exclude_if=lambda cut: cut is None)
    # Likewise: the time limit had passed when these were drawn.
    late: bool = Field(False, exclude_if=lambda late: not late)
    # If asked for: what `Done.predicted_ms` would be now.
    elapsed_ms: float | None = None


class Vectors(Record):
    """All that an encode job gives: a row of little-endian float32 for each text. A score is a row of one."""

    kind: Literal["vectors"] = "vectors"
    rows: bytes


class Done(Record):
    kind: Literal["done"] = "done"
    reason: Literal["eos", "word", "limit"]
    stop_word: str | None = None
    # The limit was that of indentation or time, and not that of tokens. It is stored only then.
    line_limit: bool = Field(False, exclude_if=lambda reached: not reached)
    prompt_tokens: int
    # Every token drawn, the end token included.
    completion_tokens: int
    # Prompt tokens that came from the cache, and those of them that suffix reuse moved.
    cached_tokens: int = 0
    moved_tokens: int = 0
    # Drafts that were verified, and those of them that stood.
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    # The most workers that read the prompt together.
    prefill_workers: int = Field(1, exclude_if=lambda workers: workers == 1)
    prompt_ms: float
    predicted_ms: float


class Failed(Record):
    kind: Literal["failed"] = "failed"
    # invalid: the request is at fault; unavailable: no worker served it in time; internal: we are at fault.
    code: Literal["invalid", "canceled", "deadline", "unavailable", "internal"]
    message: str


Event = Progress | Tokens | Vectors | Done | Failed
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def unpack_event(packed: bytes) -> Event:
    return _EVENT.validate_python(unpack_fields(packed), extra="ignore")
