"""Prometheus metrics: what this process saw itself, and the whole fleet as Redis has it at the scrape."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bonsaiq.api.auth import account_of
from bonsaiq.queue.records import ModelTotals, Snapshot

# A token takes milliseconds on a small model, and a prompt many minutes on a large one.
_TOKEN_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_WAIT_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
# Not a valid tenant name, so no real tenant hides behind it.
_UNLISTED = "(other)"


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
        self._registry = CollectorRegistry()
        ProcessCollector(namespace="bonsaiq", registry=self._registry)
        self._responses = Counter(
            "bonsaiq_http_responses", "Responses of this process.", ["route", "status"], registry=self._registry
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

    def render(self, snapshot: Snapshot | None, listed_tenants: Collection[str]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_FleetCollector(snapshot, listed_tenants))


class _FleetCollector(Collector):
    def __init__(self, snapshot: Snapshot | None, listed_tenants: Collection[str]) -> None:
        self._snapshot = snapshot
        self._listed_tenants = listed_tenants

    def collect(self) -> Iterator[Metric]:
        fleet = self._snapshot
        yield GaugeMetricFamily("bonsaiq_redis_up", "Whether Redis answered this scrape.", value=fleet is not None)
        if fleet is None:
            return

        def by_model(name: str, meaning: str, values: Iterable[tuple[str, float]]) -> Metric:
            # A model with nothing to count reads 0, which a query cannot get from a missing series.
            named = [(fleet.models.get(fingerprint, fingerprint), value) for fingerprint, value in values]
            return _gauge(name, meaning, "model", [*((model, 0) for model in fleet.models.values()), *named])

        ready = [worker for worker in fleet.workers if not worker.draining]
        yield by_model("workers", "Workers that take jobs.", ((worker.model, 1) for worker in ready))
        yield by_model("slots", "Slots of those workers.", ((worker.model, worker.slots) for worker in ready))
        yield by_model("num_requests_waiting", "Queued jobs.", ((q.fingerprint, q.queued) for q in fleet.queues))
        yield by_model(
            "num_requests_running", "Running or parked jobs.", ((q.fingerprint, q.held) for q in fleet.queues)
        )

        prompt = CounterMetricFamily("bonsaiq_prompt_tokens", "Prompt tokens read.", labels=["model"])
        generated = CounterMetricFamily("bonsaiq_generation_tokens", "Reply tokens drawn.", labels=["model"])
        jobs = CounterMetricFamily("bonsaiq_jobs", "Jobs that have ended.", labels=["model", "status"])
        for model in sorted({*fleet.totals, *fleet.models.values()}):
            totals = fleet.totals.get(model, ModelTotals())
            prompt.add_metric([model], totals.prompt_tokens)
            generated.add_metric([model], totals.completion_tokens)
            for status in ("finished", "failed", "canceled"):
                jobs.add_metric([model, status], getattr(totals, status))
        yield from (prompt, generated, jobs)

        waiting = [(self._label(queue.tenant), queue.queued) for queue in fleet.queues]
        yield _gauge("tenant_requests_waiting", "Queued jobs.", "tenant", waiting)
        recent_tokens = sum(tenant.recent_tokens for tenant in fleet.tenants) or 1
        shares = [(self._label(tenant.name), tenant.recent_tokens / recent_tokens) for tenant in fleet.tenants]
        yield _gauge("tenant_share", "Part of the tokens of about the last minute.", "tenant", shares)

    def _label(self, tenant: str) -> str:
        account = account_of(tenant)
        return account if account in self._listed_tenants else _UNLISTED


def _gauge(name: str, meaning: str, label: str, values: Sequence[tuple[str, float]]) -> Metric:
    totals: defaultdict[str, float] = defaultdict(float)
    for key, value in values:
        totals[key] += value
    gauge = GaugeMetricFamily(f"bonsaiq_{name}", meaning, labels=[label])
    for key, total in sorted(totals.items()):
        gauge.add_metric([key], total)
    return gauge
