"""A worker's Prometheus metrics. What clients see (latencies, queue lengths) is measured by the API."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.registry import Collector

PREFIX = "bonsaiq_worker_"

State = Literal["loading", "connecting", "serving", "draining", "stuck"]
STATES: tuple[State, ...] = get_args(State)

_STEP_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_EXCHANGE_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1)
_WAIT_BUCKETS_S = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 7200)


class WorkerMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace=PREFIX.rstrip("_"), registry=registry)

        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, summary, labels, registry=registry)

        def gauge(name: str, summary: str, *labels: str) -> Gauge:
            return Gauge(PREFIX + name, summary, labels, registry=registry)

        def histogram(name: str, summary: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", summary, buckets=buckets, registry=registry)

        # The worker puts its own here, once the model is loaded.
        self.state: Callable[[], State] = lambda: "loading"
        states = gauge("state", "1 for the state that the worker is in.", "state")
        for state in STATES:
            states.labels(state).set_function(partial(self._is_in, state))

        self.slots = gauge("slots", "Jobs that can run at once.", "model", "fingerprint")
        self.threads = gauge("threads", "Threads that its steps use, or last used.")
        self.running = gauge("num_requests_running", "Jobs in a slot.")
        self.parked = gauge("num_requests_parked", "Jobs that have yielded their slot.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens computed, replays included.")
        self.generation_tokens = counter("generation_tokens", "Reply tokens drawn.")
        self.jobs = counter("jobs", "Jobs that left this worker.", "outcome")
        for outcome in ("finished", "failed", "released"):
            self.jobs.labels(outcome)  # a series that begins at 1 would hide its first rise
        self.preemptions = counter("num_preemptions", "Times that a job was parked.")
        self.resumes = counter("resumes", "Jobs continued from another attempt's log.")
        self.step = histogram("step", "One step of the model.", _STEP_BUCKETS_S)
        self.exchange = histogram("redis", "A call to Redis, less the steps that ran meanwhile.", _EXCHANGE_BUCKETS_S)
        self.queue_time = histogram("request_queue_time", "From the queue to a slot.", _WAIT_BUCKETS_S)

    def _is_in(self, state: State) -> bool:
        return self.state() == state

    @contextlib.contextmanager
    def collecting(self, collector: Collector) -> Iterator[None]:
        self.registry.register(collector)
        try:
            yield
        finally:
            self.registry.unregister(collector)
