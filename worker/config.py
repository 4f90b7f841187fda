"""A worker's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from bonsaiq.native.engine import Device, KvType
from bonsaiq.protocol.images import DEFAULT_IMAGE_TOKENS, MAX_IMAGE_TOKENS
from bonsaiq.settings import Flag, ServiceConfig
from bonsaiq.worker.cache.store.location import parse_location, parse_size
from bonsaiq.worker.drafts import MAX_DRAFT_ROWS

MODEL_FORMS = "A .gguf file, a Hugging Face folder, or owner/repo, to which @REVISION and :QUANT may be added."

# `inspect` and `bench` take these too.
ModelFlag = Annotated[str, Flag(MODEL_FORMS)]
MtpFlag = Annotated[str | None, Flag("A GGUF file with an MTP head, or owner/repo:QUANT.", metavar="MODEL")]
MmprojFlag = Annotated[
    str | None, Flag("The vision tower's GGUF file. Default: the model's own, if it has one.", metavar="FILE|none")
]
ImageTokensFlag = Annotated[int, Flag("The tokens that an image is scaled down to.", min=1, max=MAX_IMAGE_TOKENS)]
ThreadsFlag = Annotated[int | None, Flag("Threads of a worker. Default: its share of the cores.", min=1)]
KvTypeFlag = Annotated[KvType, Flag("How the KV cache is stored.")]


def _check_name(name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= 200):
        raise ValueError("a name is 1 to 200 printable characters")


def _check_draft(draft: str) -> None:
    if draft not in ("auto", *map(str, range(MAX_DRAFT_ROWS + 1))):
        raise ValueError(f"give auto, or a number from 0 to {MAX_DRAFT_ROWS}")


def _check_memory(size: str) -> None:
    try:
        parse_size(size)
    except ValueError:
        raise ValueError("give a size such as 800MB, 16G or 1TiB") from None


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """The settings from which a worker's memory is planned."""

    slots: Annotated[int, Flag("Jobs that run at once on a worker.", min=1, max=256)] = 2
    parking_places: Annotated[int, Flag("Pre-empted jobs that a worker keeps. 0 never pre-empts.", min=0, max=256)] = 3
    ctx_size: Annotated[int | None, Flag("Tokens per request. Default: the most that fit, up to 32,768.", min=1)] = None
    memory_limit: Annotated[
        str | None,
        Flag("Plan for no more memory than this. Default: all there is.", metavar="SIZE", check=_check_memory),
    ] = None
    threads: ThreadsFlag = None
    kv_type: KvTypeFlag = "q8"
    device: Annotated[Device, Flag("Where the model runs. cuda is experimental: not yet run on a GPU.")] = "cpu"
    checkpoints: Annotated[
        int | None,
        Flag("Recurrent states that the prefix cache keeps. Default: by the memory at hand.", min=0, max=65536),
    ] = None
    draft: Annotated[
        str,
        Flag(
            "Tokens guessed ahead in a step. It changes speed, never a reply.",
            metavar=f"auto|0..{MAX_DRAFT_ROWS}",
            check=_check_draft,
        ),
    ] = "auto"
    cache_store: Annotated[
        str | None,
        Flag(
            "Where prompts that were read are kept: a folder, or s3://BUCKET/PREFIX. Default: in --data-dir.",
            metavar="URL|none",
            check=parse_location,
        ),
    ] = None
    split_prefill: Annotated[
        Literal["auto", "off"], Flag("Whether idle workers read a long prompt together. It never changes a reply.")
    ] = "auto"
    # How many workers share the machine's cores and memory.
    one_of: Annotated[int, Flag(min=1, hidden=True)] = 1

    @property
    def plan_options(self) -> dict[str, Any]:
        """The keyword arguments of `plan_memory` and `load`."""
        same = ("slots", "parking_places", "ctx_size", "threads", "kv_type", "device", "checkpoints")
        rows = MAX_DRAFT_ROWS if self.draft == "auto" else int(self.draft)
        stores = None if self.cache_store is None else parse_location(self.cache_store) is not None
        derived = {"max_draft_rows": rows, "share": 1 / self.one_of, "stores": stores}
        derived["splits"] = self.split_prefill == "auto"
        derived["memory_limit"] = parse_size(self.memory_limit) if self.memory_limit else None
        return {name: getattr(self, name) for name in same} | derived


@dataclass(frozen=True, kw_only=True)
class _Source:
    model: ModelFlag
    mtp: MtpFlag = None
    mmproj: MmprojFlag = None
    image_max_tokens: ImageTokensFlag = DEFAULT_IMAGE_TOKENS
    chat_template: Annotated[Path | None, Flag("A Jinja file, or chatml, instead of the model's template.")] = None
    name: Annotated[str | None, Flag("What clients call the model. Default: its own name.", check=_check_name)] = None


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(ServiceConfig, Sizing, _Source):
    lease_s: Annotated[float, Flag("Seconds until a dead or stuck worker's jobs go to another.", min=0.5, max=3600)] = (
        15
    )
    data_dir: Annotated[
        Path | None, Flag("Holds the prompt store, and the jobs of serve's Redis. Default: the user's data folder.")
    ] = None
    cache_store_size: Annotated[
        str, Flag("The most that the prompt store holds.", metavar="SIZE", check=parse_size)
    ] = "20GB"
    cache_store_ttl_s: Annotated[
        float, Flag("Seconds that a stored prompt stays after its last use.", min=1, max=1e9)
    ] = 604_800
    cache_store_secret: Annotated[
        str, Flag("Workers with the same one share stored prompts. Default: one made in --data-dir.", secret=True)
    ] = ""
    metrics_port: Annotated[int | None, Flag("Serve a worker's metrics and probes here.", min=1, max=65535)] = None
    metrics_host: Annotated[str, Flag("The address for --metrics-port.")] = "127.0.0.1"
    # Its file, in a folder of the workers that share its cores.
    cores_file: Annotated[Path | None, Flag(hidden=True)] = None
    numa_node: Annotated[int | None, Flag(min=0, hidden=True)] = None
