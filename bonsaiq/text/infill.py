"""The tokens with which a vocabulary marks a hole in a file."""

from dataclasses import dataclass

from bonsaiq.text.tokenizer import Tokenizer

# Prefix, suffix and middle. Without a middle, the suffix comes first and the reply goes on from the prefix.
_HOLES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Bonsai, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("[PREFIX]", "[SUFFIX]"),  # Codestral
)
_PROJECTS = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<|reponame|>")
_FILES = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>", "<|filename|>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "<|EOT|>")


@dataclass(frozen=True)
class InfillMarkers:
    prefix: int
    suffix: int
    middle: int | None
    # These open a project, and each of its files.
    project: int | None
    file: int | None
    end: int | None

    @property
    def all(self) -> frozenset[int]:
        return frozenset(token for token in vars(self).values() if token is not None)

    @property
    def stops(self) -> tuple[int, ...]:
        """A model that writes any marker has finished the hole, and is going on to the next file."""
        return tuple(sorted(self.all))


def infill_markers(tokenizer: Tokenizer) -> InfillMarkers | None:
    def find(*spellings: str) -> int | None:
        tokens = (tokenizer.added_tokens.get(text, tokenizer.token_id(text.replace("▁", " "))) for text in spellings)
        return next((token for token in tokens if token is not None), None)

    for spellings in _HOLES:
        tokens = [token for token in map(find, spellings) if token is not None]
        if len(tokens) == len(spellings):
            prefix, suffix, *middle = tokens
            return InfillMarkers(
                prefix, suffix, next(iter(middle), None), *(find(*s) for s in (_PROJECTS, _FILES, _ENDS))
            )
    return None
