"""What a worker's step says to Redis about split prefill, and what it hears back."""

from collections.abc import Sequence
from typing import NamedTuple

from bonsaiq.protocol.part import Part


class Offer(NamedTuple):
    """To help, for as long as the worker has no job of its own."""

    address: str
    # What one row takes it through one layer.
    layer_s: float


class Call(NamedTuple):
    """For help with a job that the worker runs. Each of `workers` gets a part, and any other loses its own."""

    job_id: str
    part: Part
    workers: Sequence[str]


class Helper(NamedTuple):
    """A worker that is idle, or has a part for the caller."""

    worker: str
    address: str
    layer_s: float
    # The part's job id.
    part: str | None = None
    # Whether it has claimed that.
    joined: bool = False
