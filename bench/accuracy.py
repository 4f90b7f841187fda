"""How far SmolLM2's predictions on real prose are from the float model's: ours beside llama.cpp's.

Both engines read the same Q8_0 file and the same tokens. Exits with 1 if a ratio is over the target.
The default text is from Query 28 of Isaac Newton's Opticks (1730, public domain), as transcribed for Project Gutenberg
by Suzanne Lybarger, steve harris, Josephine Paolucci and the Online Distributed Proofreading Team.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.native.engine import KvType, Span
from bonsaiq.worker.loading import build_engine
from bonsaiq.worker.memory_plan import plan_memory
from tests.support.reference_model import ReferenceModel, log_softmax
from tests.support.smollm_gguf import write_smollm_gguf

HERE = Path(__file__).parent
TARGET_RATIO = 1.5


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


def peer_logits(python: Path, gguf: Path, tokens: list[int], kv_type: KvType, threads: int) -> np.ndarray:
    tokens_path, out_path = gguf.with_name("tokens.npy"), gguf.with_name("logits.npy")
    np.save(tokens_path, tokens)
    subprocess.run([python, HERE / "accuracy_peer.py", gguf, kv_type, str(threads), tokens_path, out_path], check=True)
    return np.load(out_path)


def divergences(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """KL(reference || logits) in nats, at each position. `reference` holds log-probabilities."""
    return np.array([np.exp(p) @ (p - log_softmax(row)) for p, row in zip(reference, logits, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=HERE / "data/opticks.txt")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of the text's first tokens to use")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer-python", type=Path, default=Path("build/peers/venv/bin/python"))
    args = parser.parse_args()
    if not args.peer_python.exists():
        sys.exit(f"{args.peer_python} is missing: run `make bench-peers`, or give --peer-python")

    checkpoint = load_model(args.model)
    tokens = checkpoint.tokenizer.encode(args.text.read_text("utf-8-sig"), parse_special=False)[: args.tokens]
    reference = log_softmax(ReferenceModel(checkpoint).logits(tokens))
    print(f"{args.model}, {len(tokens)} tokens of {args.text.name}\n")
    print("| KV | engine and weights | mean KL | 99th percentile | same top token | ratio |\n|---|---|---|---|---|---|")

    def report(kv_type: KvType, name: str, logits: np.ndarray, peer_mean: float | None = None) -> float:
        kl, same_top = divergences(reference, logits), np.mean(logits.argmax(1) == reference.argmax(1))
        ratio = f"{kl.mean() / peer_mean:.2f}" if peer_mean else ""
        print(f"| {kv_type} | {name} | {kl.mean():.5f} | {np.quantile(kl, 0.99):.4f} | {same_top:.1%} | {ratio} |")
        return float(kl.mean())

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        gguf = write_smollm_gguf(args.model, Path(folder) / "q8_0.gguf", "Q8_0")
        ours = {"bonsaiq, the same file": load_model(str(gguf)), "bonsaiq, safetensors converted at load": checkpoint}
        for kv_type in ("f16", "q8"):
            peer = report(
                kv_type, "llama.cpp, Q8_0", peer_logits(args.peer_python, gguf, tokens, kv_type, args.threads)
            )
            for name, model in ours.items():
                ratios.append(report(kv_type, name, our_logits(model, tokens, kv_type, args.threads), peer) / peer)
    if not all(ratio <= TARGET_RATIO for ratio in ratios):
        sys.exit(f"a ratio is over the target of {TARGET_RATIO}")


if __name__ == "__main__":
    main()
