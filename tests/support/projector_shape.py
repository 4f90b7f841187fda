"""Write an mmproj file with the tensors of Ternary Bonsai 2 27B's Q8_0 projector, and seeded random weights."""

import math
import sys
import zlib
from functools import partial
from pathlib import Path

import gguf
import numpy as np

LAYERS, WIDTH, FFN_WIDTH, MODEL_WIDTH = 27, 1152, 4304, 5120
METADATA = {
    "general.architecture": "clip",
    "clip.projector_type": "qwen3vl_merger",
    "clip.vision.block_count": LAYERS,
    "clip.vision.embedding_length": WIDTH,
    "clip.vision.feed_forward_length": FFN_WIDTH,
    "clip.vision.attention.head_count": 16,
    "clip.vision.attention.layer_norm_epsilon": 1e-6,
    "clip.vision.projection_dim": MODEL_WIDTH,
    "clip.vision.patch_size": 16,
    "clip.vision.image_size": 768,
    "clip.vision.spatial_merge_size": 2,
    "clip.vision.image_mean": [0.5] * 3,
    "clip.vision.image_std": [0.5] * 3,
    "clip.vision.is_deepstack_layers": [False] * LAYERS,
}


def projector_tensors():
    """Name, shape (rows first) and type."""

    def linear(name, rows, columns):
        return [
            (f"{name}.weight", (rows, columns), "F16" if columns % 32 else "Q8_0"),
            (f"{name}.bias", (rows,), "F32"),
        ]

    def norm(name):
        return [(f"{name}.{suffix}", (WIDTH,), "F32") for suffix in ("weight", "bias")]

    tensors = [(f"v.patch_embd.{name}", (WIDTH, 3, 16, 16), "F32") for name in ("weight", "weight.1")]
    tensors += [("v.patch_embd.bias", (WIDTH,), "F32"), ("v.position_embd.weight", (48 * 48, WIDTH), "F32")]
    for block in (f"v.blk.{layer}." for layer in range(LAYERS)):
        tensors += norm(block + "ln1") + linear(block + "attn_qkv", 3 * WIDTH, WIDTH)
        tensors += linear(block + "attn_out", WIDTH, WIDTH) + norm(block + "ln2")
        tensors += linear(block + "ffn_up", FFN_WIDTH, WIDTH) + linear(block + "ffn_down", WIDTH, FFN_WIDTH)
    return tensors + norm("v.post_ln") + linear("mm.0", 4 * WIDTH, 4 * WIDTH) + linear("mm.2", MODEL_WIDTH, 4 * WIDTH)


def random_bytes(name, shape, kind):
    """Runs of 32 values are drawn from a pool, which is far quicker than drawing them all."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    spread = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
    pool = rng.normal(float(len(shape) == 1 and name.endswith("weight")), spread, (1024, 32)).astype(np.float32)
    runs = gguf.quantize(pool, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    return runs[rng.integers(len(runs), size=-(-math.prod(shape) // 32))].reshape(-1)[: _size_bytes(shape, kind)]


def _size_bytes(shape, kind):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return math.prod(shape) // weights * size


def write_projector_shape(path, *, hollow=False):
    from tests.support.gguf_writer import TensorRecord, write_gguf  # The recorder's Python has no bonsaiq.

    tensors = {
        name: TensorRecord(
            shape, gguf.GGMLQuantizationType[kind], _size_bytes(shape, kind), partial(random_bytes, name, shape, kind)
        )
        for name, shape, kind in projector_tensors()
    }
    return write_gguf(path, METADATA, tensors, hollow=hollow)


def write_seeing_bonsai(folder, *, hollow_projector=False, **sizes):
    """The paths of a hollow model of Bonsai's shape and of its projector, under their published names."""
    from tests.support.bonsai_shape import bonsai_shape_parts
    from tests.support.gguf_writer import write_gguf

    metadata, tensors = bonsai_shape_parts(**sizes)
    metadata["tokenizer.ggml.tokens"][-3:] = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    metadata["tokenizer.ggml.token_type"][-3:] = [3] * 3
    return (
        write_gguf(folder / "Ternary-Bonsai-2-27B-PQ2_0.gguf", metadata, tensors, hollow=True),
        write_projector_shape(folder / "Ternary-Bonsai-2-27B-mmproj-Q8_0.gguf", hollow=hollow_projector),
    )


if __name__ == "__main__":
    write_projector_shape(Path(sys.argv[1]))
