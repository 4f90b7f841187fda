"""How much of a model a token uses. With experts that is far less than the model holds."""

from dataclasses import dataclass

from bonsaiq.models.architecture import Experts
from bonsaiq.models.description import Model
from bonsaiq.models.roles import EMBEDDING, OUTPUT, split_name

_LOOKED_UP = {EMBEDDING, "per_layer_token_embd.weight", "position_embd.weight", "token_types.weight"}


def active_share(model: Model, name: str) -> float:
    """Of one tensor. A row of a table counts as nothing, and so does an MTP head."""
    layer, role = split_name(name)
    layers = model.architecture.layers
    if layer is None:
        is_head = name == EMBEDDING and OUTPUT not in model.tensors and not model.card.encoder
        return float(is_head or name not in _LOOKED_UP)
    if layer == len(layers):
        return 0.0
    ffn = layers[layer].ffn
    return ffn.used / ffn.count if isinstance(ffn, Experts) and "_exps." in role else 1.0


def active_weights(model: Model) -> int:
    return round(sum(active_share(model, name) * each.rows * each.columns for name, each in model.tensors.items()))


def read_share(share: float, rows: int) -> float:
    """A step reads an expert once if any of its rows chooses it. This takes the rows to choose at random."""
    return 1 - (1 - share) ** rows


@dataclass(frozen=True)
class WeightReads:
    """The bytes of weights that a step reads."""

    # Pairs of an active share and the bytes that have it.
    parts: tuple[tuple[float, int], ...]

    @classmethod
    def of(cls, model: Model, bytes_by_name: dict[str, int]) -> "WeightReads":
        totals: dict[float, int] = {}
        for name, size_bytes in bytes_by_name.items():
            if share := active_share(model, name):
                totals[share] = totals.get(share, 0) + size_bytes
        return cls(tuple(totals.items()))

    def for_rows(self, rows: int) -> float:
        return sum(read_share(share, rows) * size_bytes for share, size_bytes in self.parts)
