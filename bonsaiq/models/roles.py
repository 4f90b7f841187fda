"""The role of each tensor, and its shape. Roles are named as in most GGUF files: "blk.3.attn_q.weight" in layer 3."""

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, LayerSpec

# Input width first.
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


def split_name(name: str) -> tuple[int | None, str]:
    """The layer, if the tensor is in one, and the role."""
    match name.split(".", 2):
        case ["blk", layer, role] if layer.isdecimal() and len(layer) < 10:
            return int(layer), role
    return None, name


def tensor_shapes(a: Architecture) -> Shapes:
    """Every tensor that a model may have. Only the `OPTIONAL` roles may be absent."""
    table, vector = (a.width, a.vocab_size), (a.width,)
    shapes: Shapes = {EMBEDDING: table, "output_norm.weight": vector, OUTPUT: table}
    if a.attentions:
        shapes["rope_freqs.weight"] = (a.attentions[0].rope.dimensions // 2,)
    for number, layer in enumerate(a.all_layers):
        roles = _layer(a.width, layer)
        if number == len(a.layers):
            roles["nextn.eh_proj.weight"] = (2 * a.width, a.width)
            roles |= {f"nextn.{name}.weight": vector for name in ("enorm", "hnorm", "shared_head_norm")}
            roles |= {f"nextn.{name}.weight": table for name in ("embed_tokens", "shared_head_head")}
        shapes |= {f"blk.{number}.{role}": shape for role, shape in roles.items()}
    return shapes


def _layer(width: int, layer: LayerSpec) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        **(_attention(width, layer.mixer) if isinstance(layer.mixer, Attention) else _delta_net(width, layer.mixer)),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (width, layer.ffn.width),
        "ffn_up.weight": (width, layer.ffn.width),
        "ffn_down.weight": (layer.ffn.width, width),
    }


def _attention(width: int, a: Attention) -> Shapes:
    query_width, kv_width = a.heads * a.head_size, a.kv_heads * a.head_size
    rows = {"q": query_width * (2 if a.gated else 1), "k": kv_width, "v": kv_width}
    shapes: Shapes = {f"attn_{name}.weight": (width, count) for name, count in rows.items()}
    if a.bias:
        shapes |= {f"attn_{name}.bias": (count,) for name, count in rows.items()}
    if a.qk_norm:
        shapes |= {f"attn_{name}_norm.weight": (a.head_size,) for name in "qk"}
    return shapes | {"attn_output.weight": (query_width, width)}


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
