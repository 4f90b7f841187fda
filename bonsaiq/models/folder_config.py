"""An architecture from a config.json, and what a checkpoint calls its tensors."""

from bonsaiq.models.description import Architecture, DeltaNet
from bonsaiq.models.families import FAMILIES
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.layout import MAX_LAYERS, MAX_VOCAB
from bonsaiq.models.rope import with_config_rope
from bonsaiq.protocol.errors import ModelError

_FAMILY_OF_TYPE = {model_type: family for family in FAMILIES.values() for model_type in family.model_types}

_GLOBAL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_HEAD_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a_log": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def checkpoint_name(a: Architecture, name: str) -> str:
    """What a checkpoint calls one of `Model.tensors`. A tensor that no checkpoint has keeps its name."""
    prefixes, role = {"": _GLOBAL_NAMES}, name
    if name.startswith("blk."):
        _, layer, role = name.split(".", 2)
        in_head = int(layer) == len(a.recurrent_layers)
        prefixes = {"mtp.layers.0." if in_head else f"model.layers.{layer}.": _LAYER_NAMES, "": _HEAD_NAMES}
    stem, _, suffix = role.rpartition(".")
    for prefix, names in prefixes.items():
        if role in names:
            return prefix + names[role]
        if stem in names:
            return f"{prefix}{names[stem]}.{suffix}"
    return name


def text_settings(config: Fields) -> Fields:
    """A model that can also see keeps its language model's settings apart."""
    return config.section("text_config") if "text_config" in config else config


def read_architecture(config: Fields) -> Architecture:
    if not (family := _FAMILY_OF_TYPE.get(model_type := config.text("model_type"))):
        supported = ", ".join(family.model_types[0] for family in FAMILIES.values())
        raise ModelError(f"the architecture {shown(model_type)} is not supported; supported are {supported}")
    for name in config.texts("architectures", []):
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ModelError(f"it is a {shown(name)}, not a model that writes text")
    config.only("quantization_config")

    config = text_settings(config)
    config.only("hidden_act", "silu", "swish")
    config.only("attn_output_gate", family.gated_attention)
    config.only("output_gate_type", "silu", "swish")
    config.only("attention_bias", family.attention_bias)
    for key in ("mlp_bias", "rope_interleaved", "use_sliding_window"):
        config.only(key, False)
    if family.name == "llama":  # Qwen's configs name a window that they do not use.
        config.only("sliding_window")

    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", None if family.qk_norm else max(width // heads, 1))
    architecture = Architecture(
        name=family.name,
        width=width,
        ffn_width=config.integer("intermediate_size"),
        vocab_size=config.integer("vocab_size", high=MAX_VOCAB),
        recurrent_layers=_recurrent_layers(config, family.hybrid),
        heads=heads,
        kv_heads=config.integer("num_key_value_heads", heads),
        head_size=head_size,
        norm_epsilon=config.number("rms_norm_eps", 1e-6, low=1e-30, high=1),
        rope_dimensions=head_size,
        rope_base=10000.0,
        rope_adjacent=False,
        gated_attention=family.gated_attention,
        qk_norm=family.qk_norm,
        delta_net=_delta_net(config) if family.hybrid else None,
        attention_bias=family.attention_bias,
        norm_offset=family.checkpoint_norm_offset,
    )
    return with_config_rope(architecture, config)


def _recurrent_layers(config: Fields, hybrid: bool) -> tuple[bool, ...]:
    layers = config.integer("num_hidden_layers", high=MAX_LAYERS)
    if "layer_types" not in config:
        interval = config.integer("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    kinds = config.texts("layer_types")
    for kind in kinds:
        if kind != "full_attention" and not (hybrid and kind == "linear_attention"):
            raise ModelError(f"layers of type {shown(kind)} are not supported")
    if len(kinds) != layers:
        raise ModelError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return tuple(kind == "linear_attention" for kind in kinds)


def _delta_net(config: Fields) -> DeltaNet:
    head_size = config.integer("linear_key_head_dim")
    config.only("linear_value_head_dim", head_size)
    return DeltaNet(
        key_heads=config.integer("linear_num_key_heads"),
        value_heads=config.integer("linear_num_value_heads"),
        head_size=head_size,
        conv_kernel=config.integer("linear_conv_kernel_dim", low=2, high=8),
        grouped_heads=True,
    )
