"""Small models of any geometry, with seeded random weights and Sapling's vocabulary and chat template."""

import json
import zlib

import gguf
import numpy as np

from bonsaiq.models.architecture import Architecture, Attention, DeltaNet, DenseFfn, LayerSpec, Norm, Rope
from bonsaiq.models.description import TensorType
from bonsaiq.models.families.base import FAMILIES
from bonsaiq.models.gguf.file import TYPE_IDS, read_gguf
from bonsaiq.models.roles import split_name, tensor_shapes
from tests.support import gguf_writer as writer
from tests.support.paths import DATA, SAPLING
from tests.support.reference_model import dequantise_blocks

TOKENIZER = DATA / "sapling/tokenizer.json"
BOS, EOS = 748, 750
# Types that the `gguf` package cannot write, and where their blocks have fp16 scales.
_SCALE_OFFSETS = {
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "Q1_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
}
# Where a block has a second scale, of its minima: at this many times the first, the weights average zero.
_MINIMUM_FACTORS = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def llama(
    layers=2, *, name="llama", width=96, ffn_width=160, vocab_size=768, norm_epsilon=1e-5, draft_head=False,
    heads=4, kv_heads=2, head_size=32, gated_attention=False, qk_norm=False, attention_bias=False, score_scale=None,
    rope_dimensions=None, rope_base=1e4, rope_adjacent=True, delta_net=None, recurrent_layers=None,
    residual_scale=1.0, **scales,
):  # fmt: skip
    """An Architecture whose layers are alike but for their mixers. The vocabulary needs at least 757 tokens."""
    rope, norm = Rope(rope_dimensions or head_size, rope_base, rope_adjacent), Norm(norm_epsilon)
    attention = Attention(heads, kv_heads, head_size, rope, gated_attention, qk_norm, attention_bias, score_scale)
    specs = [LayerSpec(mixer, DenseFfn(ffn_width), norm, residual_scale) for mixer in (attention, delta_net)]
    trunk = tuple(specs[recurrent] for recurrent in recurrent_layers or [False] * layers)
    return Architecture(name, width, vocab_size, trunk, norm, draft_head=specs[0] if draft_head else None, **scales)


def qwen35(layers=4, **changes):
    hybrid = {
        "name": "qwen35",
        "width": 128,
        "ffn_width": 256,
        "recurrent_layers": tuple(layer % 4 != 3 for layer in range(layers)),
        "norm_epsilon": 1e-6,
        "rope_dimensions": 16,
        "rope_base": 1e7,
        "rope_adjacent": False,
        "gated_attention": True,
        "qk_norm": True,
        "delta_net": DeltaNet(key_heads=2, value_heads=4, head_size=32, conv_kernel=4),
    }
    return llama(**hybrid | changes)


def granite(layers=2, **changes):
    scales = {"embedding_scale": 3.0, "score_scale": 0.0625, "residual_scale": 0.22, "logit_scale": 1 / 6}
    return llama(layers, name="granite", **scales | changes)


def random_for(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def gain(name, columns):
    """A scale that keeps activations near one, and spreads the logits."""
    return 1.0 if name == "token_embd.weight" else (3.0 if name == "output.weight" else 1.0) / columns**0.5


def random_values(name, shape):
    """For any tensor but the embedding and the output."""
    noise = random_for(name).standard_normal(shape)
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "scale", "scale.weight")):
        return 1 + 0.1 * noise
    return -np.exp(noise - 3) if name.endswith("ssm_a") else noise / shape[-1] ** 0.5


def sapling_text_metadata(vocab_size, template=None, **options):
    return writer.vocabulary_metadata(json.loads(TOKENIZER.read_text()), vocab_size, "qwen35", **options) | {
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template or read_gguf(SAPLING).metadata.text("tokenizer.chat_template"),
    }


def stored_shapes(architecture, tied=False):
    """By name in a GGUF file, rows first. An MTP head uses the trunk's tables."""
    left_out = {"rope_freqs.weight", "nextn.embed_tokens.weight", "nextn.shared_head_head.weight"}
    return {
        FAMILIES[architecture.family].gguf_name(name): shape[::-1]
        for name, shape in tensor_shapes(architecture).items()
        if split_name(name)[1] not in left_out and not (tied and name == "output.weight")
    }


def _matrix_gain(name, columns, tied):
    return gain("output.weight" if tied and name == "token_embd.weight" else name, columns)


def _values(name, shape, tied):
    if name in ("token_embd.weight", "output.weight"):
        return random_for(name).standard_normal(shape) * _matrix_gain(name, shape[1], tied)
    return random_values(name, shape)


