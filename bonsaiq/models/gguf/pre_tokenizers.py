"""What each name in tokenizer.ggml.pre stands for: how a byte-level vocabulary cuts text into words."""

from dataclasses import dataclass
from typing import Any

from bonsaiq.models.fields import shown
from bonsaiq.protocol.errors import ModelError


@dataclass(frozen=True)
class PreTokenizer:
    # Each pattern cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # Every digit is cut out before the patterns apply.
    lone_digits: bool = False
    # A word that is in the vocabulary is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    add_bos: bool = False

    def steps(self) -> list[dict[str, Any]]:
        """As a tokenizer.json lists them."""
        digits = [{"type": "Digits", "individual_digits": True}] if self.lone_digits else []
        split = {"behavior": "Isolated", "invert": False}
        return [*digits, *({"type": "Split", "pattern": {"Regex": pattern}, **split} for pattern in self.patterns)]


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)
_LLAMA3 = (_CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,)
_QWEN2 = (_CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,)
_SEED_CODER = (_CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|" + _SPACES,)
_QWEN35 = (_CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,)


def _by_case(ending: str, number: str) -> tuple[str, ...]:
    """A capital after a small letter begins a new word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return ("|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]),)


# DeepSeek LLM's letters are those that have case, except in these ranges.
_NO_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U00016edf\U0001d400-\U0001dfff"
)
_CASED_WORD = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + _NO_LETTERS + "]]+"
_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_EASTERN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

PRE_TOKENIZERS = {
    "qwen35": PreTokenizer(_QWEN35),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez", "kormo", "f2llmv2"), PreTokenizer(_QWEN2)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer(_LLAMA3)),
    **dict.fromkeys(("gpt-2", "mellum", "granite-docling", "a.x-4.0", "trillion"), PreTokenizer(_GPT2)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "minerva-7b"), PreTokenizer(_GPT2, lone_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "midm-2.0"),
        PreTokenizer(_LLAMA3, whole_words=True, add_bos=True),
    ),
    **dict.fromkeys(("gpt-4o", "kanana2"), PreTokenizer(_by_case(_CONTRACTION + "?", r"\p{N}{1,3}"))),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer(_by_case("", r"\p{N}"), whole_words=True, add_bos=True)),
    "deepseek-llm": PreTokenizer((r"[\r\n]", _CASED_WORD, _PUNCTUATION, r"\s+$", _EASTERN_SCRIPTS, r"\p{N}+")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN_SCRIPTS, r"\p{N}")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", *_LLAMA3), whole_words=True),
    "seed-coder": PreTokenizer(_SEED_CODER),
}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise ModelError(f"the pre-tokenizer {shown(name)} is not supported; supported are {', '.join(PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]
