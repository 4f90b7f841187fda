"""A reply as a list of blocks, for the dialects that stream each block's start, parts and end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from bonsaiq.api.chat.tools.parser import Call
from bonsaiq.api.dialects.base import Delta


@dataclass
class Block:
    index: int
    # A block is the thought, the text, or one call.
    kind: Literal["thought", "text"] | Call
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


# A block starts with no parts, gains one with each "part", and ends.
Change = tuple[Literal["start", "part", "end"], Block]


class Blocks:
    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def feed(self, delta: Delta) -> Iterator[Change]:
        if delta.reasoning:
            yield from self._add("thought", delta.reasoning)
        if delta.content:
            yield from self._add("text", delta.content)
        for part in delta.calls:
            yield from self._add(part.call, part.arguments)

    def close(self) -> Iterator[Change]:
        """Clients look for text or a call, so a reply with neither gets an empty text."""
        if not self.blocks or self.blocks[-1].kind == "thought":
            yield from self._add("text", "")
        yield "end", self.blocks[-1]

    def fill(self, reply: Delta) -> None:
        """For a whole reply, which has no use for the changes."""
        list(self.feed(reply))
        list(self.close())

    def _add(self, kind: Literal["thought", "text"] | Call, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield "end", self.blocks[-1]
            self.blocks.append(Block(len(self.blocks), kind))
            yield "start", self.blocks[-1]
        if text:
            self.blocks[-1].parts.append(text)
            yield "part", self.blocks[-1]
