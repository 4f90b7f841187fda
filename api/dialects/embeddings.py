"""OpenAI's embeddings, and llama-server's."""

import base64
import struct
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, SkipValidation

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import Integer
from bonsaiq.api.http.json_stream import Pieces, to_json
from bonsaiq.api.request.encodings import MAX_TEXTS, EncodeRequest, Rows, encoder_of
from bonsaiq.api.request.texts import EncodePlan, Framer, Input
from bonsaiq.protocol.errors import InvalidRequest

# What models call the prompt for each `input_type`, as Cohere, Voyage and NVIDIA spell that.
_QUERY, _DOCUMENT = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
_PROMPTS_OF_TYPE = {name: names for names in (_QUERY, _DOCUMENT) for name in names}


def floats(row: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(row) // 4}f", row)


class EmbeddingsRequest(EncodeRequest):
    task: ClassVar = "embed"

    # Checked in `plan`, so that an error names the text.
    input: SkipValidation[str | list[int] | list[str | list[int]]] = Field(
        validation_alias=AliasChoices("input", "content")
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    input_type: str | None = None
    # By default as the model's files say.
    normalize: bool | None = None
    # llama-server's name for it: -1 is none, and 2 Euclid's.
    embd_normalize: Literal[-1, 2] | None = None
    # Vouches that lists of ids without the model's markers are of its vocabulary.
    own_token_ids: bool = False

    def plan(self, model: ServedModel) -> EncodePlan:
        encoder = encoder_of(model)
        if self.dimensions and self.dimensions > encoder.dimensions:
            raise InvalidRequest(f"dimensions: should be at most {encoder.dimensions}, which is all that the model has")
        likely_prompts = _PROMPTS_OF_TYPE.get(self.input_type, (self.input_type,)) if self.input_type else ()
        framer = self.framer(model, likely_prompts)
        inputs = [self._input(framer, text, f"input[{index}]") for index, text in enumerate(self._texts())]
        normalize = encoder.normalizes if self.embd_normalize is None else self.embd_normalize == 2
        normalize = normalize if self.normalize is None else self.normalize
        return EncodePlan(inputs, self.dimensions or encoder.dimensions, normalize)

    def _texts(self) -> list[Any]:
        match self.input:
            case str() | [int(), *_]:
                return [self.input]
            case list() if 1 <= len(self.input) <= MAX_TEXTS:
                return self.input
            case list():
                raise InvalidRequest(f"input: should have 1 to {MAX_TEXTS:,} texts, not {len(self.input):,}")
        raise InvalidRequest("input: should be a string, a list of token ids, or a list of either")

    def _input(self, framer: Framer, text: Any, place: str) -> Input:
        if isinstance(text, str):
            return framer.text(text, place)
        if isinstance(text, list):
            # LangChain turns texts into OpenAI's ids behind its caller's back, and always sends a list of lists.
            return framer.token_ids(text, place, surely_own=self.own_token_ids or text is self.input)
        raise InvalidRequest(f"{place}: should be a string or a list of token ids")

    async def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        yield b'{"object":"list","data":['
        index = 0
        async for row in rows:
            vector = base64.b64encode(row).decode() if self.encoding_format == "base64" else floats(row)
            yield b"," * bool(index) + to_json({"object": "embedding", "index": index, "embedding": vector})
            index += 1
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), plan.tokens)
        yield b"]," + to_json({"model": model.name, "usage": usage}).removeprefix(b"{")


class LlamaEmbeddingsRequest(EmbeddingsRequest):
    async def render(self, model: ServedModel, plan: EncodePlan, rows: Rows) -> Pieces:
        """A text has a list of vectors, since llama-server can give one for each token."""
        index = 0
        async for row in rows:
            yield (b"," if index else b"[") + to_json({"index": index, "embedding": [floats(row)]})
            index += 1
        yield b"]"
