"""Embeds texts with another engine. It runs in that engine's Python, so it imports nothing of ours.

python embeddings_peer.py torch|onnx|llama MODEL TOKENIZER_JSON THREADS TEXTS.json VECTORS.npy
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Embed = Callable[[list[str]], Any]
# Texts of like length share a batch, so that little is padding.
ONNX_BATCH = 8
# llama.cpp attends over a whole batch under a mask, so a small one is its best.
LLAMA_BATCH_TOKENS = 512


def torch_engine(model: str, _: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    embed: Embed = SentenceTransformer(model, device="cpu").encode
    return embed


def onnx_engine(model: str, tokenizer_json: str, threads: int) -> Embed:
    import onnxruntime
    import transformers

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(tokenizer_json).parent)

    def embed(texts: list[str]) -> Any:
        order, vectors = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), ONNX_BATCH):
            batch = tokenizer([texts[n] for n in order[start : start + ONNX_BATCH]], padding=True, return_tensors="np")
            rows = session.run(None, dict(batch))[0]
            vectors += list((rows * batch["attention_mask"][..., None].astype(np.float32)).sum(axis=1))
        return np.array(vectors)[np.argsort(order)]

    return embed


def llama_engine(model: str, _: str, threads: int) -> Embed:
    import llama_cpp

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), LLAMA_BATCH_TOKENS)
    engine = llama_cpp.Llama(model, embedding=True, n_threads=threads, n_threads_batch=threads, verbose=False, **sizes)
    embed: Embed = engine.embed
    return embed


def main(engine: str, model: str, tokenizer_json: str, threads: str, texts_path: str, vectors_path: str) -> None:
    make = {"torch": torch_engine, "onnx": onnx_engine, "llama": llama_engine}[engine]
    embed, texts = make(model, tokenizer_json, int(threads)), json.loads(Path(texts_path).read_text())
    embed(texts[:8])
    began, cpu_began = time.perf_counter(), time.process_time()
    vectors = embed(texts)
    print(json.dumps([time.perf_counter() - began, time.process_time() - cpu_began]))
    np.save(vectors_path, np.array(vectors, np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
