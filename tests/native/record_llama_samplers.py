"""Record what llama.cpp's samplers make of fixed logits, so that the tests can compare without it.

usage: build/peers/venv/bin/python tests/native/record_llama_samplers.py > tests/data/llama_samplers.json
"""

import ctypes
import json

import llama_cpp as ll
import numpy as np

VOCAB = 160
MIROSTAT_STEPS = 8
ORDER = ["penalties", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# The settings with which each stage does nothing.
NEUTRAL = {
    "repeat_last_n": 64,
    "repeat_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "top_n_sigma": -1.0,
    "top_k": 0,
    "typical_p": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "temperature": 1.0,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "samplers": ORDER,
}
EVERYTHING = {
    "repeat_penalty": 1.3,
    "presence_penalty": 0.4,
    "top_n_sigma": 3.0,
    # Fewer than top-n-sigma leaves: the typical sampler of llama.cpp goes wrong on a logit of -inf.
    "top_k": 50,
    "typical_p": 0.98,
    "top_p": 0.97,
    "min_p": 0.002,
    "xtc_probability": 1.0,
    "temperature": 1.4,
}
CHANGES = [
    *({"top_k": k} for k in (1, 2, 40)),
    *({"top_p": p} for p in (0.0, 0.5, 0.95)),
    *({"min_p": p} for p in (0.01, 0.3, 1.0, 2.0)),
    *({"typical_p": p} for p in (0.0, 0.3, 0.9)),
    *({"top_n_sigma": n} for n in (0.5, 1.0, 2.5)),
    *({"xtc_probability": 1.0, "xtc_threshold": t, "top_k": 30} for t in (0.0, 0.02, 0.1, 0.6)),
    *({"temperature": t, "top_k": 30} for t in (-1.0, 0.0, 0.3, 2.5)),
    {"temperature": 0.8, "dynatemp_range": 0.5, "top_k": 30},
    {"temperature": 0.5, "dynatemp_range": 1.0, "dynatemp_exponent": 1.5, "top_k": 30},
    {"repeat_penalty": 1.5},
    {"repeat_penalty": 0.7, "repeat_last_n": 10, "frequency_penalty": 0.3, "presence_penalty": -0.6},
    {"logit_bias": [[3, 6.0], [5, None], [9, -2.5]]},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
    EVERYTHING,
    EVERYTHING | {"samplers": ORDER[::-1]},
    EVERYTHING | {"samplers": ["temperature", "min_p", "penalties", "top_p"]},
]


def stage(name, s):
    match name:
        case "penalties":
            penalties = s["repeat_penalty"], s["frequency_penalty"], s["presence_penalty"]
            return ll.llama_sampler_init_penalties(VOCAB, s["repeat_last_n"], *penalties)
        case "top_n_sigma":
            return ll.llama_sampler_init_top_n_sigma(s["top_n_sigma"])
        case "top_k":
            return ll.llama_sampler_init_top_k(s["top_k"])
        case "typ_p":
            return ll.llama_sampler_init_typical(s["typical_p"], 0)
        case "top_p":
            return ll.llama_sampler_init_top_p(s["top_p"], 0)
        case "min_p":
            return ll.llama_sampler_init_min_p(s["min_p"], 0)
        case "xtc":
            return ll.llama_sampler_init_xtc(s["xtc_probability"], s["xtc_threshold"], 0, 1)
        case "temperature":
            return ll.llama_sampler_init_temp_ext(s["temperature"], s["dynatemp_range"], s["dynatemp_exponent"])


def bias_stage(biases):
    entries = [ll.llama_logit_bias(token, -np.inf if bias is None else bias) for token, bias in biases]
    return ll.llama_sampler_init_logit_bias(VOCAB, len(entries), (ll.llama_logit_bias * len(entries))(*entries))


def apply(stages, logits):
    """The tokens that remain, ascending, their logits, and the one that a stage drew, if any."""
    entries = (ll.llama_token_data * VOCAB)(*(ll.llama_token_data(*entry, 0) for entry in enumerate(logits)))
    array = ll.llama_token_data_array(entries, VOCAB, -1, False)
    for one in stages:
        ll.llama_sampler_apply(one, ctypes.byref(array))
    kept = sorted((entry.id, entry.logit) for entry in array.data[: array.size] if entry.logit > -np.inf)
    result = {"tokens": [token for token, _ in kept], "logits": [round(logit, 4) for _, logit in kept]}
    return result | ({"drawn": array.data[array.selected].id} if array.selected >= 0 else {})


def chain_case(changes, rows, history):
    settings = NEUTRAL | changes
    stages = [bias_stage(settings.get("logit_bias", [])), *(stage(name, settings) for name in settings["samplers"])]
    for one in stages:
        for token in history:
            ll.llama_sampler_accept(one, token)
    return {"changes": changes, "results": [apply(stages, row) for row in rows]}


def mirostat_case(version, tau, eta, temperature, rows):
    if version == 1:
        mirostat = ll.llama_sampler_init_mirostat(VOCAB, 1, tau, eta, 100)
    else:
        mirostat = ll.llama_sampler_init_mirostat_v2(1, tau, eta)
    stages = [ll.llama_sampler_init_temp(temperature), mirostat]
    return {
        "changes": {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": eta, "temperature": temperature},
        "results": [apply(stages, rows[step % len(rows)]) for step in range(MIROSTAT_STEPS)],
    }


def main():
    random = np.random.default_rng(1)
    zipf = 4 - 1.2 * np.log(random.permutation(VOCAB) + 1)
    rows = [row.round(4).tolist() for row in (random.normal(0, 1, VOCAB), random.normal(-3, 4, VOCAB), zipf)]
    history = random.integers(VOCAB, size=100).tolist()
    sections = {
        "chains": [chain_case(changes, rows, history) for changes in CHANGES],
        "mirostat": [mirostat_case(v, *s, rows) for v in (1, 2) for s in ((2.0, 0.1, 0.8), (2.5, 0.6, 1.2))],
        "rows": rows,
    }
    head = json.dumps({"llama_cpp_python": ll.__version__, "neutral": NEUTRAL, "history": history})[:-1]
    lists = [f'"{name}": [\n' + ",\n".join(map(json.dumps, items)) + "\n]" for name, items in sections.items()]
    print(",\n".join([head, *lists]) + "}")


if __name__ == "__main__":
    main()
