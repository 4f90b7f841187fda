"""Routes that need a model's tokenizer or template, and no worker."""

import codecs
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, model_validator

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.dialects.anthropic import MessagesRequest
from bonsaiq.api.dialects.chat import ChatRequest
from bonsaiq.api.dialects.conversational import ConversationRequest
from bonsaiq.api.dialects.responses import ResponsesRequest
from bonsaiq.api.http.body import Fields, JsonObject, parse_json
from bonsaiq.api.http.json_stream import LongText, json_response
from bonsaiq.api.http.openapi import parameters, request_body
from bonsaiq.api.routes.stored_responses import recall
from bonsaiq.api.service import admit, hold
from bonsaiq.protocol.errors import InvalidRequest

MAX_TOKENIZE_BYTES = 2 << 20
MAX_DETOKENIZE_TOKENS = 1 << 20
_TOKENS_AT_ONCE = 1024

router = APIRouter()


class TokenizeRequest(Fields):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_vllm(cls, fields: Any) -> Any:
        """vLLM calls the text `prompt`, and adds a BOS unless it is told not to."""
        is_vllms = fields.get("content") is None and fields.get("add_special_tokens") is None
        return fields | {"add_special_tokens": True} if is_vllms else fields

    def answer(self, model: ServedModel) -> tuple[JsonObject, int]:
        """And the number of tokens that it holds."""
        if len(self.content.encode()) > MAX_TOKENIZE_BYTES:
            raise InvalidRequest(f"content: should have at most {MAX_TOKENIZE_BYTES:,} bytes of UTF-8")
        tokens = model.tokenizer.encode(self.content, parse_special=self.parse_special)
        if self.add_special:
            frame = model.card.encoder and model.card.encoder.frame
            tokens = [*frame.before, *tokens, *frame.after] if frame else model.with_bos(tokens)
        if not self.with_pieces:
            return {"tokens": tokens}, len(tokens)
        pieces = model.tokenizer.pieces
        return {"tokens": ({"id": token, "piece": _piece(pieces[token])} for token in tokens)}, len(tokens)


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: list[Any] = Field(max_length=MAX_DETOKENIZE_TOKENS)

    def answer(self, model: ServedModel) -> tuple[JsonObject, int]:
        model.check_tokens(self.tokens, "tokens")
        # By llama-server's name and by vLLM's. Their clients send the same body.
        return {"content": self._text(model), "prompt": self._text(model)}, len(self.tokens)

    def _text(self, model: ServedModel) -> LongText:
        pieces, starts = model.tokenizer.pieces, range(0, len(self.tokens), _TOKENS_AT_ONCE)
        runs = (b"".join(pieces[token] for token in self.tokens[start : start + _TOKENS_AT_ONCE]) for start in starts)
        return LongText(codecs.iterdecode(runs, "utf-8", "replace"))


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def _answer(request: Request, request_type: type[TokenizeRequest | DetokenizeRequest]) -> Response:
    service, caller = await admit(request)
    async with service.uploads.read(request, caller.account) as body:
        fields = await service.compute(caller, lambda: request_type.parse(parse_json(body)))
        model = await service.find_model(caller, fields.model)
        answer, tokens = await service.compute(caller, fields.answer, model)
        hold(request, service.memory(caller, body, tokens))
    return await service.respond(caller, answer)


@router.post("/tokenize", openapi_extra=request_body(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    return await _answer(request, TokenizeRequest)


@router.post("/detokenize", openapi_extra=request_body(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    return await _answer(request, DetokenizeRequest)


@router.get("/tokenizer_info", openapi_extra=parameters("query", model="string"))
async def tokenizer_info(request: Request) -> Response:
    """With the names of a tokenizer_config.json, as vLLM gives them."""
    service, caller = await admit(request)
    model = await service.find_model(caller, request.query_params.get("model"))
    return json_response(
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{name: text or None for name, text in model.text.marks.items()},
            "add_bos_token": model.card.add_bos,
            "model_max_length": model.route.context_limit,
            "chat_template": model.card.chat_template,
        }
    )


async def _describe_prompt(
    request: Request, request_type: type[ConversationRequest], describe: Callable[[ServedModel, list[int]], JsonObject]
) -> Response:
    service, caller = await admit(request)
    async with service.uploads.read(request, caller.account, images=True) as body:
        fields = await service.compute(caller, lambda: request_type.parse(parse_json(body)))
        fields, model = await service.resolve(caller, await recall(request, caller.for_user(fields.user), fields))
        return json_response(await service.compute(caller, lambda: describe(model, fields.prompt(model).tokens)))


@router.post("/apply-template", openapi_extra=request_body(ChatRequest))
async def apply_template(request: Request) -> Response:
    """The prompt that this chat would get."""
    return await _describe_prompt(request, ChatRequest, lambda model, tokens: {"prompt": model.prompt_text(tokens)})


@router.post("/v1/messages/count_tokens", openapi_extra=request_body(MessagesRequest))
async def count_tokens(request: Request) -> Response:
    return await _describe_prompt(request, MessagesRequest, lambda _, tokens: {"input_tokens": len(tokens)})


@router.post("/v1/responses/input_tokens", openapi_extra=request_body(ResponsesRequest))
async def count_input_tokens(request: Request) -> Response:
    kind = {"object": "response.input_tokens"}
    return await _describe_prompt(request, ResponsesRequest, lambda _, tokens: kind | {"input_tokens": len(tokens)})
