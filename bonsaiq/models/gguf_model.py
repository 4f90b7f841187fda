"""A model from a GGUF file."""

from dataclasses import replace
from pathlib import Path

from bonsaiq.models import cards
from bonsaiq.models.description import Architecture, DeltaNet, Model
from bonsaiq.models.fields import Fields, shown
from bonsaiq.models.gguf_file import GgufFile, read_gguf
from bonsaiq.models.gguf_vocabulary import Vocabulary, read_vocabulary
from bonsaiq.models.hadamard import OUTPUT, read_hadamard
from bonsaiq.models.layout import MAX_CONTEXT, MAX_LAYERS, MAX_VOCAB, select_tensors
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import ModelError
from bonsaiq.text.tokenizer import Tokenizer

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def load_gguf(path: Path, name: str) -> Model:
    file = read_gguf(path)
    fields = file.metadata.under(_architecture_name(file.metadata) + ".")
    architecture = _architecture(fields, _vocab_size(file))

    # The layers of an MTP head follow the trunk's. Replies do not depend on them.
    trunk_layers = len(architecture.recurrent_layers)
    mtp = tuple(f"blk.{layer}." for layer in range(trunk_layers, fields.integer("block_count")))
    trunk = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(mtp)}
    if mtp and not any(name.startswith("blk.") for name in trunk):
        raise ModelError("it holds only an MTP head; give the model's main file")
    ffn_norm = "post_attention_norm" if architecture.name == "qwen35" else "ffn_norm"
    tensors = select_tensors(architecture, trunk, lambda name: name.replace("ffn_norm", ffn_norm))

    if hadamard := read_hadamard(file.metadata, file.tensors):
        hadamard = replace(hadamard, rotated=hadamard.rotated & {*tensors, OUTPUT})
    context = fields.integer("context_length", high=MAX_CONTEXT)
    vocabulary = read_vocabulary(file.metadata)
    tokenizer = cards.checked_tokenizer(vocabulary.tokenizer_json, architecture.vocab_size)
    card = _card(file.metadata, name, vocabulary, tokenizer, context)
    return Model(architecture, tensors, hadamard, card, tokenizer, (path,))


def _architecture_name(metadata: Fields) -> str:
    if (parts := metadata.integer("split.count", 1, low=0)) > 1:
        raise ModelError(f"it is one of {parts} parts; join them with `llama-gguf-split --merge`")
    name, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if name == "clip" or kind in ("mmproj", "adapter"):
        found = "an adapter" if kind == "adapter" else "a vision projector"
        raise ModelError(f"it is {found}, not a language model; give the model's main file")
    if name not in ("llama", "qwen35"):
        raise ModelError(f"the architecture {shown(name)} is not supported; supported are llama and qwen35")
    return name


def _vocab_size(file: GgufFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ModelError("tensor token_embd.weight is missing")
    rows = file.tensors["token_embd.weight"].shape[-1]
    if not 1 <= rows <= MAX_VOCAB:
        raise ModelError(f"it has {rows:,} tokens; supported are 1 to {MAX_VOCAB:,}")
    return rows


def _architecture(fields: Fields, vocab_size: int) -> Architecture:
    fields.only("expert_count", 0)
    fields.only("attention.causal", True)
    fields.only("attention.sliding_window", 0)
    fields.only("attention.scale", 0)
    if fields.text("rope.scaling.type", "linear") != "none":
        fields.only("rope.scaling.type", "linear")
        fields.only("rope.scaling.factor", 0, 1)
        fields.only("rope.scale_linear", 0, 1)
    fields.only("rope.scaling.attn_factor", 1)

    blocks = fields.integer("block_count", high=MAX_LAYERS)
    layers = blocks - fields.integer("nextn_predict_layers", 0, low=0, high=blocks - 1)
    width, heads = fields.integer("embedding_length"), fields.integer("attention.head_count")
    head_size = fields.integer("attention.key_length", max(width // heads, 1))
    fields.only("attention.value_length", head_size)
    hybrid = fields.prefix == "qwen35."
    return Architecture(
        name="qwen35" if hybrid else "llama",
        width=width,
        ffn_width=fields.integer("feed_forward_length"),
        vocab_size=vocab_size,
        recurrent_layers=_recurrent_layers(fields, layers, blocks) if hybrid else (False,) * layers,
        heads=heads,
        kv_heads=fields.integer("attention.head_count_kv", heads),
        head_size=head_size,
        norm_epsilon=fields.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1),
        rope_dimensions=fields.integer("rope.dimension_count", head_size),
        rope_base=fields.number("rope.freq_base", 10000, low=1),
        rope_adjacent=not hybrid,
        gated_attention=hybrid,
        qk_norm=hybrid,
        delta_net=_delta_net(fields) if hybrid else None,
    )


def _recurrent_layers(fields: Fields, layers: int, blocks: int) -> tuple[bool, ...]:
    if "attention.recurrent_layers" not in fields:
        interval = fields.integer("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    flags = fields.array("attention.recurrent_layers", "biu")
    if len(flags) not in (layers, blocks):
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


def _card(metadata: Fields, name: str, vocabulary: Vocabulary, tokenizer: Tokenizer, context: int) -> ModelCard:
    def token(role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        return metadata.integer(key, low=0, high=tokenizer.vocab_size - 1) if key in metadata else None

    return ModelCard(
        name=name,
        tokenizer_json=vocabulary.tokenizer_json,
        vocab_size=tokenizer.vocab_size,
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        bos_token=token("bos"),
        eos_token=token("eos"),
        add_bos=vocabulary.add_bos and token("bos") is not None,
        end_tokens=cards.end_tokens(tokenizer, map(token, ("eos", "eot", "eom"))),
        sampling_defaults=cards.sampling_defaults(metadata.under("general.sampling."), _SAMPLING),
        trained_context=context,
        context_limit=context,
    )
