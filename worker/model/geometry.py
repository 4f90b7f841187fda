"""A model's description, in the engine's terms."""

from dataclasses import replace
from typing import Any

from bonsaiq.models.architecture import Architecture, Attention, LayerSpec
from bonsaiq.models.description import Model
from bonsaiq.native.engine import ACTIVATIONS, MIXERS, Geometry, TensorLayout


def engine_geometry(model: Model) -> Geometry:
    if not model.hadamard:
        return geometry_of(model.architecture)
    return geometry_of(model.architecture, model.hadamard.block_size, model.hadamard.grouped_values)


def geometry_of(a: Architecture, hadamard_block: int = 0, grouped_values: bool = False) -> Geometry:
    """The header's structs have the fields of the records, so one that it lacks is an error and never ignored."""
    fields = {name: value for name, value in vars(a).items() if name != "family"}
    return fields | {
        "layers": [_layer_fields(layer) for layer in a.all_layers],
        "layer_count": len(a.layers),
        "draft_head": bool(a.draft_head),
        "output_norm": vars(a.output_norm),
        "hadamard_block": hadamard_block,
        "grouped_values": grouped_values,
    }


def _layer_fields(layer: LayerSpec) -> dict[str, Any]:
    kind, mixer = "delta_net", vars(layer.mixer)
    if isinstance(layer.mixer, Attention):
        rope = dict(vars(layer.mixer.rope))
        rope |= vars(scaling) if (scaling := rope.pop("scaling")) else {}
        kind, mixer = "attention", mixer | {"rope": rope, "score_scale": layer.mixer.score_scale or 0.0}
    ffn = vars(layer.ffn) | {"activation": ACTIVATIONS[layer.ffn.activation]}
    return vars(layer) | {"mixer": MIXERS[kind], kind: mixer, "ffn": ffn, "norm": vars(layer.norm)}


def tensor_layout(model: Model, name: str) -> TensorLayout:
    tensor, hadamard, signs = model.tensors[name], model.hadamard, None
    if hadamard and (hadamard.rotated_embedding if name == "token_embd.weight" else name in hadamard.rotated):
        signs = hadamard.signs[tensor.columns]
    # A GGUF file runs in the types that its maker chose. A checkpoint has made no such choice.
    to_q8 = tensor.path.suffix == ".safetensors"
    return TensorLayout(tensor.type.name, tensor.rows, tensor.columns, to_q8, signs)


def without_draft_head(model: Model) -> Model:
    head = f"blk.{len(model.architecture.layers)}."
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(head)}
    return replace(model, architecture=replace(model.architecture, draft_head=None), tensors=trunk)
