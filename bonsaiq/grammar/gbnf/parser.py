"""GBNF text to a checked tree. The parser keeps its own stack, so no input can exhaust Python's."""

import re
from dataclasses import dataclass, field

from bonsaiq.grammar.gbnf.characters import ANY_CHARACTER, escape_hint, read_literal, read_set
from bonsaiq.grammar.gbnf.errors import GrammarError, quoted
from bonsaiq.grammar.gbnf.rules import check_rules
from bonsaiq.grammar.gbnf.tree import CharSet, Choice, Grammar, Item, Repeat, RuleRef, TokenRef
from bonsaiq.protocol.errors import InvalidRequest

MAX_BYTES = 1 << 20
# Names, literals, repeats, brackets, escapes and members of sets. The API parses a grammar, the worker parses and
# compiles it, and only its first mask can meet the work limit: at this size, all that fits in a second.
MAX_PARTS = 50_000
MAX_DEPTH = 100  # groups and repeats inside one another
# llama.cpp's limit on repeats. It is part of the dialect: an upper bound above it means "no upper bound".
REPEAT_THRESHOLD = 2000

_BLANKS = re.compile(r"(?:[ \t]++|#[^\r\n]*+)*+")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]++|#[^\r\n]*+)*+")
_NAME = re.compile(r"[A-Za-z0-9-]+")
_PART = re.compile(
    r"""(?P<name>[A-Za-z0-9-]+)
      | (?P<literal>"(?:[^"\\]++|\\.)*+")
      | (?P<set>\[(?:[^\]\\]++|\\.)*+\])
      | (?P<token>!?<(?:\[(?P<id>[0-9]+)\]|(?!\[)[^>]*+)>)
      | (?P<repeat>[*+?]|\{\s*+(?P<least>[0-9]+)\s*+(?P<comma>,\s*+(?P<most>[0-9]+)?\s*+)?\})
      | (?P<mark>[.()|])
      | (?P<end>[\r\n]|\Z)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_RULE_END = "a rule ends with its line, unless that ends in `|` or inside parentheses"
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(text: str, root: str = "root") -> Grammar:
    """Raises InvalidRequest. Wherever the fault has a place, that is a GrammarError."""
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise InvalidRequest(f"the grammar is larger than the limit of {MAX_BYTES:,} bytes")
    text = text.removeprefix("\ufeff")
    if (offset := text.find("\0")) >= 0:
        raise GrammarError(text, offset, "the grammar holds a NUL character", r"to match one, write \x00")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise GrammarError(text, surrogate.start(), "the grammar is not valid Unicode")
    if not _NAME.fullmatch(root):
        raise InvalidRequest(f"the start rule {root[:60]!a} is not a name: names use only A-Z, a-z, 0-9 and -")
    rules = _Parser(text).rules()
    return Grammar(text, rules, root, check_rules(text, rules, root))


@dataclass(slots=True)
class _Group:
    """A rule's body or a parenthesis that is still open."""

    offset: int
    unrolled_before: int
    alternatives: list[tuple[Item, ...]] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    depth: int = 0  # of its deepest item
    # About the last item, which a repeat would apply to. The weight is 0 where there is nothing to repeat.
    last_weight: int = 0
    last_depth: int = 0

    def add(self, item: Item, weight: int = 1, depth: int = 0) -> None:
        self.items.append(item)
        self.last_weight, self.last_depth = weight, depth
        self.depth = max(self.depth, depth)

    def end_alternative(self) -> None:
        self.alternatives.append(tuple(self.items))
        self.items, self.last_weight = [], 0

    def close(self) -> Choice:
        self.end_alternative()
        return Choice(tuple(self.alternatives))


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.parts = 0
        self.sets: dict[str, CharSet] = {}  # by spelling, since grammars repeat a few and they are slow to read
        self.unrolled = 0  # rules that llama.cpp would have made so far, which its repeat limit counts

    def rules(self) -> dict[str, Choice]:
        rules = {}
        while self.skip(_BLANK_LINES) < len(self.text):
            if not (name := _NAME.match(self.text, self.at)):
                raise self.unexpected("a rule name")
            self.at = name.end()
            if not self.text.startswith("::=", self.skip(_BLANKS)):
                if self.text.startswith("_", self.at):
                    raise self.unexpected("`::=`")
                hint = f"a rule is `name ::= ...`; {_RULE_END}"
                raise self.error(f"expected `::=` after {quoted(name[0])}", hint)
            self.at += len("::=")
            self.count(2)
            rules[name[0]] = self.body()
        return rules

    def body(self) -> Choice:
        groups = [_Group(self.at, self.unrolled)]
        line_may_break = True
        while True:
            self.skip(_BLANK_LINES if line_may_break or len(groups) > 1 else _BLANKS)
            if not (part := _PART.match(self.text, self.at)):
                raise self.unexpected("an item", groups[-1] if len(groups) > 1 else None)
            line_may_break = part[0] == "|"
            # Long lists of words are the large grammars that people write, so a word and its bar count once.
            self.count(0 if line_may_break and groups[-1].items else 1)
            if part.lastgroup == "end":
                if len(groups) > 1:
                    raise GrammarError(self.text, groups[-1].offset, "this `(` is never closed")
                return groups[0].close()
            if part.lastgroup == "mark":
                self.mark(part[0], groups)
            elif part.lastgroup == "repeat":
                self.repeat(part, groups[-1])
            elif item := self.item(part):
                groups[-1].add(item)
            else:
                groups[-1].last_weight = 0
            self.at = part.end()

    def item(self, part: re.Match[str]) -> Item | None:
        """None for the spellings of the empty text."""
        spelling, (start, end) = part[0], part.span()
        if part.lastgroup == "name":
            return RuleRef(spelling, start)
        if part.lastgroup == "token":
            return TokenRef(_number(part["id"]) if part["id"] else spelling.lstrip("!"), spelling[0] == "!", start)
        if spelling in ('""', "[]", "[^]"):
            return None
        if part.lastgroup == "literal":
            self.count(spelling.count("\\"))
            return read_literal(self.text, start + 1, end - 1)
        self.count(len(spelling) // 2)
        if spelling not in self.sets:
            self.sets[spelling] = read_set(self.text, start + 1, end - 1)
        return self.sets[spelling]

    def mark(self, mark: str, groups: list[_Group]) -> None:
        if mark == ".":
            groups[-1].add(ANY_CHARACTER)
        elif mark == "|":
            groups[-1].end_alternative()
        elif mark == "(":
            self.check_depth(len(groups))
            groups.append(_Group(self.at, self.unrolled))
            self.unrolled += 1
        elif len(groups) == 1:
            raise self.error("this `)` closes nothing")
        else:
            inner = groups.pop()
            self.check_depth(inner.depth + 1)
            groups[-1].add(inner.close(), self.unrolled - inner.unrolled_before, inner.depth + 1)

    def repeat(self, part: re.Match[str], group: _Group) -> None:
        if not group.last_weight:
            raise self.error(f"{quoted(part[0])} has nothing to repeat", "it must follow an item that is not empty")
        least, most = _bounds(part)
        if least > REPEAT_THRESHOLD:
            raise self.error(f"the minimum of a repeat must be below {REPEAT_THRESHOLD}")
        if most is not None and most > REPEAT_THRESHOLD:
            most = None
        if most is not None and most < least:
            raise self.error(f"the minimum of this repeat, {least}, is above its maximum, {most}")
        weight = group.last_weight * (most or max(least, 1))
        if weight >= REPEAT_THRESHOLD:
            cause = f"this repeat is too large: its count times its item's size is {weight}"
            hint = f"that must be below {REPEAT_THRESHOLD}; an item that is a named rule has size 1"
            raise self.error(cause, hint)
        self.check_depth(group.last_depth + 1)
        self.unrolled += 1 if most is None else most - least
        group.add(Repeat(group.items.pop(), least, most, self.at), weight, group.last_depth + 1)

    def skip(self, blanks: re.Pattern[str]) -> int:
        if skipped := blanks.match(self.text, self.at):
            self.at = skipped.end()
        return self.at

    def count(self, parts: int) -> None:
        self.parts += parts
        if self.parts > MAX_PARTS:
            raise self.error(f"the grammar has more than the limit of {MAX_PARTS:,} parts")

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self.error(f"groups and repeats nest deeper than the limit of {MAX_DEPTH}", "name an inner part")

    def error(self, cause: str, hint: str = "") -> GrammarError:
        return GrammarError(self.text, self.at, cause, hint)

    def unexpected(self, wanted: str, open_group: _Group | None = None) -> GrammarError:
        """Names the usual slip, if the text here looks like one."""
        rest = self.text[self.at : self.at + 3]
        cause = f"expected {wanted}, found {quoted(rest[0])}"
        if rest[0] == "_":
            return self.error("`_` cannot be part of a rule name", "use `-` in its place")
        if rest[0] == "|":
            return self.error(
                "a line cannot begin with `|`", "end the line before with it, or put the rule in parentheses"
            )
        if rest[0].isspace() or rest[0] in "\u200b\ufeff":
            return self.error(cause, "only spaces and tabs separate items; this one may have come with pasted text")
        if rest.startswith(("//", "/*", ";")):
            return self.error(cause, "a rule ends with its line, and a comment starts with #")
        if rest[0] == "{" and not self.parts:
            return self.error(cause, "a JSON Schema goes in `json_schema`, or in a file whose name ends in .json")
        if wanted != "an item":
            return self.error(cause, _RULE_END)
        if rest == "::=":
            if open_group:
                return GrammarError(self.text, open_group.offset, "this `(` is not closed before the next rule")
            hint = 'a rule needs a line of its own; if the one before ends in `|` or has no body, add "" there'
            return self.error("`::=` inside a rule", hint)
        if rest[0] in '"[':
            return self.error(f"this {quoted(rest[0])} is never closed")
        if rest[0] == "{":
            return self.error("a repeat is written {m}, {m,} or {m,n}", 'm is required; a literal brace is "{"')
        if rest[0] in "<!":
            return self.error("a token is written <[id]> or <spelling>, with `!` before it for any other token")
        if rest[0] == "\\" and rest[1:2].isalpha():
            return self.error(cause, escape_hint(rest[1]))
        return self.error(cause, 'literal text goes in straight double quotes: "..."')


def _bounds(part: re.Match[str]) -> tuple[int, int | None]:
    if part[0] in _OPERATORS:
        return _OPERATORS[part[0]]
    least = _number(part["least"])
    if not part["comma"]:
        return least, least
    return least, _number(part["most"]) if part["most"] else None


def _number(digits: str) -> int:
    """Twelve digits are past every limit already, and int() refuses very long ones."""
    return int(digits.lstrip("0")[:12] or "0")
