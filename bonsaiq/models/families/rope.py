"""RoPE's settings, from either kind of file."""

import math
from dataclasses import replace

from bonsaiq.models.architecture import MAX_CONTEXT, Rope, RopeScaling, Yarn
from bonsaiq.models.fields import Fields, shown
from bonsaiq.protocol.errors import ModelError

# By default YaRN keeps the frequencies that turn 32 times in the original context, and divides those that turn once.
_FAST_TURNS, _SLOW_TURNS = 32, 1
# What comes of a logarithm is rounded, since its last bit varies with the C library.
_DIGITS = 7


def gguf_rope(fields: Fields, head_size: int, adjacent: bool) -> Rope:
    """`fields` are the architecture's keys. Llama 3's scaling is not among them: it is the tensor rope_freqs."""
    dimensions = fields.integer("rope.dimension_count", head_size)
    plain = Rope(dimensions, fields.number("rope.freq_base", 10000, low=2), adjacent)
    scaling = fields.under("rope.scaling.")
    scaling.only("type", "none", "linear", "yarn")
    scaling.only("attn_factor", 1)
    kind = scaling.text("type", "linear")
    factor = scaling.number("factor", fields.number("rope.scale_linear", 0), high=1e6)
    if kind == "none" or factor in (0, 1):
        return plain
    if kind == "linear":
        return replace(plain, scaling=RopeScaling(factor))
    for key, supported in (("beta_fast", _FAST_TURNS), ("beta_slow", _SLOW_TURNS), ("ext_factor", 1)):
        scaling.only(f"yarn_{key}", supported)
    # The key is either the magnitude or a factor for it. DeepSeek-R1-0528-Qwen3's is a factor that would cancel it,
    # which transformers and llama.cpp both ignore.
    if not math.isclose(scaling.number("yarn_attn_factor", 1) * yarn_magnitude(factor), 1, rel_tol=1e-6):
        scaling.only("yarn_attn_factor", 1)
    scaling.only("yarn_log_multiplier", 0)
    context = scaling.integer("original_context_length", fields.get("context_length"), high=MAX_CONTEXT)
    return replace(plain, scaling=_yarn(plain, factor, context, scaling.flag("yarn_truncate", True)))


def config_rope(config: Fields, head_size: int, partial: float | None) -> Rope:
    """transformers 5 moved rope_theta, partial_rotary_factor and rope_scaling into rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.section(key)
    base = config.section("rope_parameters").number("rope_theta", config.number("rope_theta", 10000, low=2), low=2)
    turned = config.number("partial_rotary_factor", partial or 1, high=1)
    turned = rope.number("partial_rotary_factor", turned, high=1)
    if turned != 1 and not partial:
        raise ModelError(f"partial_rotary_factor = {turned} is not supported in this architecture")
    plain = Rope(int(head_size * turned), rope.number("rope_theta", base, low=2))

    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return plain
    if kind not in ("linear", "llama3", "yarn"):
        raise ModelError(f"{key} of type {shown(kind)} is not supported; supported are linear, llama3 and yarn")
    factor = rope.number("factor", low=1, high=1e6)
    if kind == "linear":
        return replace(plain, scaling=RopeScaling(factor))
    context = rope.integer("original_max_position_embeddings", config.get("max_position_embeddings"), high=MAX_CONTEXT)
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        return replace(plain, scaling=RopeScaling(factor, low, rope.number("high_freq_factor", low=low), context))
    for name, supported in (("beta_fast", _FAST_TURNS), ("beta_slow", _SLOW_TURNS)):
        rope.only(name, supported)
    for name in ("attention_factor", "mscale", "mscale_all_dim"):
        rope.only(name)
    return replace(plain, scaling=_yarn(plain, factor, context, rope.flag("truncate", True)))


def _yarn(rope: Rope, factor: float, original_context: int, whole_ends: bool) -> Yarn:
    def pair_that_turns(turns: int) -> float:
        return round(rope.dimensions / 2 * math.log(original_context / (2 * math.pi * turns), rope.base), _DIGITS)

    start, end = max(pair_that_turns(_FAST_TURNS), 0), min(pair_that_turns(_SLOW_TURNS), rope.dimensions - 1)
    if whole_ends:
        start, end = math.floor(start), math.ceil(end)
    return Yarn(factor, start, end if end > start else start + 1, yarn_magnitude(factor))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return round(1 + 0.1 * weight * math.log(factor), _DIGITS)
