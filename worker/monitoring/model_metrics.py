"""The figures that engine, cache and drafters keep anyway. They are read at each scrape, so a step pays nothing."""

from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from bonsaiq.native.engine import Engine
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.monitoring.metrics import PREFIX
from bonsaiq.worker.split.kit import SplitCounts


class EngineMetrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._build = {"version": version("bonsaiq"), "instruction_set": engine.instruction_set}

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily(f"{PREFIX}build", "The release, and the kernels that it chose.", self._build)
        stages = CounterMetricFamily(f"{PREFIX}stage_seconds", "Time in each stage of a step.", labels=["stage"])
        for stage, seconds in self._stage_seconds().items():
            stages.add_metric([stage], seconds)
        yield stages

    def _stage_seconds(self) -> dict[str, float]:
        return self._engine.stage_seconds()


class ModelMetrics(EngineMetrics):
    def __init__(self, engine: Engine, runner: Runner) -> None:
        super().__init__(engine)
        self._runner = runner
        self._sizes = engine.part_sizes(engine.all_layers)

    def _stage_seconds(self) -> dict[str, float]:
        times = self._runner.times
        own = {"sampling": times.sample_s, "mask": times.mask_s, "draft": times.draft_s}
        own |= {"store": self._runner.cache.store_s, "tower": self._runner.tower_turns.busy_s}
        return super()._stage_seconds() | own

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        cache, drafts = self._runner.cache.tier, self._runner.draft_counts
        pages = cache.pages
        store = self._runner.cache.store
        hits = CounterMetricFamily(f"{PREFIX}cache_hit_tokens", "Prompt tokens found, by tier.", labels=["tier"])
        hits.add_metric(["memory"], cache.stats.memory_hit_tokens)
        hits.add_metric(["store"], cache.stats.fetched_tokens)
        yield hits
        held = GaugeMetricFamily(f"{PREFIX}cache_bytes", "What each tier holds.", labels=["tier"])
        page_bytes, state_bytes = self._sizes.page_bytes, self._sizes.state_bytes
        held.add_metric(
            ["memory"], (pages.size - pages.free) * page_bytes + len(cache.states.checkpoints) * state_bytes
        )
        held.add_metric(["store"], store.link.store.quota.used_bytes if store else 0)
        yield held
        for name, summary, count in (
            ("kv_cache_usage_perc", "The part of the KV pages that jobs hold, from 0 to 1.", cache.pages_of_jobs),
            ("kv_cache_filled_perc", "The part that jobs or the prefix cache hold.", pages.size - pages.free),
        ):
            yield GaugeMetricFamily(PREFIX + name, summary, count / pages.size)
        for name, summary, count in (
            ("prefix_cache_queries", "Prompt tokens looked up in the cache.", cache.stats.queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found there.", cache.stats.hit_tokens),
            ("suffix_moved_tokens", "Prompt tokens moved by suffix reuse.", cache.stats.moved_tokens),
            ("cache_evicted_pages", "KV pages evicted.", cache.stats.evicted_pages),
            ("cache_evicted_checkpoints", "Recurrent checkpoints evicted.", cache.states.evictions),
        ):
            yield CounterMetricFamily(PREFIX + name, summary, count)

        for name, summary, counts in (
            ("draft_tokens", "Drafted tokens that a step verified.", drafts.verified),
            ("draft_accepted_tokens", "Drafted tokens that the sampler drew too.", drafts.accepted),
        ):
            family = CounterMetricFamily(PREFIX + name, summary, labels=["source", "depth"])
            for (source, depth), count in sorted(counts.copy().items()):
                family.add_metric([source, str(depth)], count)
            yield family
        yield from self._split_metrics()

    def _split_metrics(self) -> Iterator[Metric]:
        kit = self._runner.splitter.kit if self._runner.splitter else None
        counts = kit.counts if kit else SplitCounts()
        tokens = CounterMetricFamily(f"{PREFIX}split_tokens", "Prompt tokens read with others.", labels=["role"])
        tokens.add_metric(["owner"], counts.owned_tokens)
        tokens.add_metric(["partner"], counts.helped_tokens)
        yield tokens
        for name, summary, count in (
            ("split_helping_seconds", "Time spent computing for other workers' jobs.", counts.helping_s),
            ("split_breaks", "Times that a prompt of its own lost a partner or a message.", counts.breaks),
            ("split_sent_bytes", "Rows, KV and states sent through Redis.", kit.wire.sent_bytes if kit else 0),
        ):
            yield CounterMetricFamily(PREFIX + name, summary, count)
