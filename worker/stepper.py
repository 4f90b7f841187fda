"""The line between a worker's two halves: the one that talks to Redis, and the one that runs the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from bonsaiq.protocol.events import Event, Tokens
from bonsaiq.protocol.jobs import AnyJob
from bonsaiq.queue.crew import Call, Helper, Offer


class Update(NamedTuple):
    """What one step did for one job. After a Done or Failed event the job is already released."""

    job_id: str
    events: Sequence[Event]
    # Prompt tokens computed in this step, replayed reply tokens included.
    prefilled: int = 0
    # Its own work outside the engine since its last update, as the number of steps that would have taken as long.
    surcharge: int = 0


class Stepper(Protocol):
    """Runs the jobs that hold slots. All calls but `progress` come from one thread."""

    def start(self, job_id: str, tenant: str, job: AnyJob, history: Sequence[Tokens]) -> None:
        """Give a job a slot. `history` is its log from earlier attempts, which is never emitted again.

        A job that cannot start, as one of a kind that this model does not run, gets a Failed event from the next step.
        """

    def park(self, job_id: str) -> None:
        """Free the job's slot, but keep all that was computed for it."""

    def unpark(self, job_id: str) -> None: ...

    def release(self, job_id: str) -> None:
        """Drop a running or parked job. An unknown one is ignored."""

    def step(self) -> list[Update]: ...

    def write_out(self, timeout_s: float, *, stopping: bool = False) -> bool:
        """Outside steps, lets the prompt store catch up. False if there is more to write.

        `stopping` adds where each job stands, for the worker that takes it over.
        """

    def progress(self) -> int:
        """A count that keeps rising during a step, unless the engine is stuck."""


class Teamwork(Protocol):
    """What a stepper that splits prompts has to say to Redis between steps. Its parts come by `Stepper.start`."""

    def offer(self) -> Offer | None: ...

    def call(self) -> Call | None: ...

    def hear(self, call: Call, crew: Sequence[Helper]) -> None:
        """The answer to `call`."""
