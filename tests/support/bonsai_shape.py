"""Write a GGUF file with the tensors of Ternary Bonsai 2 27B and seeded random weights.

It talks nonsense, but costs what the real model costs. Every --type but TQ2_0 holds the same weights.
llama.cpp reads Q2_0, and TQ2_0, where its kernel is tuned.
"""

import argparse
from functools import partial
from pathlib import Path

from bonsaiq.models.description import DeltaNet
from tests.support import gguf_writer as writer
from tests.support.paths import DATA
from tests.support.random_models import gain, qwen35, random_for, random_values, sapling_text_metadata

LAYERS, VOCAB, CONTEXT = 64, 248320, 262144


def bonsai_architecture(layers=LAYERS, vocab=VOCAB):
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


def bonsai_shape_parts(kind="PQ2_0", layers=LAYERS, vocab=VOCAB, template=None):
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

    signs = {width: random_for(str(width)).choice([-1, 1], width) for width in (5120, 6144, 17408)}
    metadata = (
        writer.architecture_metadata(bonsai_architecture(layers, vocab), CONTEXT)
        | {"general.name": "Bonsai 2 27B shape, random weights"}
        | writer.hadamard_metadata(1024, signs, rotated)
        | sapling_text_metadata(vocab, template, filler=lambda token: (f"Ġx{token}", 1))
    )
    return metadata, tensors


def write_bonsai_shape(path, kind="PQ2_0", layers=LAYERS, vocab=VOCAB, template=None):
    return writer.write_gguf(path, *bonsai_shape_parts(kind, layers, vocab, template))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=writer.TERNARY, default="PQ2_0")
    parser.add_argument("--layers", type=int, default=LAYERS, help="a multiple of 4")
    parser.add_argument("--vocab", type=int, default=VOCAB)
    parser.add_argument("--template", type=Path, help="a file with the chat template; by default Sapling's")
    args = parser.parse_args()
    write_bonsai_shape(args.out, args.type, args.layers, args.vocab, args.template and args.template.read_text())


if __name__ == "__main__":
    main()
