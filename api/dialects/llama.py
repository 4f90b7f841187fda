"""POST /completion, llama-server's own dialect."""

import math
from collections.abc import Iterable, Sequence

from bonsaiq.api.chat.prompt import is_prompt_list
from bonsaiq.api.dialects.base import Delta, Dialect
from bonsaiq.api.dialects.usage import timings
from bonsaiq.api.http import sse
from bonsaiq.api.http.body import JsonObject
from bonsaiq.api.request.generations import PromptRequest, TopLogprobs
from bonsaiq.protocol.constraint import GbnfSource
from bonsaiq.protocol.events import Done, Progress
from bonsaiq.protocol.generation import Generation


class LlamaRequest(PromptRequest):
    n_probs: TopLogprobs = 0
    return_tokens: bool = False
    return_progress: bool = False

    def logprobs_wanted(self) -> int | None:
        return self.n_probs or None


class Llama(Dialect[LlamaRequest]):
    request_type = LlamaRequest

    def progress_frames(self, index: int, progress: Progress) -> Iterable[bytes]:
        if self.request.return_progress:
            state = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
            yield self._chunk(index, Delta(), prompt_progress=state | {"time_ms": progress.elapsed_ms})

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
        return {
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
            "truncated": done.reason == "limit" and generation.max_tokens != self.request.max_tokens,
            "stop_type": done.reason,
            "stopping_word": done.stop_word or "",
            "generation_settings": self._settings(generation),
            "timings": timings(done),
            **self._probabilities(reply),
        }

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
        entries = [
            self._entry(token, logprobs.chosen) | {top_name: [self._entry(*other) for other in logprobs.top]}
            for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"completion_probabilities": entries}

    def _entry(self, token: int, logprob: float) -> JsonObject:
        value = {"prob": math.exp(logprob)} if self.request.post_sampling_probs else {"logprob": logprob}
        return {"id": token} | self.describe_token(token) | value
