"""How the next token is chosen. Names and defaults are llama-server's. The sampler takes whatever this admits."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from bonsaiq.protocol.record import Record

Stage = Literal["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

MAX_MAGNITUDE = 1_000_000
MAX_INT = 2**31 - 1
MAX_STAGES = 32
MAX_BIASES = 2**18
MAX_BREAKERS = 128
MAX_BREAKER_CHARS = 1024


def _refuse_nul(breaker: str) -> str:
    if "\0" in breaker:
        raise ValueError("a sequence breaker cannot hold a NUL character")
    return breaker


Token = Annotated[int, Field(ge=0, le=MAX_INT)]
_Real = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
# A number of recent tokens: -1 is all of them, 0 none.
_Window = Annotated[int, Field(ge=-1, le=MAX_INT)]
_Breaker = Annotated[str, Field(max_length=MAX_BREAKER_CHARS), AfterValidator(_refuse_nul)]


class Sampling(Record):
    seed: int = Field(0, ge=0, lt=2**64)
    # A bias of None bans the token.
    logit_bias: tuple[tuple[Token, float | None], ...] = Field((), max_length=MAX_BIASES)
    ignore_eos: bool = False
    samplers: tuple[Stage, ...] = Field(get_args(Stage), max_length=MAX_STAGES)

    temperature: _Real = 0.8
    dynatemp_range: _Real = 0.0
    dynatemp_exponent: _Real = 1.0
    top_k: int = Field(40, ge=-MAX_INT, le=MAX_INT)
    top_p: _Real = 0.95
    min_p: _Real = 0.05
    typical_p: _Real = 1.0
    top_n_sigma: _Real = -1.0
    xtc_probability: _Real = 0.0
    xtc_threshold: _Real = 0.1
    # The fewest tokens that typ_p, top_p, min_p and xtc may leave.
    min_keep: int = Field(0, ge=0, le=MAX_INT)
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: _Real = 5.0
    mirostat_eta: _Real = 0.1

    repeat_penalty: float = Field(1.0, gt=0, le=MAX_MAGNITUDE)
    repeat_last_n: _Window = 64
    presence_penalty: _Real = 0.0
    frequency_penalty: _Real = 0.0

    dry_multiplier: _Real = 0.0
    dry_base: _Real = 1.75
    dry_allowed_length: int = Field(2, ge=0, le=MAX_INT)
    dry_penalty_last_n: _Window = -1
    dry_sequence_breakers: tuple[_Breaker, ...] = Field(("\n", ":", '"', "*"), max_length=MAX_BREAKERS)
