"""What a finished reply cost, in the shapes that several dialects share."""

from collections.abc import Sequence

from bonsaiq.api.body import JsonObject
from bonsaiq.protocol.events import Done


def finish_reason(done: Done) -> str:
    return "length" if done.reason == "limit" else "stop"


def token_usage(
    prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0, moved_tokens: int = 0
) -> JsonObject:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens, "moved_tokens": moved_tokens},
    }


def usage(endings: Sequence[Done], choices_per_prompt: int = 1) -> JsonObject:
    """A prompt counts once, however many choices it has."""
    firsts = endings[::choices_per_prompt]
    return token_usage(
        sum(done.prompt_tokens for done in firsts),
        sum(done.completion_tokens for done in endings),
        sum(done.cached_tokens for done in firsts),
        sum(done.moved_tokens for done in firsts),
    )


def timings(done: Done) -> JsonObject:
    return {
        "cache_n": done.cached_tokens,
        "moved_n": done.moved_tokens,
        **_phase("prompt", done.prompt_tokens - done.cached_tokens, done.prompt_ms),
        **_phase("predicted", done.completion_tokens, done.predicted_ms),
        "draft_n": done.draft_tokens,
        "draft_n_accepted": done.accepted_draft_tokens,
    }


def _phase(name: str, tokens: int, milliseconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }
