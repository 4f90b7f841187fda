"""From the tensors that a file lists to those that an architecture needs."""

import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import replace

from bonsaiq.models.description import StoredTensor, Tensor, TensorType
from bonsaiq.models.fields import shown
from bonsaiq.models.rearranged import from_groups
from bonsaiq.models.roles import OPTIONAL, Shapes, is_matrix, split_name
from bonsaiq.protocol.errors import ModelError

Stored = dict[str, StoredTensor]

FLOATS = ("F32", "F16", "BF16")
_ANY_TYPE = tuple(TensorType.__members__)
# By the start of an unsupported type's name, the nearest in size.
_INSTEAD = {"IQ1": "Q2_K", "IQ2": "Q2_K", "IQ3": "Q3_K_M", "NVF": "Q4_K_M"}
# A file may stack tensors that read the same input, row after row. A family names a stack as it does a role.
_STACKS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "ffn_gate_up.weight": ("ffn_gate.weight", "ffn_up.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "ffn_gate_up_shexp.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
}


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
            spare |= _unstacked(name, stack, {part: shapes[part] for part in parts}, stored_name, spare)
    for name, shape in shapes.items():
        if found := spare.pop(stored_name(name), None):
            tensors[name] = _tensor(name, stored_name(name), found, shape)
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


def take_tensor(stored: Stored, name: str, shape: tuple[int, ...], types: Collection[str] = _ANY_TYPE) -> StoredTensor:
    """Remove a tensor that a family is about to rearrange."""
    if name not in stored:
        raise ModelError(f"tensor {name} is missing")
    return _checked(name, stored.pop(name), shape, types)


def _unstacked(
    name: str, stack: StoredTensor, parts: Shapes, stored_name: Callable[[str], str], stored: Container[str]
) -> Stored:
    shapes = list(parts.values())
    axis = min(len(shapes[0]) - 1, 1)
    whole = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][2:])
    stack = _checked(stored_name(name), stack, whole, _types_for(name))
    tensors, offset, row = {}, stack.offset, 0
    for part, shape in zip(map(stored_name, parts), shapes, strict=True):
        if part in stored:
            raise ModelError(f"tensor {part} is also part of {stored_name(name)}")
        if len(shape) == 3:  # Each expert has a stack of its own.
            tensors[part] = from_groups(stack, shape, shape[2], slice(row, row := row + shape[1]), slabs=shape[2])
        else:
            tensors[part] = replace(stack, shape=shape, offset=offset)
            offset += tensors[part].size_bytes
    return tensors


def _tensor(name: str, stored_name: str, stored: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    _checked(stored_name, stored, shape, _types_for(name))
    return Tensor(TensorType[stored.type_name], math.prod(shape[1:]), shape[0], stored.file, stored.offset)


def _types_for(name: str) -> Collection[str]:
    return _ANY_TYPE if is_matrix(name) else FLOATS


def _checked(name: str, stored: StoredTensor, shape: tuple[int, ...], types: Collection[str]) -> StoredTensor:
    if _squeezed(stored.shape) != _squeezed(shape):
        raise ModelError(f"tensor {name} has shape {list(stored.shape)}, but the settings call for {list(shape)}")
    if stored.type_name not in types:
        raise ModelError(f"tensor {name}: {unsupported_type(stored.type_name, types)}")
    return replace(stored, shape=shape)


def unsupported_type(type_name: str, types: Collection[str] = _ANY_TYPE) -> str:
    """The complaint. A file's name may tell the type too."""
    if types is _ANY_TYPE and (instead := _INSTEAD.get(type_name[:3].upper())):
        return f"the type {type_name} is not supported; fetch the model as {instead} instead"
    return f"the type {type_name} is not supported; supported are {', '.join(types)}"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """A dimension of one moves no value, and writers keep or drop it as they like."""
    return [size for size in shape if size != 1]
