"""The role of each tensor, and its shape. Roles are named as in most GGUF files: "blk.3.attn_q.weight" in layer 3."""

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, DenseFfn, Experts, LayerSpec, Norm

# Input width first. The experts' tensors have one more dimension, last, so that each expert's matrix is contiguous.
Shapes = dict[str, tuple[int, ...]]

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
# The output may be tied to the embedding. Without its own tables and last norm, an MTP head uses the trunk's.
OPTIONAL = {
    OUTPUT,
    "rope_freqs.weight",
    "nextn.shared_head_norm.weight",
    "nextn.embed_tokens.weight",
    "nextn.shared_head_head.weight",
}
# Besides norms, biases and scales, these are never multiplied by.
_ARRAYS = {"ssm_conv1d", "shortconv.conv", "position_embd", "token_types", "rope_freqs", "attn_sinks"}
# Rounding these would change which experts are chosen.
ROUTERS = {"ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"}


def split_name(name: str) -> tuple[int | None, str]:
    """The layer, if the tensor is in one, and the role."""
    match name.split(".", 2):
        case ["blk", layer, role] if layer.isdecimal() and len(layer) < 10:
            return int(layer), role
    return None, name


def is_matrix(name: str) -> bool:
    """Only a matrix may be quantised. All else is F32, F16 or BF16."""
    stem, _, suffix = split_name(name)[1].rpartition(".")
    return suffix == "weight" and stem not in _ARRAYS and "norm" not in stem and not stem.endswith("_scale")


def tensor_shapes(a: Architecture) -> Shapes:
    """Every tensor that a model may have. Only the `OPTIONAL` roles may be absent."""
    table, vector = (a.width, a.vocab_size), (a.width,)
    shapes = _outside_layers(a)
    for number, layer in enumerate(a.all_layers):
        roles = _layer(a, layer)
        if number == len(a.layers):
            roles["nextn.eh_proj.weight"] = (2 * a.width, a.width)
            roles |= {f"nextn.{name}.weight": vector for name in ("enorm", "hnorm", "shared_head_norm")}
            roles |= {f"nextn.{name}.weight": table for name in ("embed_tokens", "shared_head_head")}
        shapes |= {f"blk.{number}.{role}": shape for role, shape in roles.items()}
    return shapes


def _matrix(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[1:]} if bias else {})


def _norms(norm: Norm | None, width: int, *names: str) -> Shapes:
    suffixes = () if norm is None else ("weight", "bias") if norm.centred else ("weight",)
    return {f"{name}.{suffix}": (width,) for name in names for suffix in suffixes}


