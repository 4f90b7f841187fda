"""The meaning of a GBNF tree, as plainly as it can be put: a textbook Earley recogniser over code points.

It shares nothing with the native matcher. Repeats are unrolled, nothing is cached, and UTF-8 is Python's.
"""

from bisect import bisect_left
from functools import cache

from bonsaiq.grammar.gbnf.tree import CharSet, Choice, Literal, Repeat, RuleRef, TokenRef

START = "(start)"
_SCALARS = range(0x110000 - 0x800)


def _scalar(index):
    return index if index < 0xD800 else index + 0x800


@cache
def characters_starting_with(prefix):
    """The first and last code point whose encoding starts so, or None. UTF-8 sorts as code points do."""
    begin, end = (
        bisect_left(_SCALARS, bound, key=lambda index: chr(_scalar(index)).encode())
        for bound in (prefix, prefix + b"\xff")
    )
    return (_scalar(begin), _scalar(end - 1)) if begin < end else None


def productions(grammar):
    """Plain BNF. A symbol is a rule's name, a CharSet or a TokenRef."""
    rules = {START: [(grammar.root,)]}

    def define(alternatives):
        name = f"({len(rules)})"
        rules[name] = alternatives
        return name

    def sequence(items):
        return tuple(symbol for item in items for symbol in symbols(item))

    def symbols(item):
        match item:
            case Literal(text):
                return [CharSet(((ord(char), ord(char)),)) for char in text]
            case RuleRef(name):
                return [name]
            case Choice(alternatives):
                return [define([sequence(alternative) for alternative in alternatives])]
            case Repeat(inner, least, most):
                once = symbols(inner)
                more = define([()])
                if most is None:
                    rules[more].append((*once, more))
                else:
                    for _ in range(most - least):
                        more = define([(), (*once, more)])
                return [*once * least, more]
        return [item]

    for name, body in grammar.rules.items():
        rules[name] = [sequence(alternative) for alternative in body.alternatives]
    return rules


class Column:
    """The items at one place in the text. An item is (rule, alternative's index, dot, column of origin)."""

    def __init__(self, rules, items):
        self.rules = rules
        self.waiting = {}  # by the symbol that comes next
        self.complete = False
        self._after = {}
        seen, pending, empty = set(), list(items or [(START, 0, 0, self)]), set()
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            name, index, dot, origin = item
            if dot == len(rules[name][index]):
                self.complete |= name == START
                if origin is self:
                    empty.add(name)
                pending += [(rule, at, place + 1, start) for rule, at, place, start in origin.waiting.get(name, ())]
                continue
            symbol = rules[name][index][dot]
            self.waiting.setdefault(symbol, []).append(item)
            if isinstance(symbol, str):
                pending += [(symbol, other, 0, self) for other in range(len(rules[symbol]))]
                if symbol in empty:
                    pending.append((name, index, dot + 1, origin))

    def advanced(self, fits):
        return [
            (name, index, dot + 1, origin)
            for symbol, items in self.waiting.items()
            if fits(symbol)
            for name, index, dot, origin in items
        ]

    def reading(self, first, last):
        """The items after any code point in this range."""
        return self.advanced(
            lambda symbol: isinstance(symbol, CharSet) and any(a <= last and first <= b for a, b in symbol.ranges)
        )

    def after(self, items):
        if (key := frozenset(items)) not in self._after:
            self._after[key] = Column(self.rules, items)
        return self._after[key]


class Recogniser:
    """Immutable. Each parse is a column and the bytes of a character that is not whole yet."""

    def __init__(self, vocabulary, parses, ended=False):
        self.vocabulary, self.parses, self.ended = vocabulary, parses, ended

    @classmethod
    def start(cls, grammar, vocabulary):
        return cls(vocabulary, {(Column(productions(grammar), None), b"")})

    def is_complete(self):
        return self.ended or any(column.complete and not pending for column, pending in self.parses)

    def allowed(self):
        return {token for token in range(len(self.vocabulary.pieces)) if self.after(token)}

    def after(self, token):
        """None if the token is not allowed."""
        if token in self.vocabulary.end_tokens:
            return Recogniser(self.vocabulary, set(), ended=True) if self.is_complete() else None
        piece = self.vocabulary.pieces[token]
        if piece[:1] in (b"", b"\0"):
            return None
        parses = set()
        for column, pending in self.parses:
            items = column.advanced(
                lambda symbol: isinstance(symbol, TokenRef) and (symbol.token == token) != symbol.negated
            )
            if items and not pending:
                parses.add((column.after(items), b""))
            if token not in self.vocabulary.control_tokens and (parse := _after_text(column, pending, piece)):
                parses.add(parse)
        return Recogniser(self.vocabulary, parses) if parses else None


def _after_text(column, pending, text):
    for byte in text:
        pending += bytes([byte])
        characters = characters_starting_with(pending)
        if not characters or not (items := column.reading(*characters)):
            return None
        if characters[0] == characters[1]:
            column, pending = column.after(items), b""
    return column, pending
