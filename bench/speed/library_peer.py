"""llama.cpp's bare library, run by the Python that has llama-cpp-python.

The one argument is a JSON object of settings. Each line of input names a trial, and is answered with a line of JSON
that holds its rates in tokens a second.
"""

import ctypes
import json
import sys
import time

import llama_cpp

KV_TYPE_IDS = {"f16": 1, "q8_0": 8}
BATCH_TOKENS = 512
PIECE_TOKENS, SPARE_SEQUENCE = 128, 1

# Sequence, position, and whether logits are wanted.
Row = tuple[int, int, bool]


@llama_cpp.llama_log_callback
def keep_silent(*_: object) -> None:
    pass


class Library:
    def __init__(self, path: str, kv_type: str, threads: int, sequences: int, depth: int) -> None:
        llama_cpp.llama_log_set(keep_silent, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        if not model:
            sys.exit(f"llama.cpp cannot load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max = sequences + bool(depth)
        options.kv_unified = bool(depth)
        options.n_ctx = sequences * (depth + BATCH_TOKENS)
        options.n_batch = BATCH_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.type_k = options.type_v = KV_TYPE_IDS[kv_type]
        self._context = llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            sys.exit(f"llama.cpp cannot make a context for {path}")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)

    def prefill_rate(self, start: int, tokens: int) -> float:
        return tokens / self._step([(0, start + i, i == tokens - 1) for i in range(tokens)])

    def decode_rate(self, start: int, steps: int, sequences: int = 1) -> float:
        times_s = [self._step([(s, start + i, True) for s in range(sequences)]) for i in range(steps)]
        return steps * sequences / sum(times_s)

    def forget_from(self, position: int) -> None:
        if not position:
            llama_cpp.llama_memory_clear(self._memory, False)
        elif not llama_cpp.llama_memory_seq_rm(self._memory, 0, position, -1):
            sys.exit("llama.cpp cannot shorten this model's context")

    def fill(self, depth: int) -> None:
        """Computing a deep context takes minutes. A step costs the same whatever the context says, so one piece is
        computed, and copied to each later place by way of a spare sequence."""
        self.prefill_rate(0, PIECE_TOKENS)
        piece = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, 0))()
        size = llama_cpp.llama_state_seq_get_data(self._context, piece, len(piece), 0)
        for start in range(PIECE_TOKENS, depth, PIECE_TOKENS):
            if not llama_cpp.llama_state_seq_set_data(self._context, piece, size, SPARE_SEQUENCE):
                sys.exit("llama.cpp cannot copy a context")
            llama_cpp.llama_memory_seq_add(self._memory, SPARE_SEQUENCE, -1, -1, start)
            llama_cpp.llama_memory_seq_cp(self._memory, SPARE_SEQUENCE, 0, -1, -1)
            llama_cpp.llama_memory_seq_rm(self._memory, SPARE_SEQUENCE, -1, -1)
        if llama_cpp.llama_memory_seq_pos_max(self._memory, 0) != depth - 1:
            sys.exit(f"the context is not {depth} tokens deep")

    def _step(self, rows: list[Row]) -> float:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (sequence, position, wants_logits) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = (37 * position + sequence) % 740, position, wants_logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        began = time.perf_counter()
        if llama_cpp.llama_decode(self._context, batch):
            sys.exit("llama_decode failed")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - began


def main() -> None:
    settings = json.loads(sys.argv[1])
    depth, prompt_tokens, streams = settings["depth"], settings["prompt_tokens"], settings["streams"]
    library = Library(settings["path"], settings["kv_type"], settings["threads"], streams, depth)
    if depth:
        library.fill(depth)
    # The first steps fault in the weights and the buffers.
    library.prefill_rate(depth, 8)
    library.decode_rate(depth + 8, 1)
    print("{}", flush=True)

    for line in sys.stdin:
        library.forget_from(depth)
        match line.strip():
            case "prefill":
                rates = {"prefill": library.prefill_rate(0, prompt_tokens)}
            case "decode":
                rates = {"decode": library.decode_rate(0, settings["decode_steps"])}
            case "streams":
                rates = {"streams": library.decode_rate(0, settings["stream_steps"], streams)}
            case "deep":
                rates = {"prefill": library.prefill_rate(depth, prompt_tokens)}
                rates["decode"] = library.decode_rate(depth + prompt_tokens, settings["decode_steps"])
            case unknown:
                sys.exit(f"no trial is called {unknown}")
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main()
