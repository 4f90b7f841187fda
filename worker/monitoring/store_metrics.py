"""What the prompt store has done, and what is wrong with it."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bonsaiq.worker.cache.store.health import FAULTS, Health
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.monitoring.metrics import PREFIX


class StoreMetrics(Collector):
    def __init__(self, store: Store | None, health: Health) -> None:
        self._size = store.quota.size if store else 0
        self._health = health

    def collect(self) -> Iterator[Metric]:
        health, totals = self._health, self._health.totals
        yield GaugeMetricFamily(f"{PREFIX}store_size_bytes", "The most that the store may hold.", self._size)
        yield GaugeMetricFamily(f"{PREFIX}store_failing", "1 while reads, writes or sweeps fail.", bool(health.failing))
        for name, summary, count in (
            ("read_bytes", "Read from the store.", totals["read_bytes"]),
            ("written_bytes", "Written to the store.", totals["written_bytes"]),
            ("evicted_bytes", "Deleted for size or age.", totals["evicted_bytes"]),
            ("saved_seconds", "The estimated time to compute what was fetched, less the fetch.", totals["saved_s"]),
            ("write_seconds", "Spent encrypting and writing, beside the steps.", totals["write_s"]),
        ):
            yield CounterMetricFamily(f"{PREFIX}store_{name}", summary, count)
        faults = CounterMetricFamily(f"{PREFIX}store_faults", "Calls that failed, and lost objects.", labels=["fault"])
        for fault in FAULTS:
            faults.add_metric([fault], health.faults[fault])
        yield faults
