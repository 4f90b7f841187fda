"""Prometheus metrics: what this process saw itself, and the whole fleet as Redis has it at the scrape."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bonsaiq.queue.health import Fault
from bonsaiq.queue.records import ModelTotals, Priority, Snapshot
from bonsaiq.queue.tenant_names import account_of

# A token takes milliseconds on a small model, and a prompt many minutes on a large one.
_TOKEN_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_WAIT_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
# Not a valid tenant name, so no real tenant hides behind it.
_UNLISTED = "(other)"

_Combine = Callable[[list[float]], float]


class ReplyClock:
    """Times one reply on a dialect route."""

    def __init__(self, first_token: Histogram, between_tokens: Histogram, whole: Histogram, arrival: float) -> None:
        self._first_token, self._between_tokens, self._whole = first_token, between_tokens, whole
        self._arrival = arrival
        self._last_token: float | None = None

    def tokens_came(self, count: int) -> None:
        now = time.monotonic()
        for _ in range(count):
            if self._last_token is None:
                self._first_token.observe(now - self._arrival)
            else:
                self._between_tokens.observe(now - self._last_token)
            self._last_token = now

    def reply_ended(self) -> None:
        self._whole.observe(time.monotonic() - self._arrival)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(namespace="bonsaiq", registry=self._registry)
        self._responses = Counter(
            "bonsaiq_http_responses", "Responses of this process.", ["route", "status"], registry=self._registry
        )
        self._redis_fault = Gauge(
            "bonsaiq_redis_fault", "1 for the reason why Redis refuses new jobs.", ["fault"], registry=self._registry
        )
        self._latencies = [
            Histogram(f"bonsaiq_{name}_seconds", meaning, ["model"], registry=self._registry, buckets=buckets)
            for name, meaning, buckets in (
                ("time_to_first_token", "From a request's arrival to its first token.", _WAIT_BUCKETS_S),
                ("inter_token_latency", "From one token of a reply to the next.", _TOKEN_BUCKETS_S),
                ("e2e_request_latency", "From a request's arrival to the end of its reply.", _WAIT_BUCKETS_S),
            )
        ]

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def clock(self, model: str, arrival: float) -> ReplyClock:
        first_token, between_tokens, whole = (histogram.labels(model) for histogram in self._latencies)
        return ReplyClock(first_token, between_tokens, whole, arrival)

    def render(self, fault: Fault | None, snapshot: Snapshot | None, listed_tenants: Collection[str]) -> bytes:
        for kind in Fault:
            self._redis_fault.labels(kind).set(kind is fault)
        return generate_latest(self._registry) + generate_latest(_FleetCollector(snapshot, listed_tenants))


class _FleetCollector(Collector):
    """Every replica reports the same figures, so a query takes their max."""

    def __init__(self, snapshot: Snapshot | None, listed_tenants: Collection[str]) -> None:
        self._snapshot = snapshot
        self._listed_tenants = listed_tenants

    def collect(self) -> Iterator[Metric]:
        fleet = self._snapshot
        yield GaugeMetricFamily("bonsaiq_redis_up", "Whether Redis answered this scrape.", value=fleet is not None)
        if fleet is None:
            return
        yield GaugeMetricFamily("bonsaiq_redis_memory_bytes", "Memory that Redis uses.", fleet.memory_bytes)
        yield GaugeMetricFamily("bonsaiq_redis_memory_limit_bytes", "Its maxmemory, or 0.", fleet.memory_limit_bytes)
        yield from _model_gauges(fleet)
        yield from _model_counters(fleet)
        yield from _tenant_gauges(fleet, self._listed_tenants)


def _model_gauges(fleet: Snapshot) -> Iterator[Metric]:
    def name_of(fingerprint: str) -> str:
        return fleet.models.get(fingerprint, fingerprint)

    ready = [worker for worker in fleet.workers if not worker.draining]
    interactive = [queue for queue in fleet.queues if queue.priority == "interactive"]
    for name, meaning, values in (
        ("workers", "Workers that take jobs.", [(worker.model, 1) for worker in ready]),
        ("slots", "Slots of those workers.", [(worker.model, worker.slots) for worker in ready]),
        ("workers_helping", "Those that read another's prompt.", [(worker.model, worker.helping) for worker in ready]),
        ("prompt_tokens_waiting", "What queued and running jobs have yet to read.", list(fleet.unread_tokens.items())),
        ("num_requests_waiting", "Queued jobs.", [(q.fingerprint, q.queued) for q in fleet.queues]),
        ("num_interactive_requests_waiting", "Less background ones.", [(q.fingerprint, q.queued) for q in interactive]),
        ("num_requests_running", "Running or parked jobs.", [(q.fingerprint, q.held) for q in fleet.queues]),
    ):
        named = (((name_of(fingerprint),), value) for fingerprint, value in values)
        yield _gauge(name, meaning, {"model": fleet.models.values()}, named)
    yield _gauge(
        "oldest_wait_seconds",
        "The longest wait of a job at the head of a queue.",
        {"model": fleet.models.values(), "priority": get_args(Priority)},
        (((name_of(queue.fingerprint), queue.priority), queue.head_wait_s) for queue in fleet.queues),
        max,
    )


def _model_counters(fleet: Snapshot) -> Iterator[Metric]:
    totals = {model: fleet.totals.get(model, ModelTotals()) for model in sorted(fleet.models.values())}
    for name, meaning, field in (
        ("prompt_tokens", "Prompt tokens, less those found in a cache.", "prompt_tokens"),
        ("generation_tokens", "Reply tokens drawn.", "completion_tokens"),
        ("lost_workers", "Workers that died, hung or were cut off.", "lost_workers"),
        ("failovers", "Jobs that went back to a queue for that reason.", "failovers"),
    ):
        counter = CounterMetricFamily(f"bonsaiq_{name}", meaning, labels=["model"])
        for model, total in totals.items():
            counter.add_metric([model], getattr(total, field))
        yield counter
    jobs = CounterMetricFamily("bonsaiq_jobs", "Jobs that have ended.", labels=["model", "status"])
    for (model, total), status in itertools.product(totals.items(), ("finished", "failed", "canceled")):
        jobs.add_metric([model, status], getattr(total, status))
    yield jobs


def _tenant_gauges(fleet: Snapshot, listed: Collection[str]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, values: Iterable[tuple[str, float]], combine: _Combine = sum) -> Metric:
        accounts = ((account_of(tenant), value) for tenant, value in values)
        labelled = (((account if account in listed else _UNLISTED,), value) for account, value in accounts)
        return _gauge(f"tenant_{name}", meaning, {"tenant": [*listed, _UNLISTED]}, labelled, combine)

    recent = {tenant.name: tenant.recent_tokens for tenant in fleet.tenants}
    running = {tenant.name: tenant.running for tenant in fleet.tenants}
    all_recent = sum(recent.values()) or 1
    unserved = [queue for queue in fleet.queues if queue.priority == "interactive" and not running.get(queue.tenant)]
    yield gauge("requests_waiting", "Queued jobs.", ((queue.tenant, queue.queued) for queue in fleet.queues))
    yield gauge("requests_running", "Jobs in a slot.", running.items())
    yield gauge("tokens_per_minute", "Prompt and reply tokens of about the last minute.", recent.items())
    yield gauge("share", "Their part of all such tokens.", ((name, part / all_recent) for name, part in recent.items()))
    yield gauge(
        "unserved_seconds",
        "The wait of the next interactive job of a tenant that holds no slot.",
        ((queue.tenant, queue.head_wait_s) for queue in unserved),
        max,
    )


def _gauge(
    name: str,
    meaning: str,
    labels: Mapping[str, Iterable[str]],
    values: Iterable[tuple[tuple[str, ...], float]],
    combine: _Combine = sum,
) -> Metric:
    """What `labels` lists reads 0 when it has nothing to count, which a query cannot get from a missing series."""
    groups: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
    for key, value in (*((key, 0) for key in itertools.product(*labels.values())), *values):
        groups[key].append(value)
    gauge = GaugeMetricFamily(f"bonsaiq_{name}", meaning, labels=list(labels))
    for key, group in sorted(groups.items()):
        gauge.add_metric(key, combine(group))
    return gauge
