"""Token terminals, which mean something only beside a model's vocabulary."""

from collections.abc import Collection, Sequence
from typing import Protocol

from bonsaiq.grammar.gbnf.errors import GrammarError, quoted
from bonsaiq.grammar.gbnf.tree import Grammar

_LONGEST_SPELLING = 256  # no token is longer, and tokenizing a megabyte to learn so is slow


class Vocabulary(Protocol):
    """What grammars need of a tokenizer."""

    @property
    def pieces(self) -> Sequence[bytes]: ...

    @property
    def control_tokens(self) -> Collection[int]: ...

    def encode(self, text: str, *, parse_special: bool) -> list[int]: ...


def single_token(vocabulary: Vocabulary, text: str) -> int | None:
    tokens = vocabulary.encode(text, parse_special=True) if len(text) <= _LONGEST_SPELLING else []
    return tokens[0] if len(tokens) == 1 else None


def resolve_tokens(grammar: Grammar, vocabulary: Vocabulary) -> dict[int | str, int]:
    """The id of each token terminal, by its `TokenRef.token`."""
    ids: dict[int | str, int] = {}
    for ref in grammar.tokens:
        if ref.token in ids:
            continue
        if isinstance(ref.token, int):
            if ref.token >= len(vocabulary.pieces):
                cause = f"this token id is not in the model's vocabulary of {len(vocabulary.pieces)}"
                raise GrammarError(grammar.text, ref.offset, cause)
            ids[ref.token] = ref.token
        elif (token := single_token(vocabulary, ref.token)) is not None:
            ids[ref.token] = token
        else:
            cause = f"{quoted(ref.token)} is not one token of this model"
            raise GrammarError(grammar.text, ref.offset, cause, "quote it to match it as text; rule names take no < >")
    return ids
