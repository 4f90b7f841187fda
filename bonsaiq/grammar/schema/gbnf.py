"""Prints the normal form as GBNF that llama.cpp reads the same way. Keys keep the schema's order."""

import re
from collections.abc import Callable, Iterable

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.charsets import CharSet
from bonsaiq.grammar.schema.form import Form, Rule, String
from bonsaiq.grammar.schema.limits import TooComplex
from bonsaiq.grammar.schema.printer import MAX_INDENT, Entry, Expression, Printer, either, sequence
from bonsaiq.grammar.schema.regex import Kind, Regex

# GBNF refuses a count of 2000 or more, or takes it for no bound at all.
_BLOCK = 1000
_MAX_STATES = 2000
_WIDTH = 100
_ESCAPES = {"\t": r"\t", "\r": r"\r", "\n": r"\n", "\\": r"\\"}


def print_schema(form: Form) -> str:
    return _GbnfPrinter(form).text()


def _escape(char: str) -> str:
    if char in _ESCAPES or char.isprintable():
        return _ESCAPES.get(char, char)
    point = ord(char)
    return f"\\x{point:02X}" if point < 0x100 else f"\\u{point:04X}" if point < 0x10000 else f"\\U{point:08X}"


# The pieces of a rule's body, as far as they matter for its size and its line breaks.
_PIECE = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*"|\[(?:[^\]\\]|\\.)*\]|\{[0-9,]+\}|[a-z0-9-]+|.""")


def _size(body: str) -> int:
    """At least the number of rules that llama.cpp makes of `body` in brackets."""
    size = 1
    for piece in _PIECE.findall(body):
        size += int(piece.strip("{,}").rpartition(",")[2]) + 1 if piece[0] == "{" else piece in "(*+?"
    return size


def _wrap(body: str) -> str:
    """A long body goes in brackets, where a line may end: before each outermost choice or member, or at the margin."""
    if len(body) <= _WIDTH:
        return body or '""'
    lines, depth, at = [""], 0, 0
    for piece in _PIECE.findall(body):
        at += len(piece)
        depth += (piece == "(") - (piece == ")")
        if piece == " " and depth == 0 and body.startswith(("|", '","', '(","', 'ws "}"'), at):
            lines.append("")
        elif piece == " " and len(lines[-1]) > _WIDTH - 20 * body.startswith("|", at):
            lines.append("  ")
        else:
            lines[-1] += piece
    return "(\n" + "".join(f"  {line}\n" for line in lines) + ")"


class _GbnfPrinter(Printer):
    def __init__(self, form: Form) -> None:
        # GBNF has no "in any order", and "any other key" takes dozens of rules to say.
        super().__init__(form.regexes, strict=True)
        self._root = form.root
        self._states = 0

    def text(self) -> str:
        self.references[self._root] = self.later("root", lambda: self.body(self._root))
        self.bodies[self.reserve("ws")] = f'(" " | "\\n"{{1,2}} [ \\t]{{0,{MAX_INDENT}}})?'
        self.finish()
        names, seen = ["root"], {"root"}
        for name in names:  # in the order in which a reader meets them
            used = [piece for piece in dict.fromkeys(_PIECE.findall(self.bodies[name])) if piece in self.bodies]
            names += [piece for piece in used if piece not in seen]
            seen.update(used)
        return "".join(f"{name} ::= {_wrap(self.bodies[name])}\n" for name in sorted(names, key="ws".__eq__))

    def spell_name(self, name: str, *, token: bool) -> str:
        return name

    def spell_text(self, text: str) -> str:
        return '"' + "".join(map(_escape, text)).replace('"', '\\"') + '"'

    def char_class(self, chars: CharSet) -> str:
        def spell(point: int) -> str:
            return f"\\x{point:02X}" if chr(point) in "[]^-" else _escape(chr(point))

        if chars == charsets.ALL:
            return "."
        negated = chars[-1][1] == charsets.LAST
        ranges = charsets.invert(chars) if negated else chars
        inside = "".join(spell(a) if a == b else spell(a) + "-" * (b > a + 1) + spell(b) for a, b in ranges)
        return f"[{'^' * negated}{inside}]"

    def mark(self, sign: str) -> str:
        return sequence("ws", self.literal(sign)) if sign in "]}" else sequence(self.literal(sign), "ws")

    def repeat(self, item: str, low: int, high: int | None) -> str:
        # A group's size counts against the same limit, and a named rule has size one.
        count = max(low, high or 0)
        if isinstance(item, Expression) and max(count, 1) * _size(item) >= 2 * _BLOCK:
            item = self.define("group", item)
        if count <= _BLOCK:
            return super().repeat(item, low, high)
        block = self.define("thousand", super().repeat(item, _BLOCK, _BLOCK))
        if low:
            blocks, rest = divmod(low, _BLOCK)
            fixed = sequence(self.repeat(block, blocks, blocks), self.repeat(item, rest, rest))
            return sequence(fixed, self.repeat(item, 0, high and high - low))
        blocks, rest = divmod(count, _BLOCK)
        short = sequence(self.repeat(block, 0, blocks - 1), self.repeat(item, 0, _BLOCK - 1))
        return self.define(
            "up-to", either([short, sequence(self.repeat(block, blocks, blocks), self.repeat(item, 0, rest))])
        )

    # GBNF has no `and` and no `not`, so such a pattern is printed as its automaton.

    def _moves(self, node: Regex) -> dict[Regex, CharSet]:
        return {target: chars for target, chars in self.regexes.moves(node).items() if self.regexes.inhabited(target)}

    def _unfolded(self, node: Regex) -> Regex:
        regexes, moves = self.regexes, self._moves(node)
        loop = regexes.repeat(regexes.chars(moves.pop(node, ())), 0, None)
        options = [regexes.seq(regexes.chars(chars), target) for target, chars in moves.items()]
        return regexes.seq(loop, regexes.alt([*options, regexes.empty] if node.nullable else options))

    def parts(self, node: Regex) -> Iterable[Regex]:
        if node.kind not in (Kind.AND, Kind.NOT):
            return node.parts
        self._states += 1
        if self._states > _MAX_STATES:
            raise TooComplex(f"GBNF would need more than {_MAX_STATES:,} rules for it")
        return [self._unfolded(node)]

    def combination(self, node: Regex, spell: Callable[[Regex], str], *, quoted: bool) -> str:
        return spell(self._unfolded(node))

    def string(self, option: String, hint: str) -> str:
        try:
            return super().string(option, hint)
        except TooComplex as error:
            if option.keyword is None:
                raise
            raise option.keyword.unenforceable(f"together with the string's other conditions, {error}") from None

    def free_key(self, keys: Regex, names: tuple[str, ...], rule: Rule) -> str:
        regexes = self.regexes
        taken = regexes.alt(regexes.text(name) for name in names if regexes.matches(keys, name))
        return self.string(String(regexes.both(keys, regexes.negate(taken)), None), f"{rule.name}-key")

    def entries(self, signs: str, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        return self.ordered_entries(signs, entries, low, high, rule)
