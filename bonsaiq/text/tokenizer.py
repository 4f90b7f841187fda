"""Text to token ids and back, from a tokenizer.json."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile

import tokenizers

from bonsaiq.text.tables import Framing, compile_tokenizer, load_framing, load_tables


class Tokenizer:
    """Immutable, and safe to share among threads. Raises ValueError for a tokenizer that it cannot use."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._json = tokenizer_json
        self._encoder: tokenizers.CompiledTokenizer | None = None
        self._compiling = threading.Lock()
        tables = load_tables(tokenizer_json, vocab_size, lambda compiled: setattr(self, "_encoder", compiled))
        self._by_piece = memoryview(tables.order).cast("i")
        self._unknown, self._frame = tables.unknown, tables.frame
        self.vocab_size = vocab_size
        self.pieces = tables.pieces
        # Tokens that are cut out of text as whole strings: control tokens and markers.
        self.added_tokens = {text: token for token, text, _ in tables.added}
        # Tokens that steer the model, such as <|im_end|>. Markers that it writes as text, such as <think>, are not.
        self.control_tokens = frozenset(token for token, _, is_control in tables.added if is_control)

    def compiled(self) -> tokenizers.CompiledTokenizer:
        """The library cannot store this, and takes up to a second, so it is made when text first needs it."""
        with self._compiling:
            if self._encoder is None:
                self._encoder = compile_tokenizer(self._json, self.vocab_size)[1]
            return self._encoder

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """Adds no BOS. Unless `parse_special`, the result holds no control token, whatever the text.

        Raises ValueError for a lone surrogate, and for a run of about a million blanks, which some patterns give up on.
        """
        text.encode()
        try:
            tokens = self.compiled().encode(text, add_special_tokens=False, encode_special_tokens=not parse_special).ids
        except ValueError as error:
            raise ValueError(f"the text has too long a run of white space to be split into words ({error})") from None
        if parse_special or self.control_tokens.isdisjoint(tokens):
            return tokens
        return [plain for token in tokens for plain in self._as_plain_text(token)]

    def _as_plain_text(self, token: int) -> list[int]:
        """Some vocabularies reach a control token by ordinary merges. It is then spelled byte by byte."""
        if token not in self.control_tokens:
            return [token]
        if token == self._unknown:
            return []
        return self.byte_by_byte(self.pieces[token])

    def byte_by_byte(self, text: bytes) -> list[int]:
        """A token for each byte that has one. Unlike `encode`, it neither normalises the text nor adds a space."""
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        tokens = ((byte, token) for byte in range(256) for token in sorted(self._spelling(bytes([byte]))))
        return {byte: token for byte, token in tokens if token not in self.control_tokens}

    def frames_text_with(self, token: int) -> bool:
        """Whether the tokenizer.json asks for `token` in front of every text, as it does for a BOS."""
        return list(self._frame[:1]) == [token]

    def framing(self, *, pair: bool) -> Framing:
        return load_framing(self._json, self.vocab_size, self.compiled, pair=pair)

    def token_id(self, text: str) -> int | None:
        """The one token whose piece is `text`, if there is one."""
        return next(self._spelling(text.encode(errors="surrogatepass")), None) if text else None

    def _spelling(self, piece: bytes) -> Iterator[int]:
        """The tokens with this piece, the preferred one first."""
        end = bisect_right(self._by_piece, piece, key=self.pieces.__getitem__)
        return takewhile(lambda token: self.pieces[token] == piece, self._by_piece[:end][::-1])

    def tokens_within(self, text: str) -> list[int]:
        """The tokens that `text` begins with, shortest first. None of them is a control token."""
        tokens = (self.token_id(text[:length]) for length in range(1, len(text) + 1))
        return [token for token in tokens if token is not None and token not in self.control_tokens]

    def tokens_beyond(self, text: str) -> list[int]:
        """The tokens that begin with `text` and go on. None of them is a control token."""
        start, key = text.encode(), self.pieces.__getitem__
        tokens = self._by_piece[bisect_right(self._by_piece, start, key=key) :]
        longer = takewhile(lambda token: key(token).startswith(start), tokens)
        return [token for token in longer if token not in self.control_tokens]

    def decode(self, tokens: Iterable[int]) -> str:
        """The pieces end to end, with U+FFFD for bytes that are not UTF-8."""
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