def random_blocks(name, shape, kind, size):
    """Random bytes, under scales that make the weights about as large as `size`."""
    rng, (block_weights, block_bytes, _) = random_for(name), kind.value
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // block_weights, block_bytes), np.uint8)

    def with_scales(scales):
        for offset, factor in zip(_SCALE_OFFSETS[kind.name], (1, _MINIMUM_FACTORS.get(kind.name)), strict=False):
            blocks[:, offset : offset + 2] = (factor * scales).astype("<f2")[:, None].view(np.uint8)
        return blocks

    spread = dequantise_blocks(kind, with_scales(np.ones(len(blocks))).ravel()).std()
    with_scales(size / spread * rng.uniform(0.8, 1.2, len(blocks)))
    return writer.TensorRecord(shape, TYPE_IDS[kind], blocks.nbytes, lambda: blocks)


def gguf_parts(architecture, kind="F32", *, tied=False, hadamard_block=None, context=2048):
    """Metadata and tensors, which a test may edit before `write_gguf`. `kind` is the type of the large matrices.

    Those of an MTP head are Q8_0, and never rotated.
    """
    tensors, rotated = {}, []
    for name, shape in stored_shapes(architecture, tied).items():
        if len(shape) == 1 or any(part in name for part in ("conv1d", "alpha", "beta")):
            tensors[name] = writer.plain_tensor(random_values(name, shape), "F32")
            continue
        if name.startswith(f"blk.{len(architecture.layers)}."):
            tensors[name] = writer.plain_tensor(random_values(name, shape), "Q8_0")
            continue
        rotated.append(name)
        if kind in writer.TERNARY:
            rng, groups = random_for(name), shape[0] * shape[1] // 128
            scales = _matrix_gain(name, shape[1], tied) * rng.uniform(0.8, 1.6, groups)
            data = writer.pack_ternary(kind, rng.integers(-1, 2, shape), scales)
            tensors[name] = writer.ternary_tensor(shape, kind, lambda data=data: data)
        elif kind in _SCALE_OFFSETS:
            tensors[name] = random_blocks(name, shape, TensorType[kind], _matrix_gain(name, shape[1], tied))
        else:
            tensors[name] = writer.plain_tensor(_values(name, shape, tied), kind)

    metadata = writer.architecture_metadata(architecture, context) | sapling_text_metadata(architecture.vocab_size)
    if hadamard_block:
        widths = sorted({tensors[name].shape[1] for name in rotated})
        signs = {width: random_for(str(width)).choice([-1, 1], width) for width in widths}
        rotated.remove("token_embd.weight")
        metadata |= writer.hadamard_metadata(hadamard_block, signs, rotated, tied=tied)
    return metadata, tensors


def write_random_gguf(path, architecture, kind="F32", **options):
    """The options are those of `gguf_parts`."""
    return writer.write_gguf(path, *gguf_parts(architecture, kind, **options))


def write_safetensors(path, tensors, kind):
    header, data = {}, b""
    for name, values in tensors.items():
        stored = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind]).tobytes()
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_random_folder(folder, architecture, kind="BF16", *, tied=False, shards=1, context=2048):
    """The llama model that `write_random_gguf` writes, as Hugging Face stores it."""
    a, attention, tensors = architecture, architecture.attentions[0], {}
    for name, shape in stored_shapes(a, tied).items():
        values = _values(name, shape, tied)
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # GGUF turns adjacent pairs, Hugging Face halves.
            values = values.reshape(-1, attention.head_size // 2, 2, a.width).swapaxes(1, 2).reshape(shape)
        tensors[FAMILIES[a.family].checkpoint_name(a, name)] = values

    folder.mkdir(parents=True, exist_ok=True)
    parts = [f"model-{part + 1:05}-of-{shards:05}.safetensors" for part in range(shards)]
    weight_map = {name: parts[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if weight_map[name] == file}, kind)

    documents = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": a.width,
            "intermediate_size": a.layers[0].ffn.width,
            "num_hidden_layers": len(a.layers),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_size,
            "rms_norm_eps": a.output_norm.epsilon,
            "rope_theta": attention.rope.base,
            "max_position_embeddings": context,
            "tie_word_embeddings": tied,
            "vocab_size": a.vocab_size,
            "bos_token_id": BOS,
            "eos_token_id": EOS,
        },
        "tokenizer.json": json.loads(TOKENIZER.read_text()),
        "tokenizer_config.json": {
            "eos_token": "<|im_end|>",
            "chat_template": read_gguf(SAPLING).metadata.text("tokenizer.chat_template"),
        },
        **({"model.safetensors.index.json": {"weight_map": weight_map}} if shards > 1 else {}),
    }
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document, indent=1))
    return folder
