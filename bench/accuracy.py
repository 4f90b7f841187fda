"""How far a model's predictions on real prose are from its float form's: ours beside llama.cpp's.

Both engines read the same file, made by llama-quantize, and the same tokens. Exits with 1 if a target is missed.
The default text is from Query 28 of Isaac Newton's Opticks (1730, public domain), as transcribed for Project Gutenberg
by Suzanne Lybarger, steve harris, Josephine Paolucci and the Online Distributed Proofreading Team.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench.model_files import cached
from bench.peers import Peers, add_peer_options
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import KvType, Span
from bonsaiq.worker.model.loading import build_engine
from bonsaiq.worker.model.memory_plan import plan_memory
from tests.support import random_models
from tests.support.gguf_writer import plain_tensor, write_gguf
from tests.support.reference_model import ReferenceModel, log_softmax
from tests.support.smollm_gguf import smollm_parts

HERE = Path(__file__).parent
Q8_0_TARGET, OTHER_TARGET, GRANITE_TARGET = 1.5, 1.2, 1.15
GRANITE = "granite-1b-a400m"
REPOSITORIES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    GRANITE: "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MODELS = {
    **REPOSITORIES,
    "generated": "random weights, with widths that K-quants divide",
    "outliers": "SmolLM2-135M-Instruct as a Qwen2 model, with two very large key biases in every head",
}
OUTLIER_SIZE = 150.0


def write_float_model(name: str, path: Path) -> Path:
    if name == "generated":
        shape = random_models.llama(4, width=512, ffn_width=1024, heads=8, head_size=64)
        return random_models.write_random_gguf(path, shape, "BF16")
    model = load_model(REPOSITORIES["135M" if name == "outliers" else name])
    if name != "outliers":
        return write_gguf(path, *smollm_parts(model, "BF16"))

    a = replace(model.architecture, family="qwen2")
    metadata, tensors = smollm_parts(replace(model, architecture=a), "BF16")
    for layer, attention in enumerate(a.attentions):
        heads = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}
        biases = {part: np.zeros((count, attention.head_size)) for part, count in heads.items()}
        # On the pair that RoPE turns least, where the model still works with them.
        biases["k"][:, [attention.head_size // 2 - 1, -1]] = OUTLIER_SIZE, -OUTLIER_SIZE
        tensors |= {f"blk.{layer}.attn_{part}.bias": plain_tensor(b.ravel(), "F32") for part, b in biases.items()}
    return write_gguf(path, metadata, tensors)


def quantise(peers: Peers, source: Path, kind: str, path: Path) -> None:
    command = [peers.program("llama-quantize"), source, path, kind]
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
        sys.exit(f"llama-quantize failed:\n{done.stderr[-2000:]}")


def our_logits(model: Model, tokens: list[int], kv_type: KvType, threads: int) -> np.ndarray:
    plan = plan_memory(model, slots=1, parking_places=0, ctx_size=len(tokens), threads=threads, kv_type=kv_type)
    engine = build_engine(model, replace(plan.capacity, max_logit_rows=plan.max_rows))
    try:
        rows = []
        for start in range(0, len(tokens), plan.max_rows):
            chunk = tokens[start : start + plan.max_rows]
            rows.append(engine.step([Span(chunk, start, list(range(plan.pages)), 0, len(chunk))]).copy())
        return np.vstack(rows)
    finally:
        engine.close()


def peer_logits(python: Path, gguf: Path, tokens: list[int], kv_type: str, threads: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "tokens.npy"), Path(folder, "logits.npy")
        np.save(paths[0], tokens)
        subprocess.run([python, HERE / "accuracy_peer.py", gguf, kv_type, str(threads), *paths], check=True)
        return np.load(paths[1])


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    """KL(reference || logits) in nats per token. `reference` holds log-probabilities."""
    return float(np.mean([np.exp(p) @ (p - log_softmax(row)) for p, row in zip(reference, logits, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="135M", help="; ".join(map(": ".join, MODELS.items())))
    parser.add_argument("--types", nargs="+", default=["Q8_0"], help="as llama-quantize names them")
    parser.add_argument("--kv", nargs="+", choices=["f16", "q8"], default=["f16", "q8"])
    parser.add_argument("--text", type=Path, default=HERE / "data/opticks.txt")
    parser.add_argument("--tokens", type=int, default=512, help="how many of the text's first tokens to use")
    parser.add_argument("--threads", type=int, default=2)
    add_peer_options(parser)
    args = parser.parse_args()
    peers, missed = Peers.of(args), []

    source = cached(f"{args.model}-BF16.gguf", partial(write_float_model, args.model))
    model = load_model(str(source))
    tokens = model.tokenizer.encode(args.text.read_text("utf-8-sig"), parse_special=False)[: args.tokens]
    reference = log_softmax(ReferenceModel(model).logits(tokens))
    print(f"{MODELS[args.model]}; {len(tokens)} tokens of {args.text.name}; {peers.library_version()}\n")
    print("| Weights | KV | KL, bonsaiq | KL, llama.cpp | Ratio |\n|---|---|---|---|---|")
    for kind in args.types:
        gguf = cached(f"{args.model}-{kind}.gguf", partial(quantise, peers, source, kind))
        forms = {kind: str(gguf)}
        if kind == "Q8_0" and args.model in REPOSITORIES:  # A checkpoint becomes Q8_0 at load.
            forms["safetensors"] = REPOSITORIES[args.model]
        target = GRANITE_TARGET if args.model == GRANITE else Q8_0_TARGET if kind == "Q8_0" else OTHER_TARGET
        for kv_type in args.kv:
            # With q8 values too, Granite's graph has more nodes than llama.cpp allots, and it aborts.
            peer_kv = "q8-keys" if (args.model, kv_type) == (GRANITE, "q8") else kv_type
            theirs = mean_kl(reference, peer_logits(peers.python(), gguf, tokens, peer_kv, args.threads))
            for form, spec in forms.items():
                ours = mean_kl(reference, our_logits(load_model(spec), tokens, kv_type, args.threads))
                print(f"| {form} | {kv_type} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.2f} |", flush=True)
                if not ours / theirs <= target:
                    missed.append(f"{form} with {kv_type} KV")
    if missed:
        sys.exit(f"over the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
