"""Embeds texts with MiniLM through HTTP, beside sentence-transformers, ONNX Runtime and llama.cpp in process.

It fails if a target is missed, or if any engine's vectors differ from those of sentence-transformers.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from bench.model_files import cached
from bench.peers import Peers, add_peer_options
from bench.servers import Server, bonsaiq_server
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
TOKENS = (20, 250)
QUERY, QUERIES = "How often should a bonsai be watered?", 200
# How many times as fast as each peer.
TARGETS = {"torch": 1.5, "onnx": 1.5, "llama": 2.0}
NAMES = {"torch": "sentence-transformers", "onnx": "ONNX Runtime, float", "llama": "llama.cpp, Q8_0"}
MOST_OVERHEAD_MS, LEAST_COSINE, MOST_SLOWDOWN, MOST_GROWTH_MB = 10, 0.999, 1.1, 32


def make_texts(model: Model, count: int) -> list[str]:
    words, draw = (Path(__file__).parent / "data/opticks.txt").read_text().split(), random.Random(0)
    lengths = [len(model.tokenizer.encode(word, parse_special=False)) for word in words]
    texts = []
    for _ in range(count):
        room, place, chosen = draw.randint(*TOKENS) - 2, draw.randrange(len(words)), []
        while (room := room - lengths[place]) >= 0:
            chosen.append(words[place])
            place = (place + 1) % len(words)
        texts.append(" ".join(chosen))
    return texts


def embed(server: Server, texts: list[str]) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = server.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    vectors = np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in answer["data"]])
    return time.perf_counter() - began, vectors


def peak_mb(pid: int) -> float:
    """Of a process and its descendants."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    own_kb = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return own_kb / 1000 + sum(map(peak_mb, children))


def query_ms(server: Server) -> tuple[float, float]:
    """The median through HTTP, and the mean in the engine."""
    engine_s = -sum(server.worker_metric("bonsaiq_worker_stage_seconds_total").values())
    median_s = statistics.median(embed(server, [QUERY])[0] for _ in range(QUERIES))
    engine_s += sum(server.worker_metric("bonsaiq_worker_stage_seconds_total").values())
    return 1000 * median_s, 1000 * engine_s / QUERIES


def run_peer(python: Path, engine: str, model: Path, folder: Path, threads: int, texts: list[str]) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        given, vectors = Path(scratch) / "texts.json", Path(scratch) / "vectors.npy"
        given.write_text(json.dumps(texts))
        words = [Path(__file__).with_name("embeddings_peer.py"), engine, model, folder / "tokenizer.json", threads]
        # -P, since this folder has modules with the names of others.
        done = subprocess.run([python, "-P", *map(str, words), given, vectors], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{NAMES[engine]} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])[0], np.load(vectors)


def least_cosine(first: Any, second: Any) -> float:
    return float(((first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", type=Path, required=True, help="has sentence-transformers and onnxruntime")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's source, for its converter")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    add_peer_options(parser)
    options = parser.parse_args()

    model = load_model(MODEL)
    folder, texts = model.files[0].path.parent, make_texts(model, options.texts)
    convert = [options.torch_python, options.llama_cpp / "convert_hf_to_gguf.py", folder, "--outtype", "q8_0"]
    gguf = cached("minilm-Q8_0.gguf", lambda path: subprocess.run([*convert, "--outfile", path], check=True))
    peers = {
        "torch": (options.torch_python, folder),
        "onnx": (options.torch_python, Path(huggingface_hub.hf_hub_download(*ONNX))),
        "llama": (Peers.of(options).python(), gguf),
    }

    tenth = texts[: len(texts) // 10]
    encode = model.tokenizer.compiled().encode
    tokens, tenth_tokens = (sum(len(encode(text).ids) for text in some) for some in (texts, tenth))
    with bonsaiq_server(MODEL, "--threads", options.threads) as server:
        embed(server, tenth)
        tenth_s, before_mb = embed(server, tenth)[0], peak_mb(server.pid)
        our_s, ours = embed(server, texts)
        growth_mb = peak_mb(server.pid) - before_mb
        whole_ms, engine_ms = query_ms(server)
    results = {name: run_peer(each[0], name, each[1], folder, options.threads, texts) for name, each in peers.items()}

    slowdown, cosine = our_s / tokens / (tenth_s / tenth_tokens), least_cosine(ours, results["torch"][1])
    print(f"{len(texts):,} texts, {tokens:,} tokens, {options.threads} threads")
    checks = {f"bonsaiq: {len(texts) / our_s:.1f} texts/s, cosine {cosine:.5f}": cosine >= LEAST_COSINE}
    for name, (seconds, vectors) in results.items():
        cosine, ratio = least_cosine(vectors, results["torch"][1]), seconds / our_s
        line = (
            f"{NAMES[name]}: {len(texts) / seconds:.1f} texts/s, cosine {cosine:.5f}; we are {ratio:.2f} times as fast"
        )
        checks[f"{line} (target {TARGETS[name]})"] = ratio >= TARGETS[name] and cosine >= 0.99
    checks[f"One query: {whole_ms:.1f} ms, {engine_ms:.1f} in the engine"] = whole_ms - engine_ms < MOST_OVERHEAD_MS
    checks[f"Ten times the texts: {slowdown:.2f} times as long a token"] = slowdown <= MOST_SLOWDOWN
    checks[f"Ten times the texts: {growth_mb:.0f} MB more at the peak"] = growth_mb <= MOST_GROWTH_MB
    for line, is_met in checks.items():
        print("met   " if is_met else "MISSED", line)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
