"""A model's description, in the engine's terms."""

from dataclasses import is_dataclass, replace
from typing import Any

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, Experts, LayerSpec, ShortConv
from bonsaiq.models.description import Model
from bonsaiq.models.roles import ROUTERS, is_matrix, split_name
from bonsaiq.native.engine import Geometry, TensorLayout, constant

_MIXER_NAMES = {Attention: "attention", DeltaNet: "delta_net", ShortConv: "short_conv"}
_ENUM_PREFIXES = {"activation": "", "norm_place": "norm_"}


def engine_geometry(model: Model) -> Geometry:
    a = _with_sections(model.architecture, model.tower.spec.sections) if model.tower else model.architecture
    if not model.hadamard:
        return geometry_of(a)
    return geometry_of(a, model.hadamard.block_size, model.hadamard.grouped_values)


def _with_sections(a: Architecture, sections: tuple[int, ...]) -> Architecture:
    """M-RoPE turns text as plain RoPE does, so it belongs to the tower and is no part of the model's identity."""

    def changed(layer: LayerSpec) -> LayerSpec:
        if not isinstance(layer.mixer, Attention):
            return layer
        return replace(layer, mixer=replace(layer.mixer, rope=replace(layer.mixer.rope, sections=sections)))

    return replace(a, layers=tuple(map(changed, a.layers)), draft_head=a.draft_head and changed(a.draft_head))


def geometry_of(a: Architecture, hadamard_block: int = 0, grouped_values: bool = False) -> Geometry:
    """The header's structs have the fields of the records, so one that it lacks is an error and never ignored."""
    return _fields(replace(a, family="", layers=(), draft_head=None)) | {
        "layers": [_layer_fields(layer) for layer in a.all_layers],
        "layer_count": len(a.layers),
        "draft_head": bool(a.draft_head),
        "hadamard_block": hadamard_block,
        "grouped_values": grouped_values,
    }


def _layer_fields(layer: LayerSpec) -> dict[str, Any]:
    fields, mixer = _fields(layer), _MIXER_NAMES[type(layer.mixer)]
    if isinstance(layer.ffn, Experts):
        # The shared expert runs as the layer's dense FFN.
        experts = fields["experts"] = fields.pop("ffn")
        fields["ffn"] = {"width": experts.pop("shared_width", 0), "activation": constant(layer.ffn.activation)}
    return fields | {"mixer": constant(mixer), mixer: fields["mixer"]}


def _fields(record: Any) -> dict[str, Any]:
    """What is left out is zero in the struct."""
    fields: dict[str, Any] = {}
    for name, value in vars(record).items():
        if name == "scaling" and value:
            fields |= _fields(value)
        elif plain := constant(_ENUM_PREFIXES[name] + value) if name in _ENUM_PREFIXES else _plain(value):
            fields[name] = plain
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return _fields(value) if is_dataclass(value) else value


def tensor_layout(model: Model, name: str) -> TensorLayout:
    tensor, hadamard, signs = model.tensors[name], model.hadamard, None
    if hadamard and (hadamard.rotated_embedding if name == "token_embd.weight" else name in hadamard.rotated):
        signs = hadamard.signs[tensor.columns]
    # A GGUF file runs in the types that its maker chose. A checkpoint has made no such choice.
    to_q8 = tensor.path.suffix == ".safetensors" and split_name(name)[1] not in ROUTERS
    return TensorLayout(tensor.type.name, tensor.rows, tensor.columns, to_q8, signs, not is_matrix(name))


def without_draft_head(model: Model) -> Model:
    head = f"blk.{len(model.architecture.layers)}."
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(head)}
    return replace(model, architecture=replace(model.architecture, draft_head=None), tensors=trunk)
