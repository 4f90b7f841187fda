"""An architecture from the keys of a GGUF file."""

from bonsaiq.models.description import Architecture, DeltaNet
from bonsaiq.models.families import FAMILIES, Family
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.gguf_file import GgufFile
from bonsaiq.models.layout import MAX_LAYERS, MAX_VOCAB
from bonsaiq.models.rope import with_gguf_rope
from bonsaiq.protocol.errors import ModelError


def read_family(metadata: Fields) -> Family:
    name, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if name == "clip" or kind in ("mmproj", "adapter"):
        found = "an adapter" if kind == "adapter" else "a vision projector"
        raise ModelError(f"it is {found}, not a language model; give the model's main file")
    if name not in FAMILIES:
        raise ModelError(f"the architecture {shown(name)} is not supported; supported are {', '.join(FAMILIES)}")
    return FAMILIES[name]


def mtp_layers(metadata: Fields, family: Family) -> range:
    """The layers after the trunk's. Without any, the range is empty and still starts where the trunk ends."""
    blocks = metadata.integer(f"{family.name}.block_count", high=MAX_LAYERS)
    most = blocks - 1 if family.hybrid else 0
    return range(blocks - metadata.integer(f"{family.name}.nextn_predict_layers", 0, low=0, high=most), blocks)


def read_architecture(file: GgufFile, family: Family) -> Architecture:
    fields = file.metadata.under(family.name + ".")
    fields.only("expert_count", 0)
    fields.only("attention.causal", True)
    fields.only("attention.sliding_window", 0)
    fields.only("attention.scale", 0)

    mtp = mtp_layers(file.metadata, family)
    width, heads = fields.integer("embedding_length"), fields.integer("attention.head_count")
    head_size = fields.integer("attention.key_length", max(width // heads, 1))
    fields.only("attention.value_length", head_size)
    architecture = Architecture(
        name=family.name,
        width=width,
        ffn_width=fields.integer("feed_forward_length"),
        vocab_size=_vocab_size(file),
        recurrent_layers=_recurrent_layers(fields, mtp) if family.hybrid else (False,) * mtp.start,
        heads=heads,
        kv_heads=fields.integer("attention.head_count_kv", heads),
        head_size=head_size,
        norm_epsilon=fields.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1),
        rope_dimensions=head_size,
        rope_base=10000.0,
        rope_adjacent=family.gguf_rope_adjacent,
        gated_attention=family.gated_attention,
        qk_norm=family.qk_norm,
        delta_net=_delta_net(fields) if family.hybrid else None,
        attention_bias=family.attention_bias,
        draft_head=bool(mtp) and any(name.startswith(f"blk.{mtp.start}.") for name in file.tensors),
    )
    return with_gguf_rope(architecture, fields)


def _vocab_size(file: GgufFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ModelError("tensor token_embd.weight is missing")
    rows = file.tensors["token_embd.weight"].shape[-1]
    if not 1 <= rows <= MAX_VOCAB:
        raise ModelError(f"it has {rows:,} tokens; supported are 1 to {MAX_VOCAB:,}")
    return rows


def _recurrent_layers(fields: Fields, mtp: range) -> tuple[bool, ...]:
    layers = mtp.start
    if "attention.recurrent_layers" not in fields:
        interval = fields.integer("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    flags = fields.array("attention.recurrent_layers", "biu")
    if len(flags) not in (layers, mtp.stop):
        raise ModelError(f"{fields.prefix}attention.recurrent_layers has {len(flags)} entries for {layers} layers")
    return tuple(map(bool, flags[:layers]))


def _delta_net(fields: Fields) -> DeltaNet:
    delta_net = DeltaNet(
        key_heads=fields.integer("ssm.group_count"),
        value_heads=fields.integer("ssm.time_step_rank"),
        head_size=fields.integer("ssm.state_size"),
        conv_kernel=fields.integer("ssm.conv_kernel", low=2, high=8),
    )
    fields.only("ssm.inner_size", delta_net.value_heads * delta_net.head_size)
    return delta_net
