"""Text from tokens that arrive one at a time."""

import codecs

from bonsaiq.text.tokenizer import Tokenizer

# Lone surrogates, which no decoded text holds. So one can stand for a token where tokens and text are matched together.
STAND_INS = "".join(map(chr, range(0xD800, 0xE000)))


class Detokenizer:
    """What `push` and a last `flush` return adds up to the whole decoded text, however characters are split.

    Control tokens have no text in a reply. A shallow copy is independent of its original.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = tokenizer.pieces
        self._silent = tokenizer.control_tokens
        self._partial = b""

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._silent:
            return ""
        data = self._partial + self._pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD for a character that the reply ended inside, else nothing."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
