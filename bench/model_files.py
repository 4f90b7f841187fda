"""The GGUF files that benchmarks run. Each is written on first use and kept in build/models, or $BENCH_MODELS."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.peers import BUILD, Peers
from bonsaiq.models.architecture import Experts
from bonsaiq.models.description import TensorType
from tests.support.bonsai_shape import LAYERS, VOCAB, bonsai_shape_parts, write_bonsai_shape
from tests.support.gguf_writer import TERNARY, TensorRecord, architecture_metadata, plain_tensor, write_gguf
from tests.support.random_models import (
    gain,
    llama,
    random_blocks,
    random_values,
    sapling_text_metadata,
    stored_shapes,
    write_random_gguf,
)
from tests.support.smollm_gguf import write_smollm_gguf

FOLDER = Path(os.environ.get("BENCH_MODELS") or BUILD / "models")
_IQ2_BN = 135


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """A write that is interrupted leaves nothing under `name`."""
    path = FOLDER / name
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = FOLDER / f"{os.getpid()}-{name}"
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path


def bonsai_full() -> Path:
    """7.2 GB: the tensors of Ternary Bonsai 2 27B, with random weights."""
    return cached("full-PQ2_0.gguf", write_bonsai_shape)


def bonsai_eighth(kind: str = "PQ2_0") -> Path:
    """An eighth of its layers and of its vocabulary. llama.cpp reads Q2_0 and TQ2_0, and ik_llama.cpp IQ2_BN."""
    if kind == "IQ2_BN":
        return cached(f"eighth-{kind}.gguf", _write_iq2_bn_eighth)
    return cached(f"eighth-{kind}.gguf", lambda path: write_bonsai_shape(path, kind, LAYERS // 8, VOCAB // 8))


def _write_iq2_bn_eighth(path: Path) -> None:
    """For timing only. A row is one float scale and its 2-bit codes, and ik_llama.cpp leaves out the rotations."""

    def retyped(tensor: TensorRecord) -> TensorRecord:
        rows, columns = tensor.shape
        codes = np.random.default_rng(0).integers(0, 3, (4, 64, columns // 4), np.uint8)
        packed = codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6
        some_rows = np.hstack([np.full((64, 1), columns**-0.5, "<f4").view(np.uint8), packed])
        row_bytes = some_rows.shape[1]
        return TensorRecord(tensor.shape, _IQ2_BN, rows * row_bytes, lambda: np.resize(some_rows, (rows, row_bytes)))

    metadata, tensors = bonsai_shape_parts("PQ2_0", LAYERS // 8, VOCAB // 8)
    ternary = {name: retyped(tensor) for name, tensor in tensors.items() if tensor.type_id == TERNARY["PQ2_0"][0]}
    write_gguf(path, metadata, tensors | ternary)


def smollm(size: str = "360M", kind: str = "Q8_0") -> Path:
    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    return cached(f"smollm-{size}-{kind}.gguf", lambda path: write_smollm_gguf(repository, path, kind))


def granite_experts() -> Path:
    repository = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return cached("granite-1b-a400m-Q8_0.gguf", lambda path: write_smollm_gguf(repository, path, "Q8_0"))


def qwen3_30b_eighth() -> Path:
    """An eighth of Qwen3-30B-A3B's layers and vocabulary, with random weights in the types of a Q4_K_M file."""
    return cached("qwen3-30b-a3b-eighth-Q4_K_M.gguf", _write_qwen3_30b_eighth)


def _write_qwen3_30b_eighth(path: Path) -> None:
    heads = {"heads": 32, "kv_heads": 4, "head_size": 128, "qk_norm": True, "rope_adjacent": False}
    dense = llama(6, name="qwen3moe", width=2048, vocab_size=18_992, **heads)
    shape = replace(dense, layers=tuple(replace(layer, ffn=Experts(128, 8, 768)) for layer in dense.layers))
    # llama-quantize gives these more bits in half of the layers.
    wider = {"output.weight"} | {f"blk.{n}.{role}.weight" for n in (0, 3, 5) for role in ("attn_v", "ffn_down_exps")}

    def tensor(name: str, sizes: tuple[int, ...]) -> TensorRecord:
        if len(sizes) == 1 or "ffn_gate_inp" in name:
            return plain_tensor(random_values(name, sizes), "F32")
        kind, experts = TensorType["Q6_K" if name in wider else "Q4_K"], sizes[0] if len(sizes) == 3 else 1
        one = random_blocks(name, sizes[-2:], kind, gain(name, sizes[-1]))
        # Experts that are copies of each other are routed, read and multiplied like any others.
        return TensorRecord(
            sizes, one.type_id, experts * one.size_bytes, lambda: np.tile(one.make_bytes(), (experts, 1))
        )

    tensors = {name: tensor(name, sizes) for name, sizes in stored_shapes(shape).items()}
    write_gguf(path, architecture_metadata(shape, 40_960) | sapling_text_metadata(shape.vocab_size), tensors)


def llama_1b(kind: str, peers: Peers) -> Path:
    """The shape of Llama 3.2 1B with random weights, as llama-quantize stores it for `kind`, such as Q4_K_M."""
    shape = llama(16, width=2048, ffn_width=8192, vocab_size=128_256, heads=32, kv_heads=8, head_size=64)

    def quantise(path: Path) -> None:
        program = peers.program("llama-quantize")
        source = cached("llama-1B-F16.gguf", lambda path: write_random_gguf(path, shape, "F16", tied=True))
        done = subprocess.run([program, source, path, kind], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"llama-quantize failed:\n{done.stderr[-2000:]}")

    return cached(f"llama-1B-{kind}.gguf", quantise)
