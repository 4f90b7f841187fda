"""The parts of a message's content, in any chat dialect, as the text that the model reads."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any

from pydantic import PlainValidator

from bonsaiq.api.chat.images.sent import STAND_IN, SentImages
from bonsaiq.api.http.body import JsonObject
from bonsaiq.protocol.errors import InvalidRequest

IMAGE_NOTE = "[An image or file was left out here: this model reads only text.]"
FILE_NOTE = "[A file was left out here: this model reads only text and images.]"
_IMAGE_TYPES = ("image_url", "input_image", "image")
_DETAILS = (None, "auto", "low", "high", "original")


@dataclass(frozen=True)
class Attachment:
    """A part that is not text. What becomes of it depends on the model, which is found later."""

    part: JsonObject
    # Where it lies in its content, as in "part 2 ".
    path: str = ""

    def text(self, images: SentImages | None, place: str, role: str) -> str:
        """What cannot be read is refused, unless a tool returned it: the client could not have known."""
        name, kind = f"{place}: {self.path}".rstrip(), self.part["type"]
        if images and kind in _IMAGE_TYPES:
            if role not in ("user", "tool"):
                raise InvalidRequest(f"{name} is an image, which belongs in a user's message or a tool's result")
            source, detail = self._image(name)
            if detail not in _DETAILS:
                raise InvalidRequest(f"{name} has the detail {detail!r:.40}; it should be auto, low, high or original")
            return images.add(name, source, low_detail=detail == "low")
        if role == "tool":
            return FILE_NOTE if images else IMAGE_NOTE
        what = f"has the type {kind!r:.40}"
        match self.part:
            case {"type": "document", "source": {"type": str(source)}}:
                what = f"is a document with the source {source!r:.40}"
        raise InvalidRequest(f"{name} {what}, and only {'text and images are' if images else 'text is'} supported")

    def _image(self, name: str) -> tuple[str, Any]:
        match self.part:
            case {"image_url": {"url": str(source)} as fields}:
                return source, fields.get("detail")
            case {"image_url": str(source)} | {"data": str(source)}:
                return source, self.part.get("detail")
            case {"source": {"data": str(source)} | {"url": str(source)}}:
                return source, None
            case {"file_id": str()} | {"source": {"file_id": str()}}:
                raise InvalidRequest(f"{name} names a stored file; send the image inline, in base64")
        form = "`source` with base64 `data`" if self.part["type"] == "image" else "`image_url` with a data URL"
        raise InvalidRequest(f"{name} is an image without its {form}")


@dataclass(frozen=True)
class Parts:
    pieces: tuple[str | Attachment, ...] = ()

    def texts(self, images: SentImages | None, place: str, role: str) -> list[str]:
        """`images` is None for a model without a tower. `place` names the content in the request."""
        return [piece if isinstance(piece, str) else piece.text(images, place, role) for piece in self.pieces]

    def text(self, images: SentImages | None, place: str, role: str) -> str:
        return join_pieces(self.texts(images, place, role))


def join_pieces(texts: list[str]) -> str:
    """A newline parts two texts. Models are trained with nothing between an image and its neighbours."""
    runs = groupby(texts, lambda text: STAND_IN.fullmatch(text) is not None)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def read_parts(content: Any) -> Parts:
    if isinstance(content, str):
        return Parts((content,))
    if not isinstance(content, list):
        raise ValueError("should be a valid string")
    pieces: list[str | Attachment] = []
    for index, part in enumerate(content):
        try:
            pieces += (
                piece if isinstance(piece, str) else replace(piece, path=f"part {index} {piece.path}")
                for piece in read_part(part)
            )
        except ValueError as error:
            raise ValueError(f"part {index} {error}") from None
    return Parts(tuple(pieces))


def read_part(part: Any) -> Iterator[str | Attachment]:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            yield text
        case {"type": str(kind), "text": str(text)} if kind not in _IMAGE_TYPES:
            yield text
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            yield from _source(part, ("title", "context"), body)
        case {"type": "search_result"}:
            yield from _source(part, ("title", "source"), part.get("content"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield tool_note(name, is_offered=True)
        case {"type": "browser_state"} | {"stdout": str()}:
            yield json.dumps({name: part[name] for name in part if name != "cache_control"}, ensure_ascii=False)
        case {"type": "document", "source": {"type": "text" | "content"}}:
            raise ValueError("is a document whose source lacks its `data` or `content`")
        case {"type": str(kind)} if not kind.endswith("text"):
            yield Attachment(part)
        case _:
            raise ValueError('should be {"type": "text", "text": "..."}')


def only_text(content: Any) -> str:
    """For what can hold no image, such as a thought."""
    texts = []
    for piece in read_parts(content).pieces:
        if isinstance(piece, Attachment):
            raise ValueError(f"{piece.path}has the type {piece.part['type']!r:.40}, and only text is supported")
        texts.append(piece)
    return "\n".join(texts)


def tool_note(name: str, *, is_offered: bool) -> str:
    """Says at its place in the chat that the tools have changed. Templates list them only once."""
    return f"The tool {name} is {'now' if is_offered else 'no longer'} available."


def _source(part: JsonObject, labels: tuple[str, ...], body: Any) -> Iterator[str | Attachment]:
    if not isinstance(body, str | list):
        raise ValueError(f"is a {part['type']} whose content should be text")
    yield f"<{part['type']}>"
    yield from (f"{label.title()}: {part[label]}" for label in labels if part.get(label))
    yield from read_parts(body).pieces or [""]
    yield f"</{part['type']}>"


Text = Annotated[str, PlainValidator(only_text, str | list[JsonObject])]
MixedContent = Annotated[Parts, PlainValidator(read_parts, str | list[JsonObject])]