def _outside_layers(a: Architecture) -> Shapes:
    shapes: Shapes = {EMBEDDING: (a.width, a.vocab_size)} if a.vocab_size else {}
    if a.has_output_norm:
        shapes |= _norms(a.output_norm, a.width, "output_norm")
        shapes |= {OUTPUT: (a.width, a.vocab_size)} if a.vocab_size else {}
    if ropes := [each.rope for each in a.attentions if each.rope.dimensions and not each.rope.ignores_rope_freqs]:
        shapes["rope_freqs.weight"] = (ropes[0].dimensions // 2,)
    for name, rows in (("position_embd", a.position_rows), ("token_types", a.type_rows)):
        shapes |= _matrix(name, a.width, rows) if rows else {}
    shapes |= _norms(a.embedding_norm, a.width, "token_embd_norm")
    if all_inputs := a.layer_input_width * len(a.layers):
        shapes |= _matrix("per_layer_token_embd", all_inputs, a.vocab_size)
        shapes |= _matrix("per_layer_model_proj", a.width, all_inputs)
        shapes |= _norms(a.output_norm, a.layer_input_width, "per_layer_proj_norm")
    for number, projection in enumerate(a.projections):
        shapes |= _matrix(f"projection.{number}", projection.inputs, projection.outputs, bias=projection.bias)
        shapes |= _norms(projection.norm, projection.inputs, f"projection.{number}.norm")
    return shapes


def _layer(a: Architecture, layer: LayerSpec) -> Shapes:
    width, mixer, ffn = a.width, layer.mixer, layer.ffn
    shapes = _norms(layer.norm, width, "attn_norm")
    if isinstance(mixer, Attention):
        shapes |= _attention(width, mixer, layer.norm)
    elif isinstance(mixer, DeltaNet):
        shapes |= _delta_net(width, mixer)
    else:
        shapes |= _matrix("shortconv.in_proj", width, 3 * width) | _matrix("shortconv.conv", mixer.conv_kernel, width)
        shapes |= _matrix("shortconv.out_proj", width, width)
    shapes |= _norms(layer.norm, width, "ffn_norm")
    shapes |= _experts(width, ffn, layer.norm) if isinstance(ffn, Experts) else _dense(width, ffn)
    if layer.norm_place == "around":
        shapes |= _norms(layer.norm, width, "post_attention_norm", "post_ffw_norm")
    if a.layer_input_width:
        shapes |= _matrix("inp_gate", width, a.layer_input_width) | _matrix("proj", a.layer_input_width, width)
        shapes |= _norms(layer.norm, width, "post_norm")
    return shapes | ({"layer_output_scale.weight": (1,)} if layer.scaled_output else {})


def _dense(width: int, ffn: DenseFfn, suffix: str = "", *experts: int) -> Shapes:
    shapes: Shapes = {}
    for name in ("up",) if ffn.ungated else ("gate", "up"):
        shapes |= _matrix(f"ffn_{name}{suffix}", width, ffn.width, *experts, bias=ffn.bias)
    return shapes | _matrix(f"ffn_down{suffix}", ffn.width, width, *experts, bias=ffn.bias)


def _experts(width: int, e: Experts, norm: Norm) -> Shapes:
    shapes = _matrix("ffn_gate_inp", width, e.count, bias=e.bias)
    shapes |= _dense(width, DenseFfn(e.width, bias=e.bias), "_exps", e.count)
    if e.choice_bias:
        shapes["exp_probs_b.bias"] = (e.count,)
    if e.shared_width:
        shapes |= _dense(width, DenseFfn(e.shared_width), "_shexp")
    if e.shared_gate:
        shapes |= _matrix("ffn_gate_inp_shexp", width, 1)
    if e.own_norms:
        shapes |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (e.count,)}
        shapes |= _norms(norm, width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    return shapes


def _attention(width: int, a: Attention, norm: Norm) -> Shapes:
    query_width, kv_width = a.heads * a.head_size, a.kv_heads * a.head_size
    inputs = "q" if a.shares_kv else "qk" if a.values_from_keys else "qkv"
    shapes: Shapes = {}
    for name in inputs:
        shapes |= _matrix(f"attn_{name}", width, query_width << a.gated if name == "q" else kv_width, bias=a.bias)
    if a.qk_norm:
        shapes |= _norms(norm, a.head_size, *(f"attn_{name}_norm" for name in inputs[:2]))
    if a.sinks:
        shapes["attn_sinks.weight"] = (a.heads,)
    return shapes | _matrix("attn_output", query_width, width, bias=a.output_bias)


def _delta_net(width: int, d: DeltaNet) -> Shapes:
    value_width = d.value_heads * d.head_size
    mixed_width = 2 * d.key_heads * d.head_size + value_width
    return {
        "attn_qkv.weight": (width, mixed_width),
        "attn_gate.weight": (width, value_width),
        "ssm_alpha.weight": (width, d.value_heads),
        "ssm_beta.weight": (width, d.value_heads),
        "ssm_conv1d.weight": (d.conv_kernel, mixed_width),
        "ssm_a": (d.value_heads,),
        "ssm_dt.bias": (d.value_heads,),
        "ssm_norm.weight": (d.head_size,),
        "ssm_out.weight": (value_width, width),
    }
