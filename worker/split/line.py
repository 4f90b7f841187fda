"""The owner's decisions about one prompt: whom to invite, when to begin a leg, and how to go on when one breaks."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence

from bonsaiq.native.handle import NativeError
from bonsaiq.protocol.part import Part
from bonsaiq.queue.crew import Call, Helper
from bonsaiq.worker.cache.checkpoints import END_SLACK_TOKENS
from bonsaiq.worker.split.kit import Kit
from bonsaiq.worker.split.leg import Leg, Reader
from bonsaiq.worker.split.messages import Broken, Envelope, Post
from bonsaiq.worker.split.plan import Plan, Task, best_plan, flowing_s, pays

log = logging.getLogger(__name__)

# Speeds drift, so a plan is looked at again this often even if nobody has come or gone.
_RECONSIDER_S = 1.0
# An invited worker comes within milliseconds. The owner waits for it for this part of what reading alone would take.
_PATIENCE, _MOST_PATIENCE_S = 0.02, 1.0
# A partner that has left is not invited for this long, and for twice as long each further time.
_FIRST_REST_S = 1.0
# Beside other jobs, a prompt gets half of the owner's time.
_BUSY_SLOWDOWN = 2


def shareable(job: Reader) -> range:
    """The last token gives the reply's first, so the owner reads it alone, with any few that follow a checkpoint."""
    rows = job.unread[:-1]
    if not rows or job.cache.has_moves:
        return range(0)
    last_pause = max((pause for pause in job.cache.pauses if pause <= rows.stop), default=0)
    return range(rows.start, last_pause) if rows.stop - last_pause <= END_SLACK_TOKENS else rows


