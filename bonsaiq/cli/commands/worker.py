"""`bonsaiq worker`."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from bonsaiq.cli.logs import LogFormat, set_up_logging
from bonsaiq.cli.service import DEFAULT_DRAIN_TIMEOUT_S, DrainTimeout, RedisUrl, refuse_nan
from bonsaiq.models import description
from bonsaiq.models.load import load_model
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS

log = logging.getLogger(__name__)
app = typer.Typer(add_completion=False)

DEFAULT_SLOTS = 2
DEFAULT_PARKING_PLACES = 3
DEFAULT_LEASE_S = 15.0


def _a_name(value: str | None) -> str | None:
    if value is not None and not (value.strip() and value.isprintable() and len(value) <= 200):
        raise typer.BadParameter("a name is 1 to 200 printable characters")
    return value


def _a_depth(value: str) -> str:
    if value not in ("auto", *map(str, range(MAX_DRAFT_ROWS + 1))):
        raise typer.BadParameter(f"give auto, or a number from 0 to {MAX_DRAFT_ROWS}")
    return value


def describe(model: str, mtp: str | None, chat_template: Path | None) -> description.Model:
    """Fetches the model and reads its headers. A template file that does not compile is refused here."""
    described = load_model(model, mtp, chat_template)
    if chat_template:
        from bonsaiq.api.chat import template

        template.ChatTemplate(described.card.chat_template or "", {}).check()
    return described


def draft_rows(draft: str) -> int:
    return MAX_DRAFT_ROWS if draft == "auto" else int(draft)


Model = Annotated[
    str,
    typer.Option(envvar="BONSAIQ_MODEL", help="A .gguf file, a Hugging Face folder, owner/repo or owner/repo:QUANT."),
]
Mtp = Annotated[
    str | None,
    typer.Option(envvar="BONSAIQ_MTP", metavar="MODEL", help="A GGUF file with an MTP head, or owner/repo:QUANT."),
]
ChatTemplate = Annotated[
    Path | None,
    typer.Option(envvar="BONSAIQ_CHAT_TEMPLATE", help="A Jinja file to use instead of the model's template."),
]
Name = Annotated[
    str | None,
    typer.Option(envvar="BONSAIQ_NAME", callback=_a_name, help="What clients call the model. Default: its own name."),
]
Slots = Annotated[int, typer.Option(envvar="BONSAIQ_SLOTS", min=1, max=256, help="Jobs that run at once on a worker.")]
ParkingPlaces = Annotated[
    int,
    typer.Option(
        envvar="BONSAIQ_PARKING_PLACES", min=0, max=256, help="Pre-empted jobs that a worker keeps. 0 never pre-empts."
    ),
]
CtxSize = Annotated[
    int | None,
    typer.Option(
        envvar="BONSAIQ_CTX_SIZE", min=1, help="Tokens per request. Default: the most that fit, up to 32,768."
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(envvar="BONSAIQ_THREADS", min=1, help="Threads of a worker. Default: its share of the cores."),
]
KvType = Annotated[Literal["q8", "f16"], typer.Option(envvar="BONSAIQ_KV_TYPE", help="How the KV cache is stored.")]
Device = Annotated[
    Literal["cpu", "cuda"],
    typer.Option(envvar="BONSAIQ_DEVICE", help="Where the model runs. cuda is experimental: not yet run on a GPU."),
]
Checkpoints = Annotated[
    int | None,
    typer.Option(
        envvar="BONSAIQ_CHECKPOINTS",
        min=0,
        max=65536,
        help="Recurrent states that the prefix cache keeps. Default: by the memory at hand.",
    ),
]
Draft = Annotated[
    str,
    typer.Option(
        envvar="BONSAIQ_DRAFT",
        metavar=f"auto|0..{MAX_DRAFT_ROWS}",
        callback=_a_depth,
        help="Tokens guessed ahead in a step. It changes speed, never a reply.",
    ),
]
Lease = Annotated[
    float,
    typer.Option(
        envvar="BONSAIQ_LEASE",
        min=0.5,
        max=3600,
        callback=refuse_nan,
        help="Seconds until a dead or stuck worker's jobs go to another.",
    ),
]
MetricsPort = Annotated[
    int | None,
    typer.Option(envvar="BONSAIQ_METRICS_PORT", min=1, max=65535, help="Serve a worker's metrics and probes here."),
]
MetricsHost = Annotated[str, typer.Option(envvar="BONSAIQ_METRICS_HOST", help="The address for --metrics-port.")]


@app.command()
def worker(
    redis_url: RedisUrl,
    model: Model,
    mtp: Mtp = None,
    chat_template: ChatTemplate = None,
    name: Name = None,
    slots: Slots = DEFAULT_SLOTS,
    parking_places: ParkingPlaces = DEFAULT_PARKING_PLACES,
    ctx_size: CtxSize = None,
    threads: Threads = None,
    kv_type: KvType = "q8",
    device: Device = "cpu",
    checkpoints: Checkpoints = None,
    draft: Draft = "auto",
    lease: Lease = DEFAULT_LEASE_S,
    drain_timeout: DrainTimeout = DEFAULT_DRAIN_TIMEOUT_S,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = "text",
    # How `serve` tells a worker that it shares the machine.
    one_of: Annotated[int, typer.Option(min=1, hidden=True)] = 1,
) -> None:
    """Serve a model from the queue. SIGTERM drains; Ctrl-C hands the jobs back at once."""
    # Imported here, since `serve` imports this module for its options alone.
    from bonsaiq.models.digest import weights_digest
    from bonsaiq.native.engine import NUMERICS_VERSION
    from bonsaiq.native.gpu import open_gpu
    from bonsaiq.queue.connection import probe_redis, wait_for_redis
    from bonsaiq.queue.routing import ModelVersion
    from bonsaiq.worker.fleet.probes import ProbeServer
    from bonsaiq.worker.fleet.rq_worker import SlotWorker, WorkerSettings
    from bonsaiq.worker.generate.runner import Runner
    from bonsaiq.worker.model.loading import load
    from bonsaiq.worker.monitoring.metrics import WorkerMetrics
    from bonsaiq.worker.monitoring.model_metrics import ModelMetrics

    set_up_logging(log_format)
    probe_redis(redis_url)  # a bad URL or password should not wait for the model to load
    if device == "cuda":
        open_gpu()  # nor should a missing card
    metrics = WorkerMetrics()
    if metrics_port is not None:
        ProbeServer(metrics_host, metrics_port, metrics)

    described = describe(model, mtp, chat_template)
    loaded = load(
        described,
        slots=slots,
        parking_places=parking_places,
        ctx_size=ctx_size,
        threads=threads,
        kv_type=kv_type,
        device=device,
        checkpoints=checkpoints,
        max_draft_rows=draft_rows(draft),
        share=1 / one_of,
    )
    with contextlib.closing(loaded), contextlib.closing(Runner(loaded, fixed_drafts=draft != "auto")) as runner:
        card = loaded.card.model_copy(update={"name": name or loaded.card.name})
        # A folder's config.json is not among its weight files, yet it changes replies.
        weights = f"{weights_digest(described)} {described.architecture!r}"
        version = ModelVersion.of(card, weights=weights, kv_type=kv_type, device=device, numerics=NUMERICS_VERSION)
        settings = WorkerSettings(redis_url, slots, parking_places, lease, drain_timeout)
        rq_worker = SlotWorker(settings, runner, card, version, metrics)
        wait_for_redis(redis_url)
        log.info("Worker %s serves %s: %d slots of %d tokens", rq_worker.name, card.name, slots, card.context_limit)
        with metrics.collecting(ModelMetrics(loaded.engine, runner)):
            rq_worker.work()
