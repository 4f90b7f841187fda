"""Write GGUF files with the `gguf` package, Bonsai's ternary types included."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

from bonsaiq.models.architecture import Attention, DeltaNet, Experts, Rope

# Name: type id, bytes per 128 weights. Q2_0_g128 is the first generation's reading of id 42.
TERNARY = {"Q2_0": (42, 36), "Q2_0_g128": (42, 34), "PQ2_0": (142, 34), "PTQ1_0": (143, 28), "TQ2_0": (35, 33)}


@dataclass(frozen=True)
class TensorRecord:
    # Rows first, as NumPy has it.
    shape: tuple[int, ...]
    type_id: int
    size_bytes: int
    # Called only when the tensor is written, so that a large file needs little memory.
    make_bytes: Callable[[], np.ndarray]


def plain_tensor(values, kind):
    """A tensor of one of the `gguf` package's own types."""
    type_id = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(np.asarray(values, np.float32), type_id)
    return TensorRecord(values.shape, type_id, data.nbytes, lambda: data)


def ternary_tensor(shape, kind, make_bytes):
    type_id, group_bytes = TERNARY[kind]
    return TensorRecord(tuple(shape), type_id, shape[0] * shape[1] // 128 * group_bytes, make_bytes)


def pack_ternary(kind, trits, scales):
    """One row of bytes per block, for groups of 128 trits (-1, 0, 1) with one scale each."""
    codes = (trits.reshape(-1, 128) + 1).astype(np.uint8)
    scale_bytes = scales.astype("<f2").reshape(-1, 1).view(np.uint8)
    if kind == "PTQ1_0":
        runs = []
        for start, size, digits in ((0, 16, 5), (80, 8, 5), (120, 2, 4)):
            run = codes[:, start : start + size * digits].reshape(-1, digits, size).astype(np.uint16)
            fraction = sum(run[:, digit] * 3 ** (4 - digit) for digit in range(digits))
            runs.append(((fraction * 256 + 242) // 243).astype(np.uint8))
        return np.hstack([*runs, scale_bytes])
    if kind == "TQ2_0":  # 256 weights share a scale, so every second scale is dropped.
        packed = codes[:, :32] | codes[:, 32:64] << 2 | codes[:, 64:96] << 4 | codes[:, 96:] << 6
        return np.hstack([packed.reshape(-1, 64), scale_bytes[::2]])
    packed = codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
    if kind == "Q2_0":
        return np.hstack([scale_bytes, packed[:, :16], scale_bytes, packed[:, 16:]])
    return np.hstack([scale_bytes, packed])


def write_gguf(path, metadata, tensors, *, hollow=False):
    """`metadata` maps keys to plain values or lists, and `tensors` names to TensorRecords.

    A `hollow` file has the right header and size, but zeros for weights, which take no room on disk.
    """
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if isinstance(value, list | np.ndarray):
            writer.add_array(key, value if isinstance(value, list) else value.tolist())
        elif key != "general.architecture":
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.int8), tensor.size_bytes, raw_dtype=tensor.type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in () if hollow else tensors.values():
        writer.write_tensor_data(tensor.make_bytes())
    writer.close()
    if hollow:
        sizes = [path.stat().st_size, *(tensor.size_bytes for tensor in tensors.values())]
        os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return path


def write_split_gguf(path, metadata, tensors, count):
    """The paths of the parts that stand for `path`."""
    names, parts = list(tensors), []
    for index in range(count):
        keys = metadata if index == 0 else {"general.architecture": metadata["general.architecture"]}
        keys = keys | {"split.no": index, "split.count": count, "split.tensors.count": len(names)}
        part = path.with_stem(f"{path.stem}-{index + 1:05}-of-{count:05}")
        parts.append(write_gguf(part, keys, {name: tensors[name] for name in names[index::count]}))
    return parts


def vocabulary_metadata(tokenizer, vocab_size, pre, filler=lambda token: (f"[PAD{token}]", 5)):
    """The keys for a parsed tokenizer.json. `filler` gives the text and type of an id that it does not have."""
    known = {token: (text, 1) for text, token in tokenizer["model"]["vocab"].items()}
    known |= {added["id"]: (added["content"], 3 if added["special"] else 4) for added in tokenizer["added_tokens"]}
    entries = [known.get(token) or filler(token) for token in range(vocab_size)]
    merges = tokenizer["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [text for text, _ in entries],
        "tokenizer.ggml.token_type": [kind for _, kind in entries],
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }


def architecture_metadata(a, context):
    """The keys for an Architecture. Every fourth layer of a qwen35 model has attention, unless it says otherwise."""
    recurrent = [isinstance(layer.mixer, DeltaNet) for layer in a.layers]
    # The keys must be there even if no layer has attention.
    layers, attention = len(a.layers), (*a.attentions, Attention(4, 2, 32, Rope(16, 1e7)))[0]
    keys = {
        "block_count": len(a.all_layers),
        "context_length": context,
        "embedding_length": a.width,
        "feed_forward_length": a.layers[0].ffn.width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": a.output_norm.epsilon,
        "rope.dimension_count": attention.rope.dimensions,
        "rope.freq_base": attention.rope.base,
    }
    if attention.score_scale:
        keys |= {"attention.scale": attention.score_scale, "residual_scale": a.layers[0].residual_scale}
        keys |= {"embedding_scale": a.embedding_scale, "logit_scale": 1 / a.logit_scale}
    if isinstance(ffn := a.layers[0].ffn, Experts):
        keys |= {"expert_count": ffn.count, "expert_used_count": ffn.used, "expert_feed_forward_length": ffn.width}
    if a.draft_head:
        keys["nextn_predict_layers"] = 1
    if any(recurrent):
        d, pairs = a.layers[recurrent.index(True)].mixer, attention.rope.dimensions // 2
        keys |= {
            "full_attention_interval": 4,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": d.conv_kernel,
            "ssm.state_size": d.head_size,
            "ssm.group_count": d.key_heads,
            "ssm.time_step_rank": d.value_heads,
            "ssm.inner_size": d.value_heads * d.head_size,
        }
        if recurrent != [layer % 4 != 3 for layer in range(layers)]:
            keys["attention.recurrent_layers"] = recurrent + [False] * bool(a.draft_head)
    return {"general.architecture": a.family, "general.quantization_version": 2} | {
        f"{a.family}.{key}": value for key, value in keys.items()
    }


def hadamard_metadata(block_size, signs, rotated, *, tied=False):
    """`signs` maps input widths to vectors. The embedding is always rotated."""
    keys = {
        "version": 2 if tied else 1,
        "block_size": block_size,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": list(signs),
        "sign_values": np.concatenate(list(signs.values())),
        "weight_names": list(rotated),
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
        **({"tied_output": True} if tied else {}),
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}
