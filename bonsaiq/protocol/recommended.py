"""Sampling that a model's makers advise and that its file cannot hold, since it depends on whether the reply thinks."""

from collections.abc import Mapping

Settings = Mapping[str, int | float]

BONSAI_2_27B, BONSAI_2_SMALL = "bonsai-2-27b", "bonsai-2-small"

_THOUGHT = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_NO_THOUGHT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.0, "presence_penalty": 1.5}
# With a thought, and without.
_ADVICE: dict[str | None, tuple[Settings, Settings]] = {
    BONSAI_2_27B: (_THOUGHT | {"min_p": 0.05}, _NO_THOUGHT),
    BONSAI_2_SMALL: (_THOUGHT | {"min_p": 0.0, "presence_penalty": 1.0}, _NO_THOUGHT),
}


def default_sampling(of_file: Settings, advice: str | None, *, thinks: bool) -> dict[str, int | float]:
    """Such a model's file speaks of replies that think, and has the last word on those."""
    thinking, plain = _ADVICE.get(advice, ({}, {}))
    return {**thinking, **of_file} if thinks else {**of_file, **plain}
