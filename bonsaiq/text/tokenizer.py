"""Text to token ids and back, from a tokenizer.json."""

import codecs
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile

import tokenizers


def _byte_alphabet() -> str:
    """The character that stands for each byte in a byte-level vocabulary: itself if printable, else one from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
_BYTE_OF_CHARACTER = codecs.charmap_build(BYTE_ALPHABET)
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def _byte_level_piece(token: str) -> bytes:
    try:
        return codecs.charmap_encode(token, "strict", _BYTE_OF_CHARACTER)[0]
    except UnicodeEncodeError:
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    return bytes.fromhex(token[3:5]) if _BYTE_TOKEN.fullmatch(token) else token.replace("▁", " ").encode()


def _word_piece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else " " + token).encode()


class Tokenizer:
    """Immutable, and safe to share among threads. Raises ValueError for a tokenizer that it cannot use."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        source = tokenizers.Tokenizer.from_str(tokenizer_json)
        source.padding = source.truncation = None
        decoder = source.decoder.__getstate__().decode() if source.decoder else ""
        if "ByteLevel" in decoder:
            self._piece = _byte_level_piece
        elif "▁" in decoder:
            self._piece = _sentencepiece_piece
        elif "WordPiece" in decoder:
            self._piece = _word_piece
        else:
            raise ValueError("its decoder is neither byte-level nor SentencePiece nor WordPiece")

        self._compiled = source.compile()
        self._ids = self._compiled.get_vocab()
        if (last := max(self._ids.values(), default=vocab_size)) >= vocab_size:
            raise ValueError(f"it has token id {last}, but the model has only {vocab_size} tokens")
        self._added = self._compiled.added_tokens
        self._unknown = self._ids.get(getattr(source.model, "unk_token", None) or "")
        self.vocab_size = vocab_size
        # Tokens that are cut out of text as whole strings: control tokens and markers.
        self.added_tokens = {added.content: token for token, added in self._added.items()}
        # Tokens that steer the model, such as <|im_end|>. Markers that it writes as text, such as <think>, are not.
        self.control_tokens = frozenset(token for token, added in self._added.items() if added.special)

    @cached_property
    def pieces(self) -> Sequence[bytes]:
        """The bytes of each row of the output layer. Control tokens are spelled out, and padding is empty."""
        pieces = [b""] * self.vocab_size
        for text, token in self._ids.items():
            pieces[token] = self._piece(text)
        for token, added in self._added.items():
            pieces[token] = added.content.encode()
        return tuple(pieces)

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        """Adds no BOS. Unless `parse_special`, the result holds no control token, whatever the text.

        Raises ValueError for a lone surrogate, and for a run of about a million blanks, which some patterns give up on.
        """
        text.encode()
        try:
            tokens = self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=not parse_special).ids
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
        return {p[0]: token for token, p in enumerate(self.pieces) if len(p) == 1 and token not in self.control_tokens}

    def frames_text_with(self, token: int) -> bool:
        """Whether the tokenizer.json asks for `token` in front of every text, as it does for a BOS."""
        return self._compiled.encode("").ids[:1] == [token]

    def framed(self, first: str, second: str | None = None) -> tuple[list[int], list[int]]:
        """A text or a pair with the tokens that the tokenizer.json puts around it, and the type of each token."""
        encoding = self._compiled.encode(first if second is None else (first, second))
        return encoding.ids, encoding.type_ids

    def token_id(self, text: str) -> int | None:
        """The one token whose piece is `text`, if there is one."""
        return self._token_of_piece.get(text.encode(errors="surrogatepass")) if text else None

    @cached_property
    def _token_of_piece(self) -> dict[bytes, int]:
        # Later entries win: a character's own token over its byte token, and an added token over both.
        tokens = dict(zip(self.pieces, range(self.vocab_size), strict=True))
        return tokens | {self.pieces[token]: token for token in self._added}

    def tokens_within(self, text: str) -> list[int]:
        """The tokens that `text` begins with, shortest first. None of them is a control token."""
        tokens = (self.token_id(text[:length]) for length in range(1, len(text) + 1))
        return [token for token in tokens if token is not None and token not in self.control_tokens]

    def tokens_beyond(self, text: str) -> list[int]:
        """The tokens that begin with `text` and go on. None of them is a control token."""
        start, key = text.encode(), self.pieces.__getitem__
        tokens = self._by_piece[bisect_right(self._by_piece, start, key=key) :]
        return list(takewhile(lambda token: key(token).startswith(start), tokens))

    @cached_property
    def _by_piece(self) -> Sequence[int]:
        plain = (token for token in range(self.vocab_size) if token not in self.control_tokens)
        return memoryview(array("i", sorted(plain, key=self.pieces.__getitem__)))

    def build_indexes(self) -> None:
        """Does the slow work behind the look-ups above, which would otherwise fall on their first use."""
        _ = self._by_piece, self._token_of_piece, self._byte_tokens

    def decode(self, tokens: Iterable[int]) -> str:
        """The pieces end to end, with U+FFFD for bytes that are not UTF-8."""
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
