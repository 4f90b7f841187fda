"""Text to a tree. A node is a string or `[tag, attributes, *children]`, so the page never parses markup."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from markdown_it.tree import SyntaxTreeNode

from bonsaiq.api.markdown.budget import Budget
from bonsaiq.api.markdown.highlight import highlight
from bonsaiq.api.markdown.syntax import parser

PARSE_S = 1.0
HIGHLIGHT_S = 1.0
# More text can join the last block to the one before it, as when `2` becomes `2.` after a list, and to no other.
_OPEN_BLOCKS = 2
_LINE_END = re.compile(r"\r\n?|\n")
_ADDRESS = re.compile(r"(https?://(?:[^\s<>\"()]|\([^\s<>\"()]*\))+(?<![.,:;!?'*_\]]))")
_PARSER = parser()

Node = str | list[Any]


def render(text: str, language: str | None = None) -> dict[str, Any]:
    """The first `settled_blocks` stay as they are whatever is appended. They come from the first `settled_lines`.

    With a `language`, even an empty one, all of the text is code.
    """
    builder = _Builder()
    if language is not None:
        return _answer([builder.code(text, language)])
    blocks = Budget(PARSE_S).run(lambda: _parse(text))
    if blocks is None:
        return _answer([_plain(text)])
    lines = _LINE_END.split(text)
    starts = [0, *(block.map[0] for block in blocks[1:] if block.map), len(lines)]
    nodes = [builder.block(block, "\n".join(lines[starts[at] : starts[at + 1]])) for at, block in enumerate(blocks)]
    settled = max(0, len(nodes) - _OPEN_BLOCKS)
    return _answer(nodes, settled, starts[settled])


def _parse(text: str) -> list[SyntaxTreeNode] | None:
    try:
        blocks = SyntaxTreeNode(_PARSER.parse(text)).children
        return blocks if all(_depth(block) < 100 for block in blocks) else None
    except RecursionError:  # The parser's limit on nesting does not count emphasis.
        return None


def _depth(node: SyntaxTreeNode) -> int:
    return 1 + max(map(_depth, node.children), default=0)


def _answer(blocks: list[Node], settled_blocks: int = 0, settled_lines: int = 0) -> dict[str, Any]:
    return {"blocks": blocks, "settled_blocks": settled_blocks, "settled_lines": settled_lines}


def _may_be_markup(char: str) -> bool:
    return char.isspace() or (char.isascii() and not char.isalnum())


def _plain(text: str) -> Node:
    return ["p", {"class": "plain"}, text.strip("\n")]


class _Builder:
    def __init__(self) -> None:
        self._highlighting = Budget(HIGHLIGHT_S)

    def block(self, block: SyntaxTreeNode, source: str) -> Node:
        """As plain text if the parser dropped words, as it does a table's extra cells."""
        (node,) = self._nodes(block)
        shown = Counter("".join(_texts(node)))
        is_whole = all(shown[char] >= count for char, count in Counter(source).items() if not _may_be_markup(char))
        return node if is_whole else _plain(source)

    def code(self, code: str, info: str) -> Node:
        language = re.split(r"[\s:,{]", info, maxsplit=1)[0]
        runs = self._highlighting.run(lambda: highlight(code, language)) or [("", code)]
        spans = (["span", {"class": kind}, text] if kind else text for kind, text in runs if text)
        return ["pre", {"label": info}, *spans]

    def _nodes(self, node: SyntaxTreeNode, in_link: bool = False) -> Iterable[Node]:
        children = [each for child in node.children for each in self._nodes(child, in_link or node.type == "link")]
        match node.type:
            case "text":
                return filter(None, [node.content] if in_link else _with_links(node.content))
            case "inline":
                return children
            case "softbreak" | "hardbreak":
                return [["br", {}]]
            case "code_inline":
                return [["code", {}, node.content]]
            case "fence" | "code_block":
                return [self.code(node.content.removesuffix("\n"), node.info.strip())]
            case "formula":
                return [_plain(node.content)]
            case "link":
                address = str(node.attrs["href"])
                if not address:
                    return ["[", *children, "]()"]
                return [["a", {"href": address, "title": node.attrs.get("title", "")}, *(children or [address])]]
            case "list_item" if node.info:  # A browser would number it anew.
                return [["li", {"value": node.info}, *children]]
            case "th" | "td" if style := node.attrs.get("style"):
                return [[node.tag, {"class": str(style).removeprefix("text-align:")}, *children]]
        return [[node.tag, {}, *children]]


def _with_links(text: str) -> Iterator[Node]:
    for index, part in enumerate(_ADDRESS.split(text)):
        yield ["a", {"href": part, "title": ""}, part] if index % 2 else part


def _texts(node: Node) -> Iterator[str]:
    if isinstance(node, str):
        yield node
        return
    _, attributes, *children = node
    yield from (value + unquote(value) for name, value in attributes.items() if name != "class")
    for child in children:
        yield from _texts(child)
