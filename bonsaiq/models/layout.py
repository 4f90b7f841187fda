"""The tensors that an architecture needs, and the geometries that the engine can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bonsaiq.models.description import Architecture, Tensor, TensorType
from bonsaiq.models.fields import shown
from bonsaiq.protocol.errors import ModelError

MAX_LAYERS = 1024
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 2**31 - 1
_FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as its file lists it. Its bytes lie inside the file, but its type may be one that we cannot run."""

    type_name: str
    # Input width first.
    shape: tuple[int, ...]
    path: Path
    offset: int


def tensor_shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    """By the names of `Model.tensors`, input width first. A tied head leaves out "output.weight"."""
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd.weight": (a.width, a.vocab_size),
        "output_norm.weight": (a.width,),
        "output.weight": (a.width, a.vocab_size),
    }
    for layer, recurrent in enumerate(a.recurrent_layers):
        block = {
            "attn_norm.weight": (a.width,),
            **(_delta_net_shapes(a) if recurrent else _attention_shapes(a)),
            "ffn_norm.weight": (a.width,),
            "ffn_gate.weight": (a.width, a.ffn_width),
            "ffn_up.weight": (a.width, a.ffn_width),
            "ffn_down.weight": (a.ffn_width, a.width),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def _attention_shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    query_width, kv_width = a.heads * a.head_size, a.kv_heads * a.head_size
    return {
        "attn_q.weight": (a.width, query_width * (2 if a.gated_attention else 1)),
        "attn_k.weight": (a.width, kv_width),
        "attn_v.weight": (a.width, kv_width),
        **({"attn_q_norm.weight": (a.head_size,), "attn_k_norm.weight": (a.head_size,)} if a.qk_norm else {}),
        "attn_output.weight": (query_width, a.width),
    }


def _delta_net_shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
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
    if a.rope_dimensions % 2 or a.rope_dimensions > a.head_size:
        raise ModelError(f"RoPE turns {a.rope_dimensions} values, which must be even and at most {a.head_size}")


def select_tensors(
    architecture: Architecture, stored: Mapping[str, StoredTensor], stored_name: Callable[[str], str]
) -> dict[str, Tensor]:
    """Check `stored` against the architecture. A spare tensor is refused, since ignoring it would give wrong logits."""
    check_geometry(architecture)
    spare, tensors = dict(stored), {}
    for name, shape in tensor_shapes(architecture).items():
        if found := spare.pop(stored_name(name), None):
            tensors[name] = _checked(stored_name(name), found, shape)
        elif name != "output.weight":
            raise ModelError(f"tensor {stored_name(name)} is missing")
    if spare:
        raise ModelError(f"tensor {shown(min(spare))} is not supported in a {architecture.name} model")
    return tensors


def _checked(name: str, stored: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    if _squeezed(stored.shape) != _squeezed(shape):
        raise ModelError(f"tensor {name} has shape {list(stored.shape)}, but the settings call for {list(shape)}")
    is_matrix = len(shape) == 2 and "conv1d" not in name
    supported = tuple(TensorType.__members__) if is_matrix else _FLOATS
    if stored.type_name not in supported:
        raise ModelError(f"tensor {name} has type {stored.type_name}; supported are {', '.join(supported)}")
    return Tensor(TensorType[stored.type_name], (*shape, 1)[1], shape[0], stored.path, stored.offset)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """GGUF writers may keep or drop last dimensions of one."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape
