"""How the next token is chosen. Names and defaults are llama-server's."""

from typing import Literal

from pydantic import Field

from bonsaiq.protocol.record import Record

Stage = Literal["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


class Sampling(Record):
    seed: int = Field(0, ge=0, lt=2**64)
    # A bias of None bans the token.
    logit_bias: tuple[tuple[int, float | None], ...] = ()
    ignore_eos: bool = False
    samplers: tuple[Stage, ...] = (
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    )

    temperature: float = 0.8
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    repeat_penalty: float = Field(1.0, gt=0)
    repeat_last_n: int = Field(64, ge=-1)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = Field(2, ge=0)
    dry_penalty_last_n: int = Field(-1, ge=-1)
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
