"""From a request's texts to the tokens that an encoder reads, and from those to jobs."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.errors import ApiError
from bonsaiq.protocol.encoder import Encoder
from bonsaiq.protocol.encoding import MAX_JOB_TEXTS, Encoding, Text
from bonsaiq.protocol.errors import InvalidRequest

# A job is what a failover repeats, and what the same tenant's next query may wait for. Queueing one costs about as much
# as 20 tokens of the smallest models.
JOB_TOKENS = 2048
# Redis copies a job's result while every step waits.
_JOB_VALUES = 1 << 16
# Tokenising takes some hundred bytes for each character, so no more of a vast text is read than is needed.
_FIRST_CHARS = 1 << 17
# How many tokens a cut through a text may change, at most.
_TOKENS_PER_CUT = 64


class Input(NamedTuple):
    """A text's tokens, in parts that it may share with others, as all documents do their query."""

    parts: tuple[Sequence[int], ...]
    body_start: int

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))


@dataclass(frozen=True)
class EncodePlan:
    inputs: list[Input]
    dimensions: int
    normalize: bool

    @property
    def tokens(self) -> int:
        return sum(each.length for each in self.inputs)

    def jobs(self) -> Iterator[Encoding]:
        """Each is made only when it is asked for."""
        most_texts = max(1, min(MAX_JOB_TEXTS, _JOB_VALUES // self.dimensions))
        texts: list[Text] = []
        tokens = 0
        for each in self.inputs:
            if texts and (len(texts) == most_texts or tokens + each.length > JOB_TOKENS):
                yield self._job(texts)
                texts, tokens = [], 0
            texts.append(Text(tokens=tuple(chain(*each.parts)), body_start=each.body_start))
            tokens += each.length
        yield self._job(texts)

    def _job(self, texts: list[Text]) -> Encoding:
        return Encoding(texts=tuple(texts), dimensions=self.dimensions, normalize=self.normalize)


class Cut(NamedTuple):
    """What to do with a text that is too long."""

    # The most tokens to keep, with the frame. None refuses such a text.
    to: int | None
    from_start: bool = False


class _Tokens(NamedTuple):
    ids: Sequence[int]
    # False if the text goes on, far past the limit.
    whole: bool = True


class Framer:
    """Frames one request's texts. `place` names a text in an error."""

    def __init__(self, model: ServedModel, encoder: Encoder, prompt: str, cut: Cut) -> None:
        self._model, self._encoder, self._prompt, self._cut = model, encoder, prompt, cut
        self._limit = min(model.route.context_limit, cut.to or model.route.context_limit)
        # For the texts, between the frame's tokens.
        self._room = self._limit - len(encoder.frame)
        self._prompt_tokens = len(self._tokenize(prompt).ids)
        if self._room <= self._prompt_tokens:
            taken = len(encoder.frame) + self._prompt_tokens
            raise InvalidRequest(f"the prompt and the model's own tokens take {taken} of the {self._limit} allowed")

    def text(self, text: str, place: str) -> Input:
        frame, tokens = self._encoder.frame, self._tokenize(self._prompt + text)
        if len(tokens.ids) > self._room and self._prompt and self._cut.from_start:
            prompt = self._tokenize(self._prompt).ids
            ids: Sequence[int] = [*prompt, *tokens.ids[len(prompt) - self._room :]]
        else:
            ids = self._fitted(tokens, place)
        return self._single(ids, place, len(frame.before) + self._prompt_tokens if self._prompt else 0)

    def token_ids(self, ids: Sequence[int], place: str, *, surely_own: bool) -> Input:
        """They get what they lack of the frame, so that a text and its tokens have one vector.

        Ids of another vocabulary are mostly valid ones of this. Unless `surely_own`, only the frame tells them apart.
        """
        if not ids:
            raise InvalidRequest(f"{place}: should have at least one token")
        frame, body = self._encoder.frame, ids
        if tuple(body[: len(frame.before)]) == frame.before:
            body = body[len(frame.before) :]
        if frame.after and tuple(body[-len(frame.after) :]) == frame.after:
            body = body[: -len(frame.after)]
        if not (surely_own or 0 < len(frame) == len(ids) - len(body)):
            raise InvalidRequest(
                f"{place}: these ids lack the model's markers, so they may be OpenAI's, which mean other words here. "
                "Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). If they are this "
                'model\'s ids, send "own_token_ids": true'
            )
        self._model.check_tokens(ids, place)
        return self._single(self._fitted(_Tokens(body), place), place, 0)

    def _single(self, ids: Sequence[int], place: str, body_start: int) -> Input:
        parts = (self._encoder.frame.before, array("i", ids), self._encoder.frame.after)
        if not (length := sum(map(len, parts))):
            raise InvalidRequest(f"{place}: has no tokens, and this model adds none")
        return Input(parts, min(body_start, length - 1))

    def _fitted(self, tokens: _Tokens, place: str) -> Sequence[int]:
        if len(tokens.ids) > self._room and self._cut.to is None:
            raise self._too_long(place, "it has", len(tokens.ids), tokens.whole)
        return self._shortened(tokens.ids, self._room)

    def _shortened(self, ids: Sequence[int], count: int) -> Sequence[int]:
        return ids[max(0, len(ids) - count) :] if self._cut.from_start else ids[:count]

    def pairs(self, query: str, documents: Sequence[str], document_limit: int | None) -> Iterator[Input]:
        frame, labels, lead = self._encoder.frame, self._encoder.labels, ""
        if labels:
            # A blank that ends the label is part of the document's first token.
            label = labels[2].rstrip(" ")
            query, lead = labels[0] + self._prompt + labels[1] + query + label, labels[2].removeprefix(label)
        else:
            query = self._prompt + query
        first = self._tokenize(query)
        if len(first.ids) >= self._room and (labels or self._cut.to is None):
            raise self._too_long("query", "with a document it has", len(first.ids) + 1, exact=False)
        shared = memoryview(array("i", first.ids))
        for index, document in enumerate(documents):
            second, whole = self._tokenize(lead + document)
            if document_limit and len(second) > document_limit:
                second, whole = self._shortened(second, document_limit), True
            kept = len(shared)
            if kept + len(second) > self._room:
                if self._cut.to is None:
                    raise self._too_long(f"documents[{index}]", "with the query it has", kept + len(second), whole)
                if not labels:  # The longer one loses tokens first, and keeps the odd one.
                    kept = min(kept, max(self._room - len(second), (self._room + (kept > len(second))) // 2))
            asked = self._shortened(shared, kept)
            read = array("i", self._shortened(second, self._room - kept))
            start = len(frame.before) + kept + len(frame.between)
            yield Input((frame.before, asked, frame.between, read, frame.after), start)

    def _tokenize(self, text: str) -> _Tokens:
        # sentence-transformers reads [SEP] in a text as that token. In a chat's frame it could forge the answer.
        parse_special, chars = not self._encoder.labels, _FIRST_CHARS
        while True:
            part = text[-chars:] if self._cut.from_start else text[:chars]
            ids = self._model.tokenizer.encode(part, parse_special=parse_special)
            if len(part) == len(text):
                return _Tokens(ids)
            if len(ids) > self._limit + _TOKENS_PER_CUT:
                return _Tokens(self._shortened(ids, len(ids) - _TOKENS_PER_CUT), whole=False)
            chars *= 2

    def _too_long(self, place: str, subject: str, tokens: int, exact: bool) -> ApiError:
        tokens += len(self._encoder.frame)
        advice = '; shorten it, or send "truncate": true' if self._cut.to is None else "; shorten it"
        # LiteLLM recognises an overflow by the words before the limit.
        return ApiError(
            400,
            f"{place}: is too long: {subject} {'' if exact else 'at least '}{tokens} tokens, and this model's maximum "
            f"context length is {self._limit}{advice}",
            type="exceed_context_size_error",
            param=place,
            n_prompt_tokens=tokens,
            n_ctx=self._limit,
        )
