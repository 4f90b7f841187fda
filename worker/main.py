"""One worker process, from its settings to its exit."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bonsaiq.models.architecture import Architecture
from bonsaiq.models.description import Model
from bonsaiq.native.engine import NUMERICS_VERSION
from bonsaiq.protocol.card import ModelCard
from bonsaiq.queue.connection import connect, probe_redis, wait_for_redis
from bonsaiq.queue.data_folder import default_data_dir
from bonsaiq.queue.records import StoreStatus
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.queue.wire import Wire
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.cache.store.health import Health
from bonsaiq.worker.cache.store.location import parse_size
from bonsaiq.worker.cache.store.opening import open_store
from bonsaiq.worker.cache.store.store import Store
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.encode.runner import EncodeRunner
from bonsaiq.worker.fleet.probes import ProbeServer
from bonsaiq.worker.fleet.rq_worker import SlotWorker
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.cores import CoreShare
from bonsaiq.worker.model.loading import LoadedModel, load
from bonsaiq.worker.model.machine import usable_cores
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from bonsaiq.worker.monitoring.model_metrics import EngineMetrics, ModelMetrics
from bonsaiq.worker.monitoring.store_metrics import StoreMetrics
from bonsaiq.worker.stepper import Stepper
from bonsaiq.worker.version import identify

log = logging.getLogger(__name__)

# How long a thread that parses a large grammar may keep a step waiting for the interpreter.
_SWITCH_INTERVAL_S = 0.0005
# What the prompt store gets to catch up once the last job has left.
_LAST_WRITES_S = 10.0


def run(
    config: WorkerConfig, describe: Callable[[WorkerConfig], Model], announce: Callable[[ModelCard, Tokenizer], None]
) -> None:
    """Serves until it is stopped. `describe` finds the model; it and `announce` judge what only the API's code can."""
    probe_redis(config.redis_url)  # a bad URL or password should not wait for the model to load
    health = Health()
    store = _open_store(config, health)  # or a wrong store
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    metrics = WorkerMetrics()
    if config.metrics_port is not None:
        ProbeServer(config.metrics_host, config.metrics_port, metrics)

    loaded, architecture, card, version = _load(config, describe(config))
    if config.cache_store is None:
        os.umask(0o077)  # all in the data folder is private, and the store's library takes no mode
    with contextlib.ExitStack() as stack:
        stack.callback(loaded.close)
        if store and not loaded.plan.stores:
            store.close()
            store = None
            if not card.encoder:
                log.warning(
                    "No prompts are stored, since the context leaves less than the %d MB that this takes; "
                    "lower --ctx-size, or name a --cache-store",
                    loaded.plan.store_bytes / 1e6,
                )
        if store:
            stack.callback(store.close)
            if config.device == "cpu":
                store.keep_within(loaded.plan.available_bytes - loaded.plan.total_bytes)
        stepper: Stepper
        if card.encoder:
            stepper = EncodeRunner(loaded, card.encoder, architecture)
            worker = SlotWorker(config, stepper, card, version, metrics)
            stack.enter_context(metrics.collecting(EngineMetrics(loaded.engine)))
        else:
            # Less than the fingerprint, since a model's name and template change no KV.
            identity = f"{version.weights} {config.kv_type} {config.device} {NUMERICS_VERSION}"
            identity += f" {card.images.tower}" if card.images else ""
            wire = _open_wire(config, loaded, stack)
            stepper = runner = Runner(
                loaded, fixed_drafts=config.draft != "auto", store=store, identity=identity, wire=wire
            )
            stack.callback(runner.close)
            worker = SlotWorker(
                config, runner, card, version, metrics, lambda: _store_status(store, health, runner), runner.splitter
            )
            stack.enter_context(metrics.collecting(ModelMetrics(loaded.engine, runner)))
            stack.enter_context(metrics.collecting(StoreMetrics(store, health)))
        metrics.threads.set(loaded.plan.threads)
        if config.cores_file and config.device == "cpu":
            worker.set_busy = stack.enter_context(_share_cores(config.cores_file, loaded, metrics)).set_busy
        gc.collect()
        gc.freeze()  # what loading made never dies, and scanning it would pause a step
        wait_for_redis(config.redis_url)
        log.info("Worker %s serves %s: %d slots of %d tokens", worker.name, card.name, config.slots, card.context_limit)
        if store:
            _log_store(config)
        announce(card, loaded.tokenizer)
        worker.work()
        stepper.write_out(_LAST_WRITES_S)


def _share_cores(path: Path, loaded: LoadedModel, metrics: WorkerMetrics) -> contextlib.closing[CoreShare]:
    def use_threads(threads: int) -> None:
        loaded.use_threads(threads)
        metrics.threads.set(threads)

    return contextlib.closing(CoreShare(path, usable_cores(), loaded.plan.threads, use_threads))


def _open_store(config: WorkerConfig, health: Health) -> Store | None:
    data_dir, size = config.data_dir or default_data_dir(), parse_size(config.cache_store_size)
    return open_store(
        config.cache_store, data_dir, config.cache_store_secret, health, size=size, ttl_s=config.cache_store_ttl_s
    )


def _open_wire(config: WorkerConfig, loaded: LoadedModel, stack: contextlib.ExitStack) -> Wire | None:
    if loaded.plan.splits:
        return stack.enter_context(contextlib.closing(Wire(connect(config.redis_url), config.lease_s)))
    if config.split_prefill == "auto":
        log.info("This worker reads prompts alone: split prefill needs a CPU, three layers and some spare memory")
    return None


def _log_store(config: WorkerConfig) -> None:
    log.info("Prompts are stored in %s", config.cache_store or config.data_dir or default_data_dir())
    if config.cache_store and not config.cache_store_secret.strip():
        log.info("Only workers with this --data-dir share them; give others the same --cache-store-secret")


def _store_status(store: Store | None, health: Health, runner: Runner) -> StoreStatus | None:
    fault = next(iter(health.failing.copy().values()), "")
    if not (store or fault):
        return None
    kind, used, size = (store.kind, store.quota.used_bytes, store.quota.size) if store else ("none", 0, 0)
    return StoreStatus(
        kind=kind, used_bytes=used, size_bytes=size, hit_tokens=runner.cache.tier.stats.fetched_tokens, fault=fault
    )


def _load(config: WorkerConfig, described: Model) -> tuple[LoadedModel, Architecture, ModelCard, ModelVersion]:
    """Nothing that it returns keeps the model's files open."""
    loaded = load(described, **config.plan_options)
    return loaded, described.architecture, *identify(config, described, loaded.card.context_limit)
