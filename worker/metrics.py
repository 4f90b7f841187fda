"""A worker's Prometheus metrics. What clients see (latencies, queue lengths) is measured by the API."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from bonsaiq.protocol.errors import BonsaiqError

_STEP_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_EXCHANGE_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1)
_WAIT_BUCKETS_S = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 7200)


class _StageSeconds(Collector):
    def __init__(self, read: Callable[[], Mapping[str, float]]) -> None:
        self._read = read

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("bonsaiq_worker_stage_seconds", "Time in each stage of a step.", labels=["stage"])
        for stage, seconds in self._read().items():
            family.add_metric([stage], seconds)
        yield family


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(f"bonsaiq_worker_{name}", summary, labels, registry=registry)

        def gauge(name: str, summary: str, *labels: str) -> Gauge:
            return Gauge(f"bonsaiq_worker_{name}", summary, labels, registry=registry)

        def histogram(name: str, summary: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"bonsaiq_worker_{name}_seconds", summary, buckets=buckets, registry=registry)

        self.slots = gauge("slots", "Jobs that can run at once.", "model", "fingerprint")
        self.running = gauge("num_requests_running", "Jobs in a slot.")
        self.parked = gauge("num_requests_parked", "Jobs that have yielded their slot.")
        self._pages = gauge("kv_cache_usage_perc", "The part of the KV pages that jobs hold, from 0 to 1.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens computed, replays included.")
        self.generation_tokens = counter("generation_tokens", "Reply tokens drawn.")
        self.jobs = counter("jobs", "Jobs that left this worker.", "outcome")
        self.preemptions = counter("num_preemptions", "Times that a job was parked.")
        self.resumes = counter("resumes", "Jobs continued from another attempt's log.")
        self.reaped = counter("reaped_workers", "Workers whose lapsed lease this one noticed.")
        self.step = histogram("step", "One step of the model.", _STEP_BUCKETS_S)
        self.exchange = histogram("redis", "The call to Redis that follows a step.", _EXCHANGE_BUCKETS_S)
        self.queue_time = histogram("request_queue_time", "From the queue to a slot.", _WAIT_BUCKETS_S)

    @contextlib.contextmanager
    def watching(
        self, stage_seconds: Callable[[], Mapping[str, float]], pages_in_use: Callable[[], float]
    ) -> Iterator[None]:
        """Reads the model's own figures at each scrape, for as long as the model is loaded."""
        stages = _StageSeconds(stage_seconds)
        self.registry.register(stages)
        self._pages.set_function(pages_in_use)
        try:
            yield
        finally:
            self.registry.unregister(stages)

    def serve(self, host: str, port: int) -> None:
        try:
            start_http_server(port, host, self.registry)
        except OSError as error:
            raise BonsaiqError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
