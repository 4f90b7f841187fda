"""A worker's one place in split prefill: it owns a line, or is a partner in one, or neither."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.events import Failed
from bonsaiq.protocol.part import Part
from bonsaiq.queue.crew import Call, Helper, Offer
from bonsaiq.queue.wire import Lost
from bonsaiq.worker.cache.pages import PoolExhausted
from bonsaiq.worker.split.kit import Kit
from bonsaiq.worker.split.leg import Reader
from bonsaiq.worker.split.line import Line, shareable
from bonsaiq.worker.split.messages import Envelope
from bonsaiq.worker.split.partner import Partner
from bonsaiq.worker.split.plan import LEAST_GAIN_S
from bonsaiq.worker.stepper import Update

log = logging.getLogger(__name__)

# How long a step computes, unless one layer takes longer. A job waits 0.1 s for the idlest worker before it takes a
# busier one, so a partner looks up more often than that. An owner that has no other job need only hear of a cancel.
_PARTNER_STEP_S, _OWNER_STEP_S = 0.04, 0.5
# How long a step with nothing to compute waits for the wire, and for an invited worker.
_WAIT_S, _GATHERING_S = 0.02, 0.002


class Splitter:
    """A `Teamwork`. All calls come from the step's thread."""

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self._line: Line | None = None
        self._partner: Partner | None = None
        # The part that it has given up, until the next step reports that.
        self._given_up: list[Update] = []

    @property
    def is_helping(self) -> bool:
        return bool(self._partner or self._given_up)

    def offer(self) -> Offer | None:
        return Offer(self.kit.wire.address, self.kit.layer_s) if self.kit.wire.is_listening else None

    def call(self) -> Call | None:
        return self._line.call if self._line else None

    def hear(self, call: Call, crew: Sequence[Helper]) -> None:
        if self._line and self._line.part == call.part:
            self._line.hear(crew)

    def join(self, job_id: str, part: Part) -> None:
        self._partner = Partner(self.kit, job_id, part)

    def release(self, job_id: str) -> None:
        """Ends its part, or its job's line. That job stands where the line last settled."""
        self._given_up = [update for update in self._given_up if update.job_id != job_id]
        if self._partner and self._partner.job_id == job_id:
            self._partner.close()
            self._partner = None
        if self._line and self._line.job.id == job_id:
            self.kit.wire.abandon()
            self._line = None

    def take_job(self, ready: Sequence[Reader], *, is_busy: bool) -> Reader | None:
        """Of the jobs that can be in this step, the one that is left to `step`. The longest prompt gets the line."""
        self.read_wire()
        if self._line and not self._line.leg and not self._is_long(self._line.job):
            self.release(self._line.job.id)
        if not self._line and self.kit.wire.is_listening and (long := list(filter(self._is_long, ready))):
            self._line = Line(self.kit, max(long, key=lambda job: len(job.unread)))
        if not self._line or self._line.job not in ready:
            return None
        self._line.decide(is_busy=is_busy)
        return self._line.job if self._line.holds_job else None

    def step(self, beside_s: float | None) -> float:
        """For the job that `take_job` gave. Returns the seconds for which it computed.

        Beside other jobs, whose step takes `beside_s`, it takes as long as that, and waits for nothing.
        """
        began, leg = time.perf_counter(), self._line.leg if self._line else None
        if leg and leg.step(_OWNER_STEP_S if beside_s is None else beside_s):
            return time.perf_counter() - began
        if beside_s is None:
            self.read_wire(_WAIT_S if leg else _GATHERING_S)
        return 0.0

    def help(self) -> list[Update]:
        """The step of a worker that has a part."""
        self.read_wire()
        began = time.perf_counter()
        if self._partner:
            with self._giving_up_on_error(self._partner):
                if self._partner.step(_PARTNER_STEP_S):
                    self.kit.counts.helping_s += time.perf_counter() - began
                else:
                    self.read_wire(_WAIT_S)
        given_up, self._given_up = self._given_up, []
        return given_up

    def read_wire(self, timeout_s: float = 0) -> None:
        """What is for no present line or part is dropped."""
        for arrival in self.kit.wire.receive(timeout_s):
            if isinstance(arrival, Lost):
                self._lose(arrival.address)
                continue
            try:
                envelope = Envelope.unpack(arrival)
            except ValueError:
                self._lose(None)
                continue
            if self._line and self._line.part.line == envelope.line:
                self._line.take(envelope)
            elif self._partner and self._partner.part.line == envelope.line:
                with self._giving_up_on_error(self._partner):
                    self._partner.take(envelope)

    def _is_long(self, job: Reader) -> bool:
        kit, rows = self.kit, len(job.unread)
        may_pay = rows > 2 * kit.shape.row_unit and rows * kit.shape.last_cut * kit.layer_s > 2 * LEAST_GAIN_S
        return may_pay and bool(shareable(job))

    def _lose(self, address: str | None) -> None:
        if self._line:
            self._line.lose([address] if address else None, "cannot be reached")
        elif self._partner and address and address != self._partner.part.owner:
            self._partner.lose(address)
        elif self._partner:
            self._give_up(self._partner, "the owner cannot be reached")

    @contextlib.contextmanager
    def _giving_up_on_error(self, partner: Partner) -> Iterator[None]:
        """The engine checks what it is given before it changes anything, so its refusal harms only the part."""
        try:
            yield
        except (ValueError, NativeError, PoolExhausted) as error:
            self._give_up(partner, str(error))

    def _give_up(self, partner: Partner, reason: str) -> None:
        log.info("Part %s is given up: %s", partner.job_id, reason)
        self.release(partner.job_id)
        self._given_up.append(Update(partner.job_id, [Failed(code="unavailable", message=reason)]))
