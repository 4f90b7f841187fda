"""A model's description, in the engine's terms."""

from dataclasses import replace

from bonsaiq.models.description import Model
from bonsaiq.native.engine import Geometry, TensorLayout


def engine_geometry(model: Model) -> Geometry:
    a = model.architecture
    geometry: dict[str, int | float | bool | tuple[bool, ...]] = {
        "layers": len(a.recurrent_layers),
        "width": a.width,
        "ffn_width": a.ffn_width,
        "vocab_size": a.vocab_size,
        "recurrent": a.recurrent_layers,
        "norm_epsilon": a.norm_epsilon,
        "heads": a.heads,
        "kv_heads": a.kv_heads,
        "head_size": a.head_size,
        "rope_dimensions": a.rope_dimensions,
        "rope_base": a.rope_base,
        "rope_adjacent": a.rope_adjacent,
        "gated_attention": a.gated_attention,
        "qk_norm": a.qk_norm,
        "attention_bias": a.attention_bias,
        "norm_offset": a.norm_offset,
        "draft_head": a.draft_head,
    }
    if a.rope_scaling:
        geometry |= {
            "rope_factor": a.rope_scaling.factor,
            "rope_low_turns": a.rope_scaling.low_freq_factor,
            "rope_high_turns": a.rope_scaling.high_freq_factor,
            "rope_original_context": a.rope_scaling.original_context,
        }
    if a.yarn:
        geometry |= {
            "rope_factor": a.yarn.factor,
            "rope_ramp_start": a.yarn.ramp_start,
            "rope_ramp_end": a.yarn.ramp_end,
            "rope_magnitude": a.yarn.magnitude,
        }
    if a.delta_net:
        geometry |= {
            "delta_key_heads": a.delta_net.key_heads,
            "delta_value_heads": a.delta_net.value_heads,
            "delta_head_size": a.delta_net.head_size,
            "conv_taps": a.delta_net.conv_kernel,
            "grouped_heads": a.delta_net.grouped_heads,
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
    head = f"blk.{len(model.architecture.recurrent_layers)}."
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(head)}
    return replace(model, architecture=replace(model.architecture, draft_head=False), tensors=trunk)
