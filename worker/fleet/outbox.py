"""What a worker has computed and Redis has yet to confirm."""

from collections.abc import Mapping, Sequence

from bonsaiq.protocol.events import Event
from bonsaiq.queue.member import Holding, Report


class Outbox:
    """At most two reports for each job: one on its way, and one that gathers the steps since."""

    def __init__(self) -> None:
        self.unsent: dict[str, Report] = {}
        self.unconfirmed: dict[str, Report] = {}

    def add(self, job: Holding, events: Sequence[Event], prefilled: int, surcharge: int) -> int:
        """Returns the number of the report that will carry the events."""
        earlier = self.unsent[job.job_id] if self.has_unsent(job) else Report(job.execution, job.step + 1, ())
        self.unsent[job.job_id] = earlier._replace(
            events=[*earlier.events, *events],
            prefilled=earlier.prefilled + prefilled,
            surcharge=earlier.surcharge + surcharge,
        )
        return earlier.step

    def has_unsent(self, job: Holding) -> bool:
        return job.job_id in self.unsent and self.unsent[job.job_id].execution == job.execution

    def take(self) -> Mapping[str, Report]:
        """What to send: the same again until it is confirmed, since Redis knows a repeat by its number alone."""
        if not self.unconfirmed:
            self.unconfirmed, self.unsent = self.unsent, {}
        return self.unconfirmed

    def confirm(self) -> None:
        self.unconfirmed = {}
