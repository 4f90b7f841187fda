"""What the queue's client takes and returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field, PositiveInt

from bonsaiq.protocol.events import Done, Event, Failed, Progress
from bonsaiq.protocol.record import Record
from bonsaiq.queue.routing import Route

Priority = Literal["interactive", "background"]
Status = Literal["queued", "running", "finished", "failed", "canceled"]


class Tenant(Record):
    """A tenant and its limits. They travel with each request, so the newest request's limits hold."""

    # `parent.child` is a tenant beneath a front end's. A dot in a name of its own is written `~`.
    name: str = Field("default", pattern=r"^[A-Za-z0-9_~@+'-]{1,128}(\.[A-Za-z0-9_-]{1,64})?$")
    weight: float = Field(1.0, ge=0.001, le=1000)
    # Jobs waiting, for each model and class.
    max_queued: PositiveInt = 1000
    # Jobs running at once, in the whole fleet.
    max_slots: PositiveInt | None = None
    # Prompt and reply tokens. A tenant that is over it is refused new jobs, and its queued ones wait.
    tokens_per_minute: float | None = Field(None, gt=0)


class Idempotency(NamedTuple):
    key: str
    # The request as the client sent it, or anything else that is equal just when two requests are. Only a hash is kept.
    request: bytes


class Accepted(NamedTuple):
    job_ids: list[str]
    # False when the idempotency key named earlier jobs.
    created: bool


class Entry(NamedTuple):
    """An event of a job's log. The id is `<reply tokens so far>-<n>`."""

    id: str
    event: Event


@dataclass(frozen=True)
class JobStatus:
    id: str
    status: Status
    model: str
    fingerprint: str
    priority: Priority
    # Unix time on Redis's clock.
    created: float
    # The worker that holds the job, or that ended it.
    worker: str | None
    # A running job that has yielded its slot for now.
    parked: bool
    # While queued: how many of the tenant's own jobs are ahead. Other tenants' jobs take turns with them.
    place: int | None
    # While queued: why no worker can take it as the fleet stands, for the user.
    blocked: str | None
    # While queued: a supervisor is bringing its model into memory.
    loading: bool
    progress: Progress | None
    key_id: str | None
    # Of a job that was cut short, only those that had been read.
    prompt_tokens: int
    completion_tokens: int
    final: Done | Failed | None


class JobPage(NamedTuple):
    jobs: list[JobStatus]
    # For the next page; None on the last.
    cursor: str | None


class StoreStatus(Record):
    """A worker's prompt store, as of its last heartbeat."""

    kind: str
    used_bytes: int
    size_bytes: int
    hit_tokens: int
    # Empty while it works.
    fault: str


class WorkerInfo(Record):
    name: str
    # The fingerprint.
    model: str
    host: str
    pid: int
    slots: int
    parking_places: int
    context_limit: int
    lease_s: float
    draining: bool = False


class WorkerLoad(WorkerInfo):
    running: int
    parked: int
    # Whether it has a part in reading another worker's prompt.
    helping: bool = False
    store: StoreStatus | None = None


class QueueLoad(Record):
    fingerprint: str
    tenant: str
    priority: Priority
    queued: int
    # Running or parked.
    held: int
    parked: int = 0
    # How long the first job has been in the queue; 0 if there is none.
    head_wait_s: float


class TenantLoad(Record):
    name: str
    weight: float
    running: int
    # Totals since the tenant last had no job in Redis.
    prompt_tokens: int
    completion_tokens: int
    # Prompt and reply tokens, each fading with a time constant of a minute. Shares are ratios of this.
    recent_tokens: float


class ModelTotals(Record):
    """Counts that only rise, for as long as Redis keeps its data. A token counts once, however often it is replayed."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    finished: int = 0
    failed: int = 0
    canceled: int = 0
    # Workers that did not leave in good order, and their jobs that went back to a queue.
    lost_workers: int = 0
    failovers: int = 0


@dataclass(frozen=True)
class Snapshot:
    # Fingerprint to name, for every version that Redis knows.
    models: dict[str, str]
    # By name.
    routes: dict[str, Route]
    totals: dict[str, ModelTotals]
    # By fingerprint: the prompt tokens that queued and running jobs have yet to have read.
    unread_tokens: dict[str, int]
    workers: list[WorkerLoad]
    queues: list[QueueLoad]
    tenants: list[TenantLoad]
    # Of the Redis server. A limit of 0 is none.
    memory_bytes: int
    memory_limit_bytes: int
