"""The parts of a message's content, in any chat dialect, as the text that the model reads."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from bonsaiq.api.http.body import JsonObject

IMAGE_NOTE = "[An image or file was left out here: this model reads only text.]"


def part_text(part: Any, *, is_tool_result: bool = False) -> str:
    """What is not text is refused, unless a tool returned it: the client could not have known, and cannot mend it."""
    match part:
        case {"type": "refusal", "refusal": str(text)} | {"type": str(), "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _source(part, ("title", "context"), join_parts(body, is_tool_result=is_tool_result))
        case {"type": "search_result"}:
            return _source(part, ("title", "source"), join_parts(part.get("content"), is_tool_result=is_tool_result))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return tool_note(name, is_offered=True)
        case {"type": "browser_state"} | {"stdout": str()} if is_tool_result:
            return json.dumps({name: part[name] for name in part if name != "cache_control"}, ensure_ascii=False)
        case {"type": str(kind)} if is_tool_result and not kind.endswith("text"):
            return IMAGE_NOTE
        case {"type": "document", "source": {"type": "text" | "content"}}:
            raise ValueError("is a document whose source lacks its `data` or `content`")
        case {"type": "document", "source": {"type": str(kind)}}:
            raise ValueError(f"is a document with the source {kind!r:.40}, and only text is supported")
        case {"type": str(kind)} if not kind.endswith("text"):
            raise ValueError(f"has the type {kind!r:.40}, and only text is supported")
    raise ValueError('should be {"type": "text", "text": "..."}')


def join_parts(content: Any, *, is_tool_result: bool = False) -> Any:
    """The text of a list of parts. Anything else is left for its field to check."""
    if not isinstance(content, list):
        return content
    texts = []
    for index, part in enumerate(content):
        try:
            texts.append(part_text(part, is_tool_result=is_tool_result))
        except ValueError as error:
            raise ValueError(f"part {index} {error}") from None
    return "\n".join(texts)


def tool_note(name: str, *, is_offered: bool) -> str:
    """Says at its place in the chat that the tools have changed. Templates list them only once."""
    return f"The tool {name} is {'now' if is_offered else 'no longer'} available."


def _source(part: JsonObject, labels: tuple[str, ...], body: Any) -> str:
    if not isinstance(body, str):
        raise ValueError(f"is a {part['type']} whose content should be text")
    head = "".join(f"{label.title()}: {part[label]}\n" for label in labels if part.get(label))
    return f"<{part['type']}>\n{head}{body}\n</{part['type']}>"


def _result_text(content: Any) -> Any:
    return join_parts(content, is_tool_result=True)


Text = Annotated[str, BeforeValidator(join_parts, str | list[JsonObject])]
ResultText = Annotated[str, BeforeValidator(_result_text, str | list[JsonObject])]
