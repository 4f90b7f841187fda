"""The tables of a vocabulary. A large one's are built once, and every later process reads them from a file."""

import codecs
import json
import re
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import tokenizers

from bonsaiq.cache_files import remembered

# A smaller vocabulary's tables take a few milliseconds.
LEAST_REMEMBERED_TOKENS = 4096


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


class Tables(NamedTuple):
    # The bytes of each row of the output layer. Control tokens are spelled out, and padding is empty.
    pieces: Sequence[bytes]
    # Every token as an int32, by its piece. Among equals the last is the one that text means.
    order: bytes
    # Id, text, and whether it is a control token.
    added: Sequence[tuple[int, str, bool]]
    unknown: int | None
    # What an empty text becomes.
    frame: Sequence[int]


def compile_tokenizer(text: str, vocab_size: int) -> tuple[tokenizers.Tokenizer, tokenizers.CompiledTokenizer]:
    """Added tokens that the model has no row for are left out, such as the image token of Gemma 3's smallest sizes."""
    source = tokenizers.Tokenizer.from_str(text)
    source.padding = source.truncation = None
    compiled = source.compile()
    if max(compiled.added_tokens, default=-1) >= vocab_size:
        document = json.loads(text)
        kept = [token for token in document["added_tokens"] if token["id"] < vocab_size]
        if kept != document["added_tokens"]:
            return compile_tokenizer(json.dumps(document | {"added_tokens": kept}), vocab_size)
    return source, compiled


def load_tables(tokenizer_json: str, vocab_size: int, keep: Callable[[tokenizers.CompiledTokenizer], None]) -> Tables:
    """`keep` gets the compiled tokenizer, if one had to be made. Raises ValueError for one that is unusable."""

    def build() -> Tables:
        source, compiled = compile_tokenizer(tokenizer_json, vocab_size)
        keep(compiled)
        return _tables(source, compiled, vocab_size)

    return Tables(*_built_once("tables-v1", tokenizer_json, vocab_size, build))


class Framing(NamedTuple):
    """What a tokenizer.json makes of a sample text, or of a pair."""

    tokens: Sequence[int]
    types: Sequence[int]
    # Each text's own tokens.
    texts: Sequence[Sequence[int]]


def load_framing(
    tokenizer_json: str, vocab_size: int, compiled: Callable[[], tokenizers.CompiledTokenizer], *, pair: bool
) -> Framing:
    """An encoder's worker gets only tokens. So it need not compile a tokenizer, which may outweigh the model."""

    def build() -> Framing:
        whole = compiled().encode(("a", "b") if pair else "a")
        texts = [compiled().encode(text, add_special_tokens=False).ids for text in ("ab" if pair else "a")]
        return Framing(whole.ids, whole.type_ids, texts)

    return Framing(*_built_once("pair-frames-v1" if pair else "frames-v1", tokenizer_json, vocab_size, build))


def _built_once(kind: str, tokenizer_json: str, vocab_size: int, build: Callable[[], tuple[Any, ...]]) -> Any:
    if vocab_size < LEAST_REMEMBERED_TOKENS:
        return build()
    given = f"{tokenizers.__version__} {vocab_size} {tokenizer_json}".encode()
    return msgpack.unpackb(remembered(kind, given, [Path(__file__)], lambda: msgpack.packb(build())), use_list=False)


def _tables(source: tokenizers.Tokenizer, compiled: tokenizers.CompiledTokenizer, vocab_size: int) -> Tables:
    piece_of, ids, added = _speller(source), compiled.get_vocab(), compiled.added_tokens
    if (last := max(ids.values(), default=vocab_size)) >= vocab_size:
        raise ValueError(f"it has token id {last}, but the model has only {vocab_size} tokens")
    pieces = [b""] * vocab_size
    for text, token in ids.items():
        pieces[token] = piece_of(text)
    for token, entry in added.items():
        # Gemma adds its runs of spaces, and spells them as the rest of its vocabulary does.
        is_spelled = piece_of is _sentencepiece_piece and not entry.special
        pieces[token] = piece_of(entry.content) if is_spelled else entry.content.encode()
    # The sort is stable: a character's own token follows its byte token, and an added token follows both.
    order = sorted([*(token for token in range(vocab_size) if token not in added), *added], key=pieces.__getitem__)
    return Tables(
        tuple(pieces),
        array("i", order).tobytes(),
        [(token, entry.content, entry.special) for token, entry in added.items()],
        ids.get(getattr(source.model, "unk_token", None) or ""),
        compiled.encode("").ids,
    )


def _speller(source: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    decoder = source.decoder.__getstate__().decode() if source.decoder else ""
    for sign, speller in (("ByteLevel", _byte_level_piece), ("▁", _sentencepiece_piece), ("WordPiece", _word_piece)):
        if sign in decoder:
            return speller
    raise ValueError("its decoder is neither byte-level nor SentencePiece nor WordPiece")
