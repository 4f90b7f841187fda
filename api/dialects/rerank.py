"""Reranking, in the form that Cohere, Jina, vLLM and llama-server share."""

import secrets
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.dialects.embeddings import floats
from bonsaiq.api.http.body import Integer, JsonObject
from bonsaiq.api.http.json_stream import Pieces, json_pieces
from bonsaiq.api.request.encodings import MAX_TEXTS, EncodeRequest, Rows, encoder_of
from bonsaiq.api.request.texts import EncodePlan


def _text_of(document: Any) -> Any:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise ValueError("should be a string, or an object with a `text`")
    return text


class RerankRequest(EncodeRequest):
    task: ClassVar = "rerank"

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of, str | JsonObject)]] = Field(
        min_length=1, max_length=MAX_TEXTS, fail_fast=True
    )
    top_n: Integer | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    max_tokens_per_doc: Integer | None = Field(None, ge=1)
    # True gives logits, and False their sigmoids. By default as the model's files say.
    raw_scores: bool | None = None

    def plan(self, model: ServedModel) -> EncodePlan:
        inputs = list(self.framer(model).pairs(self.query, self.documents, self.max_tokens_per_doc))
        return EncodePlan(inputs, 1, encoder_of(model).normalizes if self.raw_scores is None else not self.raw_scores)

    async def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        scores = [floats(row)[0] async for row in rows]
        # Equal scores keep the documents' order.
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self.top_n]
        tokens = plan.tokens
        answer = {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "model": model.name,
            "results": (self._result(index, scores[index]) for index in best),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"billed_units": {"total_tokens": tokens}, "tokens": {"input_tokens": tokens}},
        }
        for piece in json_pieces(answer):
            yield piece

    def _result(self, index: int, score: float) -> JsonObject:
        result = {"index": index, "relevance_score": score}
        return {**result, "document": {"text": self.documents[index]}} if self.return_documents else result
