"""What a worker publishes of its model. It needs no loaded weights, so `serve` can list a model that is not running."""

from bonsaiq.models.description import Model
from bonsaiq.models.identity import format1_weights, model_digest, tower_digest
from bonsaiq.native.engine import NUMERICS_VERSION
from bonsaiq.protocol.card import ModelCard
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
    return card, version
