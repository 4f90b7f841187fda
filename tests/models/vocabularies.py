"""Small vocabularies whose merges cross every border in a mixed text, so that any wrong split changes the ids."""

from collections import Counter
from functools import cache
from itertools import pairwise

from bonsaiq.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from bonsaiq.text.tables import BYTE_ALPHABET
from tests.support.gguf_writer import write_gguf
from tests.support.paths import DATA

RECORDED_IDS = DATA / "token_ids.json"
VOCABULARIES = [*PRE_TOKENIZERS, "sentencepiece", "phi3", "gemma4"]
MIXED_TEXT = (
    "I'LL say it's 1234567 or  3.14, they'REN'T ½ ٣٤ Ⅷ x²!\r\n\r\n"
    "def area(r):\n\treturn (r**2)  # why?\n\n\n        pass   \n"
    "camelCaseHTTPServer isn't a/b.\n/c (x)y \uff08z\uff09 \u0570\u0561\u0575 \U0001d44e\n"
    "盆栽は日本の木。 한국어 नमस्ते สวัสดี cafe\u0301 café Привет\n"
    "🌳🌸 👩‍👩‍👧 \u00a0\u3000x<|im_start|>user <think>  a<|im_end|>\n<|im_ end|> whole  "
)
# llama.cpp parts from the makers' patterns at these: it cuts at marks, and takes U+3000 for a space alone.
_MISREAD = {
    **dict.fromkeys(("gpt-4o", "kanana2", "tekken", "pixtral"), "नमस्ते"),
    **dict.fromkeys(("deepseek-llm", "deepseek-coder"), "\u3000"),
}
_LLAMA = {"general.architecture": "llama"}
_ADDED = {"<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4}


def text_for(name):
    return MIXED_TEXT.replace(_MISREAD.get(name, ""), "")


@cache
def _learn_merges(symbols, count):
    """Byte-pair encoding over the text as one word."""
    merges = []
    for _ in range(count):
        pair = Counter(pairwise(symbols)).most_common(1)[0][0]
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == pair:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        merges.append(pair)
        symbols = merged
    return merges


def _merges(symbols):
    """What training would find, then every remaining pair of neighbours."""
    return list(dict.fromkeys([*_learn_merges(tuple(symbols), 30), *pairwise(symbols)]))


def _byte_level(pre):
    merges = _merges([BYTE_ALPHABET[byte] for byte in MIXED_TEXT.encode()])
    # No merge makes "Ġwhole", so only a tokenizer that looks whole words up finds it.
    normal = dict.fromkeys([*BYTE_ALPHABET, *map("".join, merges), "Ġwhole"], 1)
    return normal | _ADDED, {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in merges]}


def _sentencepiece():
    symbols = [symbol for symbol in MIXED_TEXT.replace(" ", "▁") if symbol.isprintable() and symbol < "\u3000"]
    tokens = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    # With "<|im_", llama.cpp would merge typed text into a control token, which we never do.
    merged = [text for text in map("".join, _merges(symbols)) if text != "<|im_"]
    tokens |= dict.fromkeys([*merged, *symbols], 1) | _ADDED | {"<|endoftext|>": 3}
    return tokens, {"model": "llama", "scores": [-float(rank) for rank in range(len(tokens))]}


def _gemma4():
    """Like the real one, it has no token that joins a line break to anything else."""
    tokens = _sentencepiece()[0] | {"\n": 1, "\n\n": 1, "\n\n\n": 1}
    normal = [text for text, kind in tokens.items() if kind == 1]
    halves = [(text[:cut], text[cut:]) for text in normal for cut in range(1, len(text))]
    return tokens, {"model": "gemma4", "merges": [f"{a} {b}" for a, b in halves if a in normal and b in normal]}


def write_vocabulary(path, name):
    if name in PRE_TOKENIZERS:
        tokens, keys = _byte_level(name)
    else:
        tokens, keys = _gemma4() if name == "gemma4" else _sentencepiece()
    keys |= {"tokens": list(tokens), "token_type": list(tokens.values())}
    keys |= {"bos_token_id": list(tokens).index("<|im_start|>"), "eos_token_id": list(tokens).index("<|im_end|>")}
    model = {"general.architecture": "phi3", "general.name": "Phi-3"} if name == "phi3" else _LLAMA
    return write_gguf(path, model | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})
