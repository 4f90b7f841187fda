"""From the tensors that a file lists to those that an architecture needs."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

from bonsaiq.models.description import Tensor, TensorType
from bonsaiq.models.fields import shown
from bonsaiq.models.files import ModelFile
from bonsaiq.models.roles import OPTIONAL, Shapes, split_name
from bonsaiq.protocol.errors import ModelError

_FLOATS = ("F32", "F16", "BF16")
# A file may stack tensors that read the same input, row after row. A family names a stack as it does a role.
_STACKS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "ffn_gate_up.weight": ("ffn_gate.weight", "ffn_up.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as its file lists it. Its bytes lie inside the file, but its type may be one that we cannot run."""

    type_name: str
    # Input width first.
    shape: tuple[int, ...]
    file: ModelFile
    offset: int


def add_part(tensors: dict[str, StoredTensor], part: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    if repeated := part.keys() & tensors.keys():
        raise ModelError(f"tensor {shown(min(repeated))} is in another file too")
    return {**tensors, **part}


def select_tensors(
    shapes: Shapes, stored: Mapping[str, StoredTensor], stored_name: Callable[[str], str]
) -> dict[str, Tensor]:
    """Check `stored` against `shapes`. A spare tensor is refused, since ignoring it would give wrong logits."""
    spare, tensors = dict(stored), {}
    for name, parts in stacks(shapes).items():
        if stack := spare.pop(stored_name(name), None):
            spare |= _unstacked(stored_name(name), stack, {stored_name(part): shapes[part] for part in parts}, spare)
    for name, shape in shapes.items():
        if found := spare.pop(stored_name(name), None):
            tensors[name] = _checked(stored_name(name), found, shape)
        elif split_name(name)[1] not in OPTIONAL:
            raise ModelError(f"tensor {stored_name(name)} is missing")
    if spare:
        raise ModelError(f"tensor {shown(min(spare))} is not supported in this architecture")
    return tensors


def stacks(shapes: Shapes) -> dict[str, list[str]]:
    """Each stack that these tensors could be stored in, with its parts."""
    prefixes = dict.fromkeys(name.removesuffix(split_name(name)[1]) for name in shapes)
    return {
        prefix + stack: [prefix + part for part in parts]
        for prefix in prefixes
        for stack, parts in _STACKS.items()
        if all(prefix + part in shapes for part in parts)
    }


def _unstacked(name: str, stack: StoredTensor, parts: Shapes, stored: Container[str]) -> dict[str, StoredTensor]:
    *columns, _ = next(iter(parts.values()))
    kind = _checked(name, stack, (*columns, sum(shape[-1] for shape in parts.values()))).type
    tensors, offset = {}, stack.offset
    for part, shape in parts.items():
        if part in stored:
            raise ModelError(f"tensor {part} is also part of {name}")
        tensors[part] = replace(stack, shape=shape, offset=offset)
        offset += kind.size_bytes(math.prod(shape))
    return tensors


def _checked(name: str, stored: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    if _squeezed(stored.shape) != _squeezed(shape):
        raise ModelError(f"tensor {name} has shape {list(stored.shape)}, but the settings call for {list(shape)}")
    is_matrix = len(shape) == 2 and "conv1d" not in name
    supported = tuple(TensorType.__members__) if is_matrix else _FLOATS
    if stored.type_name not in supported:
        raise ModelError(f"tensor {name} has type {stored.type_name}; supported are {', '.join(supported)}")
    return Tensor(TensorType[stored.type_name], (*shape, 1)[1], shape[0], stored.file, stored.offset)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """A dimension of one moves no value, and writers keep or drop it as they like."""
    return [size for size in shape if size != 1]
