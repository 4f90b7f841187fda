"""The tensors that an architecture needs, and the geometries that the engine can run."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bonsaiq.models.description import Architecture, Tensor, TensorType
from bonsaiq.models.fields import shown
from bonsaiq.protocol.errors import ModelError

MAX_LAYERS = 1024
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 2**31 - 1
_FLOATS = ("F32", "F16", "BF16")
# By name within a layer. Without its own tables and last norm, an MTP head uses the trunk's.
OPTIONAL = {
    "output.weight",
    "rope_freqs.weight",
    "nextn.shared_head_norm.weight",
    "nextn.embed_tokens.weight",
    "nextn.shared_head_head.weight",
}
# llama.cpp's converter may stack tensors that read the same input, row after row.
_STACKS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
}
# Input width first.
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as its file lists it. Its bytes lie inside the file, but its type may be one that we cannot run."""

    type_name: str
    # Input width first.
    shape: tuple[int, ...]
    path: Path
    offset: int


def tensor_shapes(a: Architecture) -> Shapes:
    """Every tensor that a model may have, by the names of `Model.tensors`. Only the `OPTIONAL` may be absent."""
    shapes: Shapes = {
        "token_embd.weight": (a.width, a.vocab_size),
        "output_norm.weight": (a.width,),
        "output.weight": (a.width, a.vocab_size),
        "rope_freqs.weight": (a.rope_dimensions // 2,),
    }
    for layer, recurrent in enumerate(a.recurrent_layers):
        shapes |= _layer_shapes(a, layer, _delta_net_shapes(a) if recurrent else _attention_shapes(a))
    return shapes | head_shapes(a) if a.draft_head else shapes


def head_shapes(a: Architecture) -> Shapes:
    nextn: Shapes = {
        "nextn.eh_proj.weight": (2 * a.width, a.width),
        **{f"nextn.{name}.weight": (a.width,) for name in ("enorm", "hnorm", "shared_head_norm")},
        **{f"nextn.{name}.weight": (a.width, a.vocab_size) for name in ("embed_tokens", "shared_head_head")},
    }
    return _layer_shapes(a, len(a.recurrent_layers), _attention_shapes(a) | nextn)


def _layer_shapes(a: Architecture, layer: int, mixer: Shapes) -> Shapes:
    shapes = {
        "attn_norm.weight": (a.width,),
        **mixer,
        "ffn_norm.weight": (a.width,),
        "ffn_gate.weight": (a.width, a.ffn_width),
        "ffn_up.weight": (a.width, a.ffn_width),
        "ffn_down.weight": (a.ffn_width, a.width),
    }
    return {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}


def _attention_shapes(a: Architecture) -> Shapes:
    query_width, kv_width = a.heads * a.head_size, a.kv_heads * a.head_size
    rows = {"q": query_width * (2 if a.gated_attention else 1), "k": kv_width, "v": kv_width}
    shapes: Shapes = {f"attn_{name}.weight": (a.width, count) for name, count in rows.items()}
    if a.attention_bias:
        shapes |= {f"attn_{name}.bias": (count,) for name, count in rows.items()}
    if a.qk_norm:
        shapes |= {f"attn_{name}_norm.weight": (a.head_size,) for name in "qk"}
    return shapes | {"attn_output.weight": (query_width, a.width)}


def _delta_net_shapes(a: Architecture) -> Shapes:
    d = a.delta_net
    assert d is not None
    value_width = d.value_heads * d.head_size
    mixed_width = 2 * d.key_heads * d.head_size + value_width
    return {
        "attn_qkv.weight": (a.width, mixed_width),
        "attn_gate.weight": (a.width, value_width),
        "ssm_alpha.weight": (a.width, d.value_heads),
        "ssm_beta.weight": (a.width, d.value_heads),
        "ssm_conv1d.weight": (d.conv_kernel, mixed_width),
        "ssm_a": (d.value_heads,),
        "ssm_dt.bias": (d.value_heads,),
        "ssm_norm.weight": (d.head_size,),
        "ssm_out.weight": (value_width, a.width),
    }


def check_geometry(a: Architecture) -> None:
    head_sizes = {"attention": a.head_size}
    input_widths = {"hidden": a.width, "feed-forward": a.ffn_width, "attention output": a.heads * a.head_size}
    groups = {"attention heads": (a.heads, "KV heads", a.kv_heads)}
    if d := a.delta_net:
        head_sizes["DeltaNet"] = d.head_size
        input_widths["DeltaNet output"] = d.value_heads * d.head_size
        groups["DeltaNet value heads"] = (d.value_heads, "key heads", d.key_heads)
    for name, size in head_sizes.items():
        if size % 32 or size > 256:
            raise ModelError(f"its {name} head size is {size}; only multiples of 32 up to 256 are supported")
    for name, width in input_widths.items():
        if width % 32:
            raise ModelError(f"its {name} width is {width}; only multiples of 32 are supported")
    for name, (count, shared_name, shared_count) in groups.items():
        if count % shared_count:
            raise ModelError(f"its {count} {name} cannot be shared evenly among {shared_count} {shared_name}")
    if a.rope_dimensions % 2 or not 0 < a.rope_dimensions <= a.head_size:
        raise ModelError(f"RoPE turns {a.rope_dimensions} values, which must be even and from 2 to {a.head_size}")


def add_part(tensors: dict[str, StoredTensor], part: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    if repeated := part.keys() & tensors.keys():
        raise ModelError(f"tensor {shown(min(repeated))} is in another file too")
    return {**tensors, **part}


def select_tensors(
    shapes: Shapes, stored: Mapping[str, StoredTensor], stored_name: Callable[[str], str]
) -> dict[str, Tensor]:
    """Check `stored` against `shapes`. A spare tensor is refused, since ignoring it would give wrong logits."""
    spare, tensors = dict(stored), {}
    for name in stored:
        if parts := stacked_in(name, shapes):
            spare |= _unstacked(name, spare.pop(name), {part: shapes[part] for part in parts}, stored)
    for name, shape in shapes.items():
        if found := spare.pop(stored_name(name), None):
            tensors[name] = _checked(stored_name(name), found, shape)
        elif role(name) not in OPTIONAL:
            raise ModelError(f"tensor {stored_name(name)} is missing")
    if spare:
        raise ModelError(f"tensor {shown(min(spare))} is not supported in this architecture")
    return tensors


def stacked_in(name: str, shapes: Shapes) -> list[str]:
    """The tensors of `shapes` that the stored tensor `name` is a stack of, if it is one."""
    parts = [name.removesuffix(role(name)) + part for part in _STACKS.get(role(name), ())]
    return parts if all(part in shapes for part in parts) else []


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


def role(name: str) -> str:
    """A tensor's name within its layer."""
    return name.split(".", 2)[-1] if name.startswith("blk.") else name


def _checked(name: str, stored: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    if _squeezed(stored.shape) != _squeezed(shape):
        raise ModelError(f"tensor {name} has shape {list(stored.shape)}, but the settings call for {list(shape)}")
    is_matrix = len(shape) == 2 and "conv1d" not in name
    supported = tuple(TensorType.__members__) if is_matrix else _FLOATS
    if stored.type_name not in supported:
        raise ModelError(f"tensor {name} has type {stored.type_name}; supported are {', '.join(supported)}")
    return Tensor(TensorType[stored.type_name], (*shape, 1)[1], shape[0], stored.path, stored.offset)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """A dimension of one moves no value, and writers keep or drop it as they like."""
    return [size for size in shape if size != 1]
