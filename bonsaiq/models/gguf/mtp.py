"""An MTP head from a file of its own."""

from dataclasses import replace
from pathlib import Path

from bonsaiq.models.description import Model
from bonsaiq.models.gguf.hadamard import read_hadamard
from bonsaiq.models.gguf.model import read_family
from bonsaiq.models.gguf.parts import read_parts
from bonsaiq.models.roles import EMBEDDING, OUTPUT, tensor_shapes
from bonsaiq.models.tensors import select_tensors
from bonsaiq.protocol.errors import ModelError


def with_side_head(model: Model, path: Path) -> Model:
    """The head at `path` replaces any that the model has. The file may be a whole model, whose trunk is ignored."""
    if path.is_dir():
        raise ModelError("an MTP head must be a GGUF file")
    a, file = model.architecture, read_parts(path)
    family, keys = read_family(file.metadata)
    layers = family.mtp_layers(keys)
    theirs, ours = f"blk.{layers.start}.", f"blk.{len(a.layers)}."
    stored = {name: tensor for name, tensor in file.tensors.items() if name.startswith(theirs)}
    if not layers or not stored:
        raise ModelError("it has no MTP head")
    if family.name != a.family or theirs != ours:
        raise ModelError(
            f"its MTP head is for a {family.name} model of {layers.start} layers, "
            f"not a {a.family} model of {len(a.layers)}"
        )
    if a.output_norm.offset:
        raise ModelError("a GGUF head cannot join a model from a folder; give the model as GGUF too")

    hadamard = read_hadamard(file.metadata, file.tensors)
    if hadamard and (rotated := hadamard.rotated & stored.keys()):
        raise ModelError(f"tensor {min(rotated)} is rotated, which a head in its own file cannot be")
    if not hadamard and "blk.0.attn_norm.weight" not in file.tensors:
        own = {EMBEDDING: "embed_tokens", OUTPUT: "shared_head_head", "output_norm.weight": "shared_head_norm"}
        stored = {f"{ours}nextn.{own[name]}.weight": file.tensors[name] for name in own.keys() & file.tensors} | stored

    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(ours)}
    a = a.with_draft_head()
    shapes = {name: shape for name, shape in tensor_shapes(a).items() if name.startswith(ours)}
    head = select_tensors(shapes, stored, family.gguf_name)
    if model.hadamard:
        rotation = replace(model.hadamard, rotated=model.hadamard.rotated - head.keys())
        model = replace(model, hadamard=rotation)
    return replace(model, architecture=a, tensors=trunk | head)
