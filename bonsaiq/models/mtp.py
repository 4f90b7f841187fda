"""An MTP head from a file of its own."""

from dataclasses import replace
from pathlib import Path

from bonsaiq.models.description import Model
from bonsaiq.models.gguf_architecture import mtp_layers, read_family
from bonsaiq.models.gguf_parts import read_parts
from bonsaiq.models.hadamard import EMBEDDING, OUTPUT, read_hadamard
from bonsaiq.models.layout import head_shapes, select_tensors
from bonsaiq.protocol.errors import ModelError


def has_head(path: Path) -> bool:
    metadata = read_parts(path)[0].metadata
    return bool(mtp_layers(metadata, read_family(metadata)))


def with_side_head(model: Model, path: Path) -> Model:
    """The head at `path` replaces any that the model has. The file may be a whole model, whose trunk is ignored."""
    if path.is_dir():
        raise ModelError("an MTP head must be a GGUF file")
    a, (file, _) = model.architecture, read_parts(path)
    family = read_family(file.metadata)
    layers = mtp_layers(file.metadata, family)
    theirs, ours = f"blk.{layers.start}.", f"blk.{len(a.recurrent_layers)}."
    stored = {name: tensor for name, tensor in file.tensors.items() if name.startswith(theirs)}
    if not layers or not stored:
        raise ModelError("it has no MTP head")
    if family.name != a.name or theirs != ours:
        raise ModelError(
            f"its MTP head is for a {family.name} model of {layers.start} layers, "
            f"not a {a.name} model of {len(a.recurrent_layers)}"
        )
    if a.norm_offset:
        raise ModelError("a GGUF head cannot join a model from a folder; give the model as GGUF too")

    hadamard = read_hadamard(file.metadata, file.tensors)
    if hadamard and (rotated := hadamard.rotated & stored.keys()):
        raise ModelError(f"tensor {min(rotated)} is rotated, which a head in its own file cannot be")
    if not hadamard and "blk.0.attn_norm.weight" not in file.tensors:
        own = {EMBEDDING: "embed_tokens", OUTPUT: "shared_head_head", "output_norm.weight": "shared_head_norm"}
        stored = {f"{ours}nextn.{own[name]}.weight": file.tensors[name] for name in own.keys() & file.tensors} | stored

    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(ours)}
    head = select_tensors(head_shapes(a), stored, family.gguf_name)
    if model.hadamard:
        rotation = replace(model.hadamard, rotated=model.hadamard.rotated - head.keys())
        model = replace(model, hadamard=rotation)
    return replace(model, architecture=replace(a, draft_head=True), tensors=trunk | head)
