"""llguidance as the API and the workers both set it up, so that what one accepts the other compiles."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from bonsaiq.grammar.schema.limits import TooComplex
from bonsaiq.protocol.errors import InvalidRequest

# Forcing would narrow a mask to one tokenization of the text that must come next.
HEADER = '%llguidance {"no_forcing": true}\n'

# All are counts, so a reply fails or not whatever the load. The steps are per mask, and worth tens of milliseconds.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=1_000_000,
    max_lexer_states=250_000,  # about 500 bytes each; a string with a length limit takes four a character
    max_grammar_size=500_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_BYTES_PER_STEP = 64


@dataclass
class _Vocabulary:
    """The attributes that TokenizerWrapper reads."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing tokenizes text


def make_vocabulary(pieces: Sequence[bytes], control_tokens: Collection[int], end_tokens: Sequence[int]) -> LLTokenizer:
    """Control and end tokens never match as text, and a token without text never matches."""
    special = sorted({*control_tokens, *end_tokens})
    return LLTokenizer(TokenizerWrapper(_Vocabulary(pieces, special, end_tokens[0])), eos_token=list(end_tokens))


def make_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A failure is a state of the matcher, which `failure` puts into words."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)


def failure(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:200]


@cache
def _bytes_vocabulary() -> LLTokenizer:
    return make_vocabulary([bytes([byte]) for byte in range(256)] + [b"<end>"], (), [256])


def check_compiles(grammar: str) -> None:
    matcher = make_matcher(_bytes_vocabulary(), grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise TooComplex(f"its grammar is past a limit of the matcher ({failure(matcher)})")


class TextMatcher:
    """Matches texts against a grammar, byte by byte and without a model."""

    def __init__(self, grammar: str) -> None:
        self._start = make_matcher(_bytes_vocabulary(), grammar)

    def first_mismatch(self, text: bytes) -> int | None:
        """None for a match. Otherwise the offset of the first byte that cannot come, or len(text) if it stops early."""
        matcher = self._start.deep_copy()
        for start in range(0, len(text), _BYTES_PER_STEP):
            tokens = list(text[start : start + _BYTES_PER_STEP])
            taken = matcher.try_consume_tokens(tokens)
            if matcher.is_error():
                raise InvalidRequest(f"the text is past a limit of the matcher ({failure(matcher)})")
            if taken < len(tokens):
                return start + taken
        return None if matcher.is_accepting() else len(text)
