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
# `*.py`, `/* a */`, `SELECT *, count(*)` and `**/*.js`
_WILDCARD = re.compile(r"\*[./,;)]|\*\*/\*")
# Fences that share a line, as in "Run this: ```sh" and "}```". One that begins a long string closes nothing.
_LATE_OPENING = re.compile(r"([^`]*:)[ \t]*(?=```+\w+[ \t]*\Z)")
_EARLY_CLOSING = re.compile(r"""[^`]*[^`\s](?<!["']{3})(```+)[ \t]*""")
_FORMULA_ENDS = {"$$": "$$", "\\[": "\\]"}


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
    markdown.block.ruler.before("paragraph", "late_fence", _late_fence, {"alt": ["paragraph"]})
    markdown.block.ruler.before("paragraph", "formula", _formula, {"alt": ["paragraph"]})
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
    opens &= not _WILDCARD.match(state.src, start)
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


def _text(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]


def _fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Models nest fences of one length. An inner one that names a language takes the next bare one for itself."""
    if not fence(state, first, end, silent):
        return False
    if silent:
        return True
    token, depth, line, last = state.tokens[-1], 1, first + 1, ""
    while line < end:
        text = _text(state, line)
        indent = state.sCount[line] - state.blkIndent
        if text and indent < 0:
            break
        language = text.lstrip(token.markup[0]).strip()
        if text.startswith(token.markup) and indent < 4 and token.markup[0] not in language:
            depth += 1 if language else -1
        elif (early := _EARLY_CLOSING.fullmatch(text)) and early[1] == token.markup:
            depth -= 1
            if not depth:
                last = state.getLines(line, line + 1, state.sCount[first], False).rstrip().removesuffix(token.markup)
        if not depth:
            break
        line += 1
    token.content = state.getLines(first + 1, line, state.sCount[first], True) + last
    state.line = line if depth else line + 1
    token.map = [first, state.line]
    return True


def _late_fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """If it were text, its closing fence would open a block that takes the rest of the reply."""
    lead = _LATE_OPENING.match(_text(state, first))
    if not lead or silent:
        return bool(lead)
    # One block, since a growing reply is cut between blocks, by lines.
    both = state.push("both_open", "div", 1)
    state.push("paragraph_open", "p", 1)
    state.push("inline", "", 0).content = lead[1]
    state.push("paragraph_close", "p", -1)
    state.tShift[first] += lead.end()
    _fence(state, first, end, silent)
    state.tShift[first] -= lead.end()
    state.push("both_close", "div", -1)
    both.map = [first, state.line]
    return True


def _formula(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A displayed formula stays as source: a line of it that begins with a sign is no item of a list."""
    closing = _FORMULA_ENDS.get(_text(state, first).rstrip())
    if not closing or silent:
        return bool(closing)
    state.line = first + 1
    while state.line < end and not state.isEmpty(state.line) and state.sCount[state.line] >= state.blkIndent:
        state.line += 1
        if closing in _text(state, state.line - 1):
            break
    token = state.push("formula", "p", 0)
    token.content, token.map = state.getLines(first, state.line, state.blkIndent, False), [first, state.line]
    return True
