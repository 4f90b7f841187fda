"""A small vocabulary with every kind of token that a grammar treats in its own way."""

from itertools import product

import numpy as np

from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.worker.reply.constraints.gbnf import GbnfCompiler

_SPECIAL = [b"<|end|>", b"<|eot|>", b"<|call|>", b"<think>", b"</think>", b"", b"\0a"]
_WORDS = [
    *("".join(letters) for length in (2, 3) for letters in product("ab", repeat=length)),
    *["a", "abc", "cat", "cats", " a", " ab", " cat", " Cat", "Ab", "_a", "_ab", ".a", "(a", "-a", "12", "123", "1a"],
    *[
        "a" * 8,
        "a" * 24,
        "a" * 25,
        "ab" * 20,
        " " * 3,
        " " * 30,
        "((",
        "))",
        "),",
        "a b",
        'a"',
        '"a',
        '":',
        "a\n",
        "a\0",
    ],
    *["é", "è", "aé", "éé", "中", "中文", " 中", "€", "\u2028", "\x85", "😀", "a😀", "\U0010ffff", "\ud7ff", "\ue000"],
]
# Characters cut short, their ends, and what UTF-8 forbids: overlong forms, a surrogate, a value past U+10FFFF.
_FRAGMENTS = [b"a\xc3", b"\xa9a", b"\xe4\xb8", b"\xf0\x9f", b"\x98\x80", b"\xad\xe6", b"\xc0\x80", b"\xe0\x80"]
_FRAGMENTS += [b"\xed\xa0", b"\xf4\x90", b"\xc3a"]
_BYTES = [*b"\t\n", *range(32, 127), *b"\x80\x85\xa8\xa9\xad\xb8\xbf\xc2\xc3\xe0\xe2\xe4\xed\xf0\xf4\xff"]


class ToyVocabulary:
    END, CALL, THINK, END_THINK, PADDING = 0, 2, 3, 4, 5
    end_tokens = frozenset({0, 1})
    control_tokens = frozenset({0, 1, 2})
    pieces = (*_SPECIAL, *(bytes([byte]) for byte in _BYTES), *(word.encode() for word in _WORDS), *_FRAGMENTS)

    def token(self, text):
        return self.pieces.index(text.encode() if isinstance(text, str) else text)

    def encode(self, text, *, parse_special):
        data = text.encode()
        return [self.token(data)] if data in self.pieces else self.spell(text)

    def spell(self, text):
        """One token per byte."""
        return [self.token(bytes([byte])) for byte in text.encode()]


TOY = ToyVocabulary()


def toy_compiler(**options):
    return GbnfCompiler(TOY, TOY.end_tokens, **options)


def toy_constraint(text, *tokens, triggers=(), **options):
    """The constraint after these tokens, given by id or by text."""
    constraint = toy_compiler(**options).create(GbnfSource(text=text, triggers=triggers))
    for token in tokens:
        constraint.accept(token if isinstance(token, int) else TOY.token(token))
    return constraint


def allowed(constraint):
    return set(np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")).tolist())


def allowed_texts(constraint):
    return {TOY.pieces[token] for token in allowed(constraint)}
