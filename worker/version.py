"""What a worker publishes of its model. It needs no loaded weights, so `serve` can list a model that is not running."""

from collections import Counter

from bonsaiq.models.description import Model
from bonsaiq.models.identity import format1_weights, model_digest, tower_digest
from bonsaiq.native.engine import NUMERICS_VERSION
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.summary import Summary
from bonsaiq.queue.routing import ModelVersion
from bonsaiq.worker.config import WorkerConfig


def identify(config: WorkerConfig, described: Model, context_limit: int) -> tuple[ModelCard, ModelVersion]:
    card = described.card
    card = card.model_copy(update={"name": config.name or card.name, "context_limit": context_limit})
    if card.images and described.tower:
        images = card.images.model_copy(update={"tower": tower_digest(described.tower)})
        card = card.model_copy(update={"images": images})
    version = ModelVersion.of(
        card,
        weights=model_digest(described),
        kv_type=config.kv_type,
        device=config.device,
        numerics=NUMERICS_VERSION,
        format1_weights=format1_weights(described),
    )
    return card, version.model_copy(update={"summary": _summary(described, on_gpu=config.device == "cuda")})


def _summary(model: Model, *, on_gpu: bool) -> Summary:
    weights_by_type: Counter[str] = Counter()
    for tensor in model.tensors.values():
        weights_by_type[tensor.type.name] += tensor.rows * tensor.columns
    size_bytes = sum(tensor.size_bytes for tensor in model.tensors.values())
    return Summary(
        family=model.architecture.family,
        format="safetensors" if model.files[0].path.suffix == ".safetensors" else "gguf",
        width=model.architecture.width,
        parameters=weights_by_type.total(),
        size_bytes=size_bytes,
        gpu_bytes=size_bytes * on_gpu,
        weight_type=weights_by_type.most_common(1)[0][0],
    )
