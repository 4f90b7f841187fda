"""The routes that embed and rerank."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from bonsaiq.api.dialects.embeddings import EmbeddingsRequest, LlamaEmbeddingsRequest
from bonsaiq.api.dialects.ollama import OllamaEmbeddingsRequest, OllamaEmbedRequest
from bonsaiq.api.dialects.rerank import RerankRequest
from bonsaiq.api.http.body import parse_json
from bonsaiq.api.http.json_stream import Pieces, stream_json
from bonsaiq.api.http.openapi import request_body
from bonsaiq.api.request.encodings import EncodeRequest
from bonsaiq.api.routes.encoding import encode
from bonsaiq.api.service import admit, hold

# An answer begins when all its vectors are there, so that any failure is an error response. Past this many bytes of
# them it begins earlier, and the rest go out as they come.
HELD_VECTOR_BYTES = 16 << 20
# What a text takes besides its tokens, which are four bytes each.
_TEXT_BYTES = 400

REQUESTS: dict[str, type[EncodeRequest]] = {
    "/v1/embeddings": EmbeddingsRequest,
    "/embeddings": LlamaEmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/api/embed": OllamaEmbedRequest,
    "/api/embeddings": OllamaEmbeddingsRequest,
}
# Other spellings, of llama-server and Cohere.
_ALIASES: dict[str, type[EncodeRequest]] = {
    "/embedding": LlamaEmbeddingsRequest,
    **dict.fromkeys(("/rerank", "/v2/rerank", "/reranking", "/v1/reranking"), RerankRequest),
}


def endpoint(request_type: type[EncodeRequest]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        service, caller = await admit(request)
        async with service.uploads.read(request, caller.account) as body:
            fields = await service.compute(caller, lambda: request_type.parse(parse_json(body)))
            caller = caller.for_user(fields.user)
            model = await service.find_model(caller, fields.model, fields.task)
            plan = await service.compute(caller, fields.plan, model)
            held_bytes = min(4 * plan.dimensions * len(plan.inputs), HELD_VECTOR_BYTES)
            hold(request, service.memory(caller, body, 0, len(body) + held_bytes + _TEXT_BYTES * len(plan.inputs)))

        async def pieces() -> Pieces:
            async with aclosing(encode(service, caller, fields, model, plan)) as rows:
                async for piece in fields.render(model, plan, _held_back(rows)):
                    yield piece
                    await service.pacer(caller).turn()

        async with service.connections.watch(request.receive):
            return await stream_json(pieces(), service.connections)

    return answer


async def _held_back(rows: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    held: deque[bytes] = deque()
    async for row in rows:
        held.append(row)
        if len(held) * len(row) >= HELD_VECTOR_BYTES:
            break
    while held:
        yield held.popleft()
    async for row in rows:
        yield row


router = APIRouter()
for path, request_class in REQUESTS.items():
    name = request_class.__name__.removesuffix("Request")
    router.post(path, name=name, openapi_extra=request_body(request_class))(endpoint(request_class))
for path, request_class in _ALIASES.items():
    router.post(path, include_in_schema=False)(endpoint(request_class))
