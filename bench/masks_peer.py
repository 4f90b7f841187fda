"""Times llama.cpp's grammar sampler for masks.py. Runs under the Python that has llama-cpp-python.

usage: masks_peer.py FOLDER, which holds vocabulary.gguf and work.json. For each grammar it writes N.steps: per step,
the seconds of the mask as a float64, then the mask's bits. N.compile has the seconds of each compile.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import llama_cpp as ll
import numpy as np

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def time_walks(vocab, grammar, walks, steps_file, compile_file):
    candidates = np.zeros(ll.llama_vocab_n_tokens(vocab), CANDIDATE)
    candidates["id"] = np.arange(len(candidates))
    data = candidates.ctypes.data_as(ctypes.POINTER(ll.llama_token_data))
    array = ll.llama_token_data_array(data=data, size=len(candidates), selected=-1, sorted=False)
    for walk in walks:
        start = time.perf_counter()
        sampler = ll.llama_sampler_init_grammar(vocab, grammar.encode(), b"root")
        compile_file.write(np.float64(time.perf_counter() - start).tobytes())
        for token in walk:
            candidates["logit"] = 0
            start = time.perf_counter()
            ll.llama_sampler_apply(sampler, ctypes.byref(array))
            seconds = time.perf_counter() - start
            allowed = np.isfinite(candidates["logit"])
            steps_file.write(np.float64(seconds).tobytes() + np.packbits(allowed, bitorder="little").tobytes())
            if not allowed[token]:
                return  # accepting it would abort; masks.py sees the difference
            ll.llama_sampler_accept(sampler, token)
        ll.llama_sampler_free(sampler)


def main():
    folder = Path(sys.argv[1])
    quiet = ll.llama_log_callback(lambda *_: None)
    ll.llama_log_set(quiet, None)
    options = ll.llama_model_default_params()
    options.vocab_only = True
    vocab = ll.llama_model_get_vocab(ll.llama_model_load_from_file(bytes(folder / "vocabulary.gguf"), options))
    for index, work in enumerate(json.loads((folder / "work.json").read_text())):
        # A single mask can take minutes on an ambiguous grammar, so a timer ends each child.
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        signal.setitimer(signal.ITIMER_REAL, work["seconds"])
        with (
            (folder / f"{index}.steps").open("wb", 0) as steps,
            (folder / f"{index}.compile").open("wb", 0) as compiles,
        ):
            time_walks(vocab, work["grammar"], work["walks"], steps, compiles)
        os._exit(0)


if __name__ == "__main__":
    main()
