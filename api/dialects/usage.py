"""What a reply cost, in the shapes that several dialects share."""

from collections.abc import Sequence

from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.events import Done, Progress, Tokens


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
        **_prompt_timings(done.prompt_tokens, done.cached_tokens, done.moved_tokens, done.prompt_ms),
        **_phase("predicted", done.completion_tokens, done.predicted_ms),
        "draft_n": done.draft_tokens,
        "draft_n_accepted": done.accepted_draft_tokens,
        "prefill_workers": done.prefill_workers,
    }


class TimingsSoFar:
    """Of a reply under way."""

    def __init__(self) -> None:
        self._prompt = _prompt_timings(0, 0, 0, 0)
        self._tokens = 0
        self._predicted_ms = 0.0

    def read_progress(self, progress: Progress) -> None:
        self._prompt = _prompt_timings(progress.processed, progress.cached, progress.moved, progress.elapsed_ms)

    def read_tokens(self, event: Tokens) -> None:
        self._tokens += len(event.tokens)
        self._predicted_ms = event.elapsed_ms or 0.0

    def now(self) -> JsonObject:
        return self._prompt | _phase("predicted", self._tokens, self._predicted_ms)


def _prompt_timings(tokens: int, cached: int, moved: int, milliseconds: float) -> JsonObject:
    return {"cache_n": cached, "moved_n": moved, **_phase("prompt", tokens - cached, milliseconds)}


def _phase(name: str, tokens: int, milliseconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }
