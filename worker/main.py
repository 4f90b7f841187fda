"""One worker process, from its settings to its exit."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable

from bonsaiq.models.description import Model
from bonsaiq.models.identity import format1_weights, model_digest
from bonsaiq.native.engine import NUMERICS_VERSION
from bonsaiq.protocol.card import ModelCard
from bonsaiq.queue.connection import probe_redis, wait_for_redis
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.fleet.probes import ProbeServer
from bonsaiq.worker.fleet.rq_worker import SlotWorker
from bonsaiq.worker.generate.runner import Runner
from bonsaiq.worker.model.loading import LoadedModel, load
from bonsaiq.worker.monitoring.metrics import WorkerMetrics
from bonsaiq.worker.monitoring.model_metrics import ModelMetrics

log = logging.getLogger(__name__)

# How long a thread that parses a large grammar may keep a step waiting for the interpreter.
_SWITCH_INTERVAL_S = 0.0005


def run(
    config: WorkerConfig, describe: Callable[[WorkerConfig], Model], announce: Callable[[ModelCard, Tokenizer], None]
) -> None:
    """Serves until it is stopped. `describe` finds the model; it and `announce` judge what only the API's code can."""
    probe_redis(config.redis_url)  # a bad URL or password should not wait for the model to load
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    metrics = WorkerMetrics()
    if config.metrics_port is not None:
        ProbeServer(config.metrics_host, config.metrics_port, metrics)

    loaded, card, version = _load(config, describe(config))
    with contextlib.closing(loaded), contextlib.closing(Runner(loaded, fixed_drafts=config.draft != "auto")) as runner:
        worker = SlotWorker(config, runner, card, version, metrics)
        gc.collect()
        gc.freeze()  # what loading made never dies, and scanning it would pause a step
        wait_for_redis(config.redis_url)
        log.info("Worker %s serves %s: %d slots of %d tokens", worker.name, card.name, config.slots, card.context_limit)
        announce(card, loaded.tokenizer)
        with metrics.collecting(ModelMetrics(loaded.engine, runner)):
            worker.work()


def _load(config: WorkerConfig, described: Model) -> tuple[LoadedModel, ModelCard, ModelVersion]:
    """Nothing that it returns keeps the model's files open."""
    loaded = load(described, **config.plan_options)
    card = loaded.card.model_copy(update={"name": config.name or loaded.card.name})
    version = ModelVersion.of(
        card,
        weights=model_digest(described),
        kv_type=config.kv_type,
        device=config.device,
        numerics=NUMERICS_VERSION,
        format1_weights=format1_weights(described),
    )
    return loaded, card, version
