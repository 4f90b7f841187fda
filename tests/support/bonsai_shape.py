"""Write a GGUF file with the tensors of Ternary Bonsai 2 27B and seeded random weights.

It talks nonsense, but costs what the real model costs. Every --type but TQ2_0 holds the same weights.
llama.cpp reads Q2_0, and TQ2_0, where its kernel is tuned.
"""

import argparse
from functools import partial
from pathlib import Path

from bonsaiq.models.architecture import DeltaNet
from tests.support import gguf_writer as writer
from tests.support.paths import DATA
from tests.support.random_models import gain, qwen35, random_for, random_values, sapling_text_metadata, stored_shapes

LAYERS, VOCAB, CONTEXT = 64, 248320, 262144


def bonsai_architecture(layers=LAYERS, vocab=VOCAB, mtp=False):
    return qwen35(
        layers,
        width=5120,
        ffn_width=17408,
        vocab_size=vocab,
        heads=24,
        kv_heads=4,
        head_size=256,
        rope_dimensions=64,
        delta_net=DeltaNet(key_heads=16, value_heads=48, head_size=128, conv_kernel=4),
        draft_head=mtp,
    )


def bonsai_tensors():
    """Name, shape (input width first) and type of the real file's tensors. Q is the file's ternary type."""
    for line in (DATA / "tensors.tsv").read_text().splitlines()[1:]:
        name, dimensions, kind = line.split("\t")[:3]
        yield name, tuple(map(int, dimensions.split(","))), kind


def _ternary_bytes(kind, name, rows, columns):
    """Blocks are drawn from a pool, which is far quicker than drawing 27e9 trits."""
    rng, pool = random_for(name), 8192
    trits = rng.integers(-1, 2, (pool, 128))
    blocks = writer.pack_ternary(kind, trits, gain(name, columns) * rng.uniform(0.8, 1.6, pool))
    return blocks[rng.integers(len(blocks), size=rows * columns // 128 * len(blocks) // pool)]


def _head_tensor(name, shape):
    """Q8_0, as most grafted heads are, with blocks drawn from a pool."""
    if len(shape) == 1:
        return writer.plain_tensor(random_values(name, shape), "F32")
    pool = writer.plain_tensor(random_values(name, (64, shape[1])), "Q8_0")
    blocks, count = pool.make_bytes().reshape(-1, 34), shape[0] * shape[1] // 32
    return writer.TensorRecord(shape, pool.type_id, 34 * count, lambda: random_for(name).choice(blocks, count))


def bonsai_shape_parts(kind="PQ2_0", layers=LAYERS, vocab=VOCAB, template=None, mtp=False):
    """Metadata and tensors for `write_gguf`. Without a `template`, the file gets Sapling's."""
    tensors, rotated = {}, []
    for name, dimensions, tensor_kind in bonsai_tensors():
        if name.startswith("blk.") and int(name.split(".")[1]) >= layers:
            continue
        shape = tuple(vocab if size == VOCAB else size for size in reversed(dimensions))
        if tensor_kind == "Q":
            tensors[name] = writer.ternary_tensor(shape, kind, partial(_ternary_bytes, kind, name, *shape))
            rotated.append(name)
        else:
            tensors[name] = writer.plain_tensor(random_values(name, shape), tensor_kind)
    rotated.remove("token_embd.weight")
    architecture = bonsai_architecture(layers, vocab, mtp)
    for name, shape in stored_shapes(architecture).items():
        if name.startswith(f"blk.{layers}."):
            tensors[name] = _head_tensor(name, shape)

    signs = {width: random_for(str(width)).choice([-1, 1], width) for width in (5120, 6144, 17408)}
    metadata = (
        writer.architecture_metadata(architecture, CONTEXT)
        | {"general.name": "Bonsai 2 27B shape, random weights"}
        | writer.hadamard_metadata(1024, signs, rotated)
        | sapling_text_metadata(vocab, template, filler=lambda token: (f"Ġx{token}", 1))
    )
    return metadata, tensors


def write_bonsai_shape(path, kind="PQ2_0", layers=LAYERS, vocab=VOCAB, template=None, mtp=False):
    return writer.write_gguf(path, *bonsai_shape_parts(kind, layers, vocab, template, mtp))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=writer.TERNARY, default="PQ2_0")
    parser.add_argument("--layers", type=int, default=LAYERS, help="a multiple of 4")
    parser.add_argument("--vocab", type=int, default=VOCAB)
    parser.add_argument("--template", type=Path, help="a file with the chat template; by default Sapling's")
    parser.add_argument("--mtp", action="store_true", help="graft a Q8_0 MTP head on")
    args = parser.parse_args()
    template = args.template and args.template.read_text()
    write_bonsai_shape(args.out, args.type, args.layers, args.vocab, template, args.mtp)


if __name__ == "__main__":
    main()
