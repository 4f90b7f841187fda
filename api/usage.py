"""What a finished reply cost, in the shapes that several dialects share."""

from collections.abc import Sequence

from bonsaiq.api.body import JsonObject
from bonsaiq.protocol.events import Done


def finish_reason(done: Done) -> str:
    return "length" if done.reason == "limit" else "stop"


def token_usage(prompt_tokens: int, completion_tokens: int) -> JsonObject:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def usage(endings: Sequence[Done], choices_per_prompt: int = 1) -> JsonObject:
    """A prompt counts once, however many choices it has."""
    prompt_tokens = sum(done.prompt_tokens for done in endings[::choices_per_prompt])
    return token_usage(prompt_tokens, sum(done.completion_tokens for done in endings))


def timings(done: Done) -> JsonObject:
    return {
        "cache_n": 0,
        **_phase("prompt", done.prompt_tokens, done.prompt_ms),
        **_phase("predicted", done.completion_tokens, done.predicted_ms),
    }


def _phase(name: str, tokens: int, milliseconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }
