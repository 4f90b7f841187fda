"""CommonMark with tables, less the rules that would change what a model wrote.

Models write sums, paths and code outside backticks. Where a mark could be either, it stays as text.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence
from markdown_it.rules_inline import StateInline, emphasis

_SAFE_ADDRESS = re.compile(r"(https?://|mailto:)", re.IGNORECASE)
_RUN = re.compile(r"\*+|_+")
# What may stand before the mark that opens emphasis, apart from white space and scripts that have none.
_BEFORE_OPENING = "([{\"'*_~:“‘«—–"
_FIRST_UNSPACED_SCRIPT = "\u0e00"
# `C:\*.txt` and `logs\old\_x`
_PATH_SO_FAR = re.compile(r"(\b[A-Za-z]:|\\\w\S*)\Z")
_LONGEST_PATH = 260


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_ADDRESS.match(url))

    def normalizeLinkText(self, link: str) -> str:
        return link


def parser() -> MarkdownIt:
    markdown = _Parser("commonmark", {"html": False, "maxNesting": 40}).enable(["table", "strikethrough"])
    # An image becomes a link, so that nothing is loaded. A reference's definition would vanish from the text.
    markdown.disable(["image", "reference", "entity", "lheading"])
    markdown.inline.ruler.at("emphasis", _emphasis)
    markdown.inline.ruler.at("escape", _escape)
    markdown.block.ruler.at("fence", _fence, {"alt": ["paragraph", "blockquote", "list"]})
    return markdown


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Only around whole words, so `2**3 + 4**2` and `src/*.py, lib/*.js` stay. So does `__init__`."""
    start, known = state.pos, len(state.delimiters)
    run = _RUN.match(state.src, start, state.posMax)
    if not run or not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start], state.src[run.end() : run.end() + 1]
    is_mark = not run[0].startswith("__")
    opens = not before.strip() or before in _BEFORE_OPENING or before >= _FIRST_UNSPACED_SCRIPT
    closes = not (after.isalnum() or after == "(") or after >= _FIRST_UNSPACED_SCRIPT
    for delimiter in state.delimiters[known:]:
        delimiter.open &= is_mark and opens
        delimiter.close &= is_mark and closes
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """Only of the marks that need it, so LaTeX's `\\(x\\)` and Windows' paths keep their backslashes."""
    start = state.pos
    if state.src[start] != "\\" or start + 1 >= state.posMax or state.src[start + 1] not in "*_`":
        return False
    if not silent:
        is_path = _PATH_SO_FAR.search(state.src[max(0, start - _LONGEST_PATH) : start])
        state.pending += state.src[start if is_path else start + 1 : start + 2]
    state.pos += 2
    return True


def _fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Models nest fences of one length. An inner one that names a language takes the next bare one for itself."""
    if not fence(state, first, end, silent):
        return False
    if silent:
        return True
    token, depth, line = state.tokens[-1], 1, first + 1
    while line < end:
        text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
        indent = state.sCount[line] - state.blkIndent
        if text and indent < 0:
            break
        language = text.lstrip(token.markup[0]).strip()
        if text.startswith(token.markup) and indent < 4 and token.markup[0] not in language:
            depth += 1 if language else -1
            if not depth:
                break
        line += 1
    token.content = state.getLines(first + 1, line, state.sCount[first], True)
    state.line = line if depth else line + 1
    token.map = [first, state.line]
    return True
