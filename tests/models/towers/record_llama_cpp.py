"""Add llama.cpp's log-probabilities at Q8_0 to SmolVLM's recordings, which shows what that type costs this model.

It is given the exact rows that enter the language model in transformers, so its tower and resizing play no part. Run it
after record_towers.py, with a Python that has llama-cpp-python. The present figures came from 0.3.38. It needs

    python -m tests.support.smollm_gguf HuggingFaceTB/SmolVLM-256M-Instruct build/towers/smolvlm.gguf --type Q8_0
"""

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np

ROOT = Path(__file__).resolve().parents[3]
SCRATCH, OUT = ROOT / "build/towers", ROOT / "tests/data/towers"
Q8_0 = 8


def last_logits(model, rows, count):
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = len(rows)
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = Q8_0
    context, batch = llama_cpp.llama_init_from_model(model, options), llama_cpp.llama_batch_init(*rows.shape, 1)
    batch.n_tokens = len(rows)
    ctypes.memmove(batch.embd, rows.ctypes.data, rows.nbytes)
    for position in range(len(rows)):
        batch.pos[position], batch.logits[position] = position, position >= len(rows) - count
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (count, vocab_size)).astype(np.float64)


def main():
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(
        bytes(SCRATCH / "smolvlm.gguf"), llama_cpp.llama_model_default_params()
    )
    for path in OUT.glob("smolvlm-*.npz"):
        recorded = dict(np.load(path))
        logits = last_logits(model, np.load(SCRATCH / f"{path.stem}.npy"), len(recorded["reply"]))
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        recorded["llama_cpp"] = np.take_along_axis(logprobs, recorded["top"], axis=1).astype(np.float32)
        np.savez_compressed(path, **recorded)


if __name__ == "__main__":
    main()
