"""Text from tokens that arrive one at a time."""

import codecs

from bonsaiq.text.tokenizer import Tokenizer


class Detokenizer:
    """What `push` and a last `flush` return adds up to the whole decoded text, however characters are split.

    Control tokens have no text in a reply, unless `spell_control`.
    """

    def __init__(self, tokenizer: Tokenizer, *, spell_control: bool = False) -> None:
        self._pieces = tokenizer.pieces
        self._silent = frozenset() if spell_control else tokenizer.control_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        return "" if token in self._silent else self._decoder.decode(self._pieces[token])

    def flush(self) -> str:
        """U+FFFD for a character that the reply ended inside, else nothing."""
        return self._decoder.decode(b"", final=True)
