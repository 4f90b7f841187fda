"""The sampling fields that every generating route takes, under the names that llama-server and OpenAI give them."""

import secrets
from typing import Annotated, Any

import pydantic_core
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, ValidationError

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import Fields, Integer, describe
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.protocol.recommended import default_sampling
from bonsaiq.protocol.sampling import MAX_BREAKERS, MAX_STAGES, Sampling

MAX_BIASES = 65536
MAX_BIAS_CHARS = 65536
_LARGEST_BIAS = 1e30
_RANDOM_SEEDS = (-1, 2**32 - 1)

_STAGE_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
}
_STAGES = {stage: stage for stage in _STAGE_LETTERS.values()} | {
    "typical_p": "typ_p",
    "typical": "typ_p",
    "typ": "typ_p",
    "nucleus": "top_p",
    "temp": "temperature",
}
# Stages of other servers, which SillyTavern lists even while their settings turn them off.
_ABSENT_STAGES = ("tfs_z", "tfs", "top_a", "adaptive_p")


def _stage_names(value: Any) -> Any:
    """A string names the stages with ; or , between them, or spells the order with one letter for each."""
    if not isinstance(value, str):
        return value
    if value not in _STAGES and set(value) <= set(_STAGE_LETTERS):
        return [_STAGE_LETTERS[letter] for letter in value]
    return value.replace(";", ",").split(",")


def _stages(given: list[str]) -> list[str]:
    names = [name.strip().lower().replace("-", "_") for name in given]
    # An order that a client saved before the stage was renamed gains the new name, and keeps the old one.
    skipped = ("", *_ABSENT_STAGES, *(["typical_p"] if "typ_p" in names else []))
    stages: list[str] = []
    for name in (name for name in names if name not in skipped):
        if name not in _STAGES:
            raise ValueError(f"there is no stage {name!r:.60}; the stages are {', '.join(_STAGE_LETTERS.values())}")
        if _STAGES[name] in stages:
            raise ValueError(f"{_STAGES[name]} is listed twice, and a stage runs only once")
        stages.append(_STAGES[name])
    return stages


_Order = Annotated[list[str], Field(max_length=MAX_STAGES), BeforeValidator(_stage_names), AfterValidator(_stages)]


def _json_list(value: Any) -> Any:
    """SillyTavern sends its breakers as a JSON list inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return pydantic_core.from_json(value or "[]")
    except ValueError:
        raise ValueError("should be a list of strings, or a string that holds such a list in JSON") from None


def _bias_pairs(value: Any) -> Any:
    if isinstance(value, dict):
        return [[int(key) if _is_id(key) else key, bias] for key, bias in value.items()]
    return value


def _is_id(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").isdigit() and len(text) < 100


class SamplingFields(Fields):
    """None leaves a setting to the model's files, and then to `Sampling`, which also checks the ranges."""

    seed: Integer = Field(-1, ge=-(2**63), lt=2**64)
    logit_bias: Annotated[list[Any], Field(max_length=MAX_BIASES), BeforeValidator(_bias_pairs)] = Field([])
    ignore_eos: bool | None = None
    samplers: _Order | None = None

    temperature: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    min_keep: Integer | None = None
    mirostat: Integer | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    repeat_last_n: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: Annotated[list[str], Field(max_length=MAX_BREAKERS), BeforeValidator(_json_list)] | None = (
        None
    )

    def plain_settings(self) -> dict[str, Any]:
        """Those that were given and that `Sampling` takes as they are."""
        names = SamplingFields.model_fields.keys() - {"seed", "logit_bias"}
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.samplers and "infill" in self.samplers:
            # Editors list it in the place of a temperature, to get only what the model is sure of.
            stages = [stage for stage in self.samplers if stage not in ("infill", "temperature")]
            given |= {"samplers": [*stages, "temperature"], "temperature": 0.0, "dynatemp_range": 0.0}
        return given

    def sampling(self, model: ServedModel, *, thinks: bool) -> Sampling:
        given = self.plain_settings()
        # Under 2^31, a drawn seed survives the trip through any client that wants to send it again.
        given["seed"] = secrets.randbelow(2**31) if self.seed in _RANDOM_SEEDS else self.seed % 2**64
        given["logit_bias"] = _biases(self.logit_bias, model)
        defaults = default_sampling(model.card.sampling_defaults, model.route.sampling_advice, thinks=thinks)
        try:
            return Sampling.model_validate(defaults | given)
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None


def _biases(pairs: list[Any], model: ServedModel) -> list[tuple[int, float | None]]:
    """One entry for each token: its biases add up, and a ban outweighs them."""
    totals: dict[int, float] = {}
    banned: set[int] = set()
    chars = 0
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InvalidRequest("logit_bias: should map token ids to biases, or list pairs [id or text, bias]")
        target, bias = pair
        if bias is not False and type(bias) not in (int, float):
            raise InvalidRequest("logit_bias: a bias should be a number, or false to ban the token")
        tokens = [target]
        if isinstance(target, str):
            chars += len(target)
            if chars > MAX_BIAS_CHARS:
                raise InvalidRequest(f"logit_bias: its texts may have {MAX_BIAS_CHARS} characters in all")
            tokens = model.tokenizer.encode(target, parse_special=True)
        model.check_tokens(tokens, "logit_bias")
        for token in tokens:
            totals[token] = _clamp(totals.get(token, 0.0) + _clamp(bias))
        if bias is False:
            banned.update(tokens)
    if len(banned) == model.card.vocab_size:
        raise InvalidRequest("logit_bias: it bans every token")
    return [(token, None if token in banned else total) for token, total in sorted(totals.items())]


def _clamp(bias: float) -> float:
    return float(max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS)))
