"""A model's description, in the engine's terms."""

from dataclasses import replace

from bonsaiq.models.architecture import Attention, DeltaNet, Rope, RopeScaling, Yarn
from bonsaiq.models.description import Model
from bonsaiq.native.engine import Geometry, TensorLayout


def engine_geometry(model: Model) -> Geometry:
    a = model.architecture
    first, attention = a.layers[0], (*a.attentions, Attention(1, 1, 32, Rope(32, 1e4)))[0]
    geometry: dict[str, int | float | bool | tuple[bool, ...]] = {
        "layers": len(a.layers),
        "width": a.width,
        "ffn_width": first.ffn.width,
        "vocab_size": a.vocab_size,
        "recurrent": tuple(isinstance(layer.mixer, DeltaNet) for layer in a.layers),
        "norm_epsilon": first.norm.epsilon,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_size": attention.head_size,
        "rope_dimensions": attention.rope.dimensions,
        "rope_base": attention.rope.base,
        "rope_adjacent": attention.rope.adjacent,
        "gated_attention": attention.gated,
        "qk_norm": attention.qk_norm,
        "attention_bias": attention.bias,
        "norm_offset": first.norm.offset,
        "draft_head": bool(a.draft_head),
    }
    if isinstance(scaling := attention.rope.scaling, RopeScaling):
        geometry |= {
            "rope_factor": scaling.factor,
            "rope_low_turns": scaling.low_freq_factor,
            "rope_high_turns": scaling.high_freq_factor,
            "rope_original_context": scaling.original_context,
        }
    elif isinstance(scaling, Yarn):
        geometry |= {
            "rope_factor": scaling.factor,
            "rope_ramp_start": scaling.ramp_start,
            "rope_ramp_end": scaling.ramp_end,
            "rope_magnitude": scaling.magnitude,
        }
    if delta_net := next((layer.mixer for layer in a.layers if isinstance(layer.mixer, DeltaNet)), None):
        geometry |= {
            "delta_key_heads": delta_net.key_heads,
            "delta_value_heads": delta_net.value_heads,
            "delta_head_size": delta_net.head_size,
            "conv_taps": delta_net.conv_kernel,
            "grouped_heads": delta_net.grouped_heads,
        }
    if model.hadamard:
        geometry |= {"hadamard_block": model.hadamard.block_size, "grouped_values": model.hadamard.grouped_values}
    return geometry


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
