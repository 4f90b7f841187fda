"""POST /completion and /infill, llama-server's own dialect."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from bonsaiq.api.chat.infill import Infill, OtherFile
from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.chat.prompt import Prompt, is_prompt_list
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.dialects.usage import timings
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import Fields, JsonObject
from bonsaiq.api.request.generations import PromptRequest, TopLogprobs
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.events import Done, Progress, Tokens
from bonsaiq.protocol.generation import Generation

MAX_RESPONSE_FIELDS = 64
MAX_EXTRA_FILES = 1024
# The room that /infill keeps for a reply without a limit.
_USUAL_FILL_TOKENS = 256


def _as_count(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


class LlamaRequest(PromptRequest):
    n_probs: TopLogprobs = 0
    # OpenAI's name for `n_probs`, which its chats give as a switch.
    logprobs: Annotated[TopLogprobs, BeforeValidator(_as_count)] = 0
    return_tokens: bool = False
    response_fields: list[str] = Field([], max_length=MAX_RESPONSE_FIELDS, fail_fast=True)

    def common_fields(self) -> JsonObject:
        return {"n_probs": self.n_probs or self.logprobs}

    def logprobs_wanted(self) -> int | None:
        return self.n_probs or None


class ExtraFile(Fields):
    filename: str = "file"
    text: str


class InfillRequest(LlamaRequest):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field([], max_length=MAX_EXTRA_FILES, fail_fast=True)
    # The line up to the cursor, which goes on from `input_prefix`.
    prompt: str = ""

    def prompts(self, model: ServedModel) -> list[Prompt]:
        """An editor sends what it has, and leaves it to the server to make that fit."""
        limit = model.route.context_limit
        room = limit - min(self.max_tokens if self.max_tokens >= 0 else _USUAL_FILL_TOKENS, limit // 2)
        others = [OtherFile(extra.filename, extra.text) for extra in self.input_extra]
        return [Infill.of(model, "model").fitted(self.input_prefix + self.prompt, self.input_suffix, others, room)]


class Llama(Dialect[LlamaRequest]):
    request_type: ClassVar[type[LlamaRequest]] = LlamaRequest

    def __init__(self, request: LlamaRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        self._has_new_line = [False] * len(self.generations)

    def read(self, index: int, event: Tokens) -> Delta:
        self._has_new_line[index] |= "\n" in event.text
        return super().read(index, event)

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        if fields := self.prompt_progress(progress):
            yield self._chunk(index, Delta(), **fields)

    def delta_frames(self, index: int, delta: Delta) -> Iterable[bytes]:
        yield self._chunk(index, delta)

    def done_frames(self, index: int, done: Done) -> Iterable[bytes]:
        yield sse.frame(self._result(index, Delta(), done))

    def whole(self, replies: Sequence[Delta], endings: Sequence[Done]) -> JsonObject | list[JsonObject]:
        results = [self._result(index, *pair) for index, pair in enumerate(zip(replies, endings, strict=True))]
        return results if len(results) > 1 or is_prompt_list(self.request.prompt) else results[0]

    def _chunk(self, index: int, delta: Delta, **extra: JsonObject) -> bytes:
        fields = {"index": index, "content": delta.content, "tokens": delta.tokens, "stop": False}
        return sse.frame(fields | self._probabilities(delta) | self.timings_so_far(index) | extra)

    def _result(self, index: int, reply: Delta, done: Done) -> JsonObject:
        generation = self.generations[index]
        result = {
            "index": index,
            "content": reply.content,
            "tokens": reply.tokens if self.request.return_tokens else [],
            # The queue picks a slot, and a reply may have run in several.
            "id_slot": -1,
            "stop": True,
            "model": self.model.name,
            "prompt": self.model.tokenizer.decode(generation.prompt),
            "tokens_predicted": done.completion_tokens,
            "tokens_evaluated": done.prompt_tokens,
            # The last token drawn is never read.
            "tokens_cached": done.prompt_tokens + max(0, done.completion_tokens - 1),
            "truncated": self.plan.truncated or self.filled_context(done),
            "has_new_line": self._has_new_line[index],
            "stop_type": done.reason,
            "stopping_word": done.stop_word or "",
            "generation_settings": self._settings(generation),
            "timings": timings(done),
            **self._probabilities(reply),
        }
        return _selected(result, self.request.response_fields) if self.request.response_fields else result

    def _settings(self, generation: Generation) -> JsonObject:
        biases = [[token, False if bias is None else bias] for token, bias in generation.sampling.logit_bias]
        return generation.sampling.model_dump() | {
            "logit_bias": biases,
            "n_predict": generation.max_tokens,
            "max_tokens": generation.max_tokens,
            "n_probs": self.request.n_probs,
            "post_sampling_probs": generation.post_sampling_probs,
            "stop": generation.stop,
            "grammar": generation.constraint.text if isinstance(generation.constraint, GbnfSource) else "",
            "stream": self.request.stream,
        }

    def _probabilities(self, delta: Delta) -> JsonObject:
        if not delta.logprobs:
            return {}
        top_name = "top_probs" if self.request.post_sampling_probs else "top_logprobs"
        entries = (
            self._entry(token, logprobs.chosen) | {top_name: [self._entry(*other) for other in logprobs.top]}
            for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True)
        )
        return {"completion_probabilities": entries}

    def _entry(self, token: int, logprob: float) -> JsonObject:
        value = {"prob": math.exp(logprob)} if self.request.post_sampling_probs else {"logprob": logprob}
        return {"id": token} | self.describe_token(token) | value


class LlamaInfill(Llama):
    request_type = InfillRequest


def _selected(result: JsonObject, paths: Sequence[str]) -> JsonObject:
    """Each field under its path, such as `generation_settings/seed`. A path that leads nowhere is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            if not isinstance(value, dict) or name not in value:
                break
            value = value[name]
        else:
            selected[path] = value
    return selected