class Line:
    def __init__(self, kit: Kit, job: Reader) -> None:
        self.job = job
        self.part = Part(line=secrets.token_hex(12), owner=kit.wire.address, context=job.unread.stop)
        self.leg: Leg | None = None
        self._kit = kit
        # None until Redis has answered.
        self._crew: Sequence[Helper] | None = None
        self._invited: list[str] = []
        self._legs = 0
        self._tail_s: float | None = None
        self._reconsider_at = self._waits_until = 0.0
        self._departures: Counter[str] = Counter()
        self._rests_until: dict[str, float] = {}
        self._restarted_at: int | None = None

    @property
    def call(self) -> Call:
        return Call(self.job.id, self.part, self._invited)

    @property
    def holds_job(self) -> bool:
        """Otherwise the job is read alone in this step."""
        return bool(self.leg) or self._crew is None or time.monotonic() < self._waits_until

    def hear(self, crew: Sequence[Helper]) -> None:
        if self._crew is None or _members(crew) != _members(self._crew):
            self._reconsider_at = 0.0
        self._crew = crew
        parts = {helper.part for helper in crew}
        if self.leg and (gone := [partner.address for partner in self.leg.partners if partner.part not in parts]):
            self.lose(gone, "has left")

    def take(self, envelope: Envelope) -> None:
        if not (self.leg and self.leg.partners and envelope.leg == self.leg.post.leg):
            return
        try:
            if isinstance(message := self.leg.post.open(envelope), Broken):
                self.lose([message.address], "cannot be reached")
            else:
                self.leg.take(envelope.sender, message)
        except (ValueError, NativeError) as error:
            self.lose([envelope.sender], f"is out of step ({error})")

    def lose(self, addresses: Sequence[str] | None, reason: str) -> None:
        """Breaks the leg, for these partners' sake, or with None for all."""
        if not (self.leg and self.leg.partners):
            return
        leg, position = self.leg, self.job.unread.start
        gone = [partner.worker for partner in leg.partners if addresses is None or partner.address in addresses]
        who = " and ".join(gone) or "a former partner"
        log.info("Job %s goes on from token %d, since %s %s", self.job.id, position, who, reason)
        for name in gone:
            self._rests_until[name] = time.monotonic() + _FIRST_REST_S * 2 ** self._departures[name]
            self._departures[name] += 1
        self._kit.wire.abandon()
        self._kit.counts.breaks += 1
        # With others left it is quicker to begin again, but only carrying on alone is sure to get further.
        if len(gone) < len(leg.partners) and position != self._restarted_at:
            self._restarted_at = position
            self._end_leg()
        else:
            leg.carry_on_alone()
        self._invited = [name for name in self._invited if name not in gone and not self.leg]

    def decide(self, *, is_busy: bool) -> None:
        """Before each step in which the job may take part."""
        if self.leg and self.leg.is_over:
            self._end_leg()
        now = time.monotonic()
        if self._crew is None or now < self._reconsider_at or (self.leg and not self.leg.partners):
            return
        self._reconsider_at = now + _RECONSIDER_S
        task = self._task(is_busy)
        present = self.leg.partners if self.leg else []
        present_s = self._present_s(task)
        helpers = [helper for helper in self._crew if self._rests_until.get(helper.worker, 0) <= now]
        _, wanted = _choose(task, helpers, present_s)
        missing = {helper.worker for helper in wanted if not helper.joined}
        if not missing.issubset(self._invited):
            self._waits_until = now + min(_PATIENCE * task.alone_s, _MOST_PATIENCE_S)
        self._invited = sorted({helper.worker for helper in (*present, *wanted)})
        if missing and now < self._waits_until:
            self._reconsider_at = self._waits_until
            return
        self._waits_until = 0.0
        plan, partners = _choose(task, [helper for helper in wanted if helper.joined], present_s)
        if self.leg and (plan or pays(task.alone_s, present_s)):
            self.leg.wind_up()
        elif plan:
            self._begin_leg(plan, partners)

    def _task(self, is_busy: bool) -> Task:
        kit, slowdown = self._kit, _BUSY_SLOWDOWN if is_busy else 1
        self._tail_s = (self.leg and self.leg.tail_s) or self._tail_s
        tail_s = self._tail_s or kit.tail_layers * kit.layer_s
        rows = self.leg.ahead if self.leg else shareable(self.job)
        return Task(kit.shape, rows.start, len(rows), slowdown * kit.layer_s, slowdown * tail_s, kit.wire.bytes_per_s)

    def _present_s(self, task: Task) -> float:
        """What the rest takes if nothing changes."""
        if not self.leg:
            return task.alone_s
        speeds = {helper.worker: helper.layer_s for helper in self._crew or ()}
        return flowing_s(task, self.leg.plan, [speeds[partner.worker] for partner in self.leg.partners])

    def _begin_leg(self, plan: Plan, partners: Sequence[Helper]) -> None:
        self._legs += 1
        rows, post = shareable(self.job), Post(self._kit.wire, self.part.line, self._legs)
        self.leg = Leg(self._kit, self.job, post, plan, partners, rows)
        shares = ", ".join(f"{p.worker} {len(layers)}" for p, layers in zip(partners, plan.layers[1:], strict=True))
        shares += " and an FFN" * plan.lends_ffn
        facts = (self.job.id, 1 + len(partners), rows.start, plan.chunk_rows, shares)
        log.info("Job %s is read by %d workers from token %d, in chunks of %d; layers: %s", *facts)

    def _end_leg(self) -> None:
        self.leg, self._reconsider_at = None, 0.0


def _members(crew: Sequence[Helper]) -> set[tuple[str, str | None, bool]]:
    return {(helper.worker, helper.part, helper.joined) for helper in crew}


def _choose(task: Task, helpers: Sequence[Helper], present_s: float) -> tuple[Plan | None, list[Helper]]:
    """The best plan and its partners, if it pays."""
    helpers = sorted(helpers, key=lambda helper: helper.layer_s)
    seconds, plan = best_plan(task, [helper.layer_s for helper in helpers]) or (present_s, None)
    if plan and pays(seconds, min(present_s, task.alone_s)):
        return plan, helpers[: len(plan.layers) - 1]
    return None, []
