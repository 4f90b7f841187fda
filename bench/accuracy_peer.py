"""llama.cpp's logits for accuracy.py, which runs this with the Python that has llama-cpp-python.

usage: accuracy_peer.py MODEL.gguf f16|q8|q8-keys THREADS TOKENS.npy OUT.npy
"""

import sys

import llama_cpp
import numpy as np

# Of keys, and of values.
KV_TYPE_IDS = {"f16": (1, 1), "q8": (8, 8), "q8-keys": (8, 1)}


def main() -> None:
    path, kv_type, threads, tokens_path, out_path = sys.argv[1:]
    tokens = np.load(tokens_path).tolist()
    silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(silence, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {path}")

    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = len(tokens)
    options.n_threads = options.n_threads_batch = int(threads)
    options.type_k, options.type_v = KV_TYPE_IDS[kv_type]
    context = llama_cpp.llama_init_from_model(model, options)
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for position, token in enumerate(tokens):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    if not context or llama_cpp.llama_decode(context, batch):
        sys.exit("llama.cpp could not run the model")

    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    np.save(out_path, np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocab_size)))


if __name__ == "__main__":
    main()
