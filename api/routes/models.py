"""Routes that need a model's card and no worker: the list of models, and their tokenizers."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from bonsaiq.api.body import Fields, JsonObject, parse_json, read_body
from bonsaiq.api.model import ServedModel
from bonsaiq.api.service import admit, json_response

MAX_TOKENIZE_CHARS = 2 << 20
MAX_DETOKENIZE_TOKENS = 1 << 20

_STARTED = int(time.time())

router = APIRouter()


class TokenizeRequest(Fields):
    model: str | None = None
    content: str = Field(max_length=MAX_TOKENIZE_CHARS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, model: ServedModel) -> Response:
        tokens = model.tokenizer.encode(self.content, parse_special=self.parse_special)
        if self.add_special:
            tokens = model.with_bos(tokens)
        if not self.with_pieces:
            return json_response({"tokens": tokens})
        described = {token: {"id": token, "piece": _piece(model.tokenizer.pieces[token])} for token in set(tokens)}
        return json_response({"tokens": [described[token] for token in tokens]})


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: list[Any] = Field(max_length=MAX_DETOKENIZE_TOKENS)

    def answer(self, model: ServedModel) -> Response:
        model.check_tokens(self.tokens, "tokens")
        return json_response({"content": model.tokenizer.decode(self.tokens)})


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def _answer(request: Request, request_type: type[TokenizeRequest | DetokenizeRequest]) -> Response:
    service, caller = admit(request)
    body = await read_body(request)
    fields = await service.compute(caller, lambda: request_type.parse(parse_json(body)))
    return await service.compute(caller, fields.answer, await service.catalog.find(fields.model))


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await _answer(request, TokenizeRequest)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await _answer(request, DetokenizeRequest)


@router.get("/v1/models")
@router.get("/models")
async def list_models(request: Request) -> Response:
    service, _ = admit(request)
    return json_response({"object": "list", "data": [_describe(model) for model in await service.catalog.models()]})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    service, _ = admit(request)
    return json_response(_describe(await service.catalog.find(name)))


def _describe(model: ServedModel) -> JsonObject:
    card, context_limit = model.card, model.route.context_limit
    return {
        "id": card.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "bonsaiq",
        "max_model_len": context_limit,
        "meta": {"n_ctx": context_limit, "n_ctx_train": card.trained_context, "n_vocab": card.vocab_size},
    }
