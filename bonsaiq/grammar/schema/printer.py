"""What the Lark and GBNF printers share: names, arrays, and patterns spelled as JSON text."""

import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.charsets import CharSet
from bonsaiq.grammar.schema.form import Containing, Items, Literals, Members, Numeral, Option, Rule, String, Subset
from bonsaiq.grammar.schema.limits import TooComplex
from bonsaiq.grammar.schema.normalise import json_text
from bonsaiq.grammar.schema.regex import Kind, Regex, Regexes

MAX_INDENT = 40
_ESCAPED = charsets.union([(0, 0x1F), *charsets.of('"\\')])
_MAX_INLINE_DEPTH = 8
_MAX_INLINE_LENGTH = 40
_MAX_REPEATED_WEIGHT = 6


class Entry(NamedTuple):
    """A member of an object, or an item of an array whose items are distinct."""

    text: str
    required: bool
    repeats: bool


class Expression(str):
    """Grammar text that knows whether it needs brackets."""

    binding = 0  # 0 an item, 1 a repeat, 2 a sequence, 3 a choice


def expression(text: str, binding: int) -> Expression:
    result = Expression(text)
    result.binding = binding
    return result


def bracket(text: str, binding: int = 0) -> str:
    return f"({text})" if isinstance(text, Expression) and text.binding > binding else text


def sequence(*items: str) -> str:
    items = tuple(filter(None, items))
    return items[0] if len(items) == 1 else expression(" ".join(bracket(item, 2) for item in items), 2)


def either(options: Iterable[str]) -> str:
    unique = list(dict.fromkeys(options))
    return unique[0] if len(unique) == 1 else expression(" | ".join(unique), 3)


class Printer(ABC):
    """A plain `str` is one item of a grammar, and the empty string is no item."""

    def __init__(self, regexes: Regexes, *, strict: bool) -> None:
        self.regexes = regexes
        self._strict = strict
        self.bodies: dict[str, str] = {}
        self._numbers: Counter[str] = Counter()
        self._by_body: dict[tuple[str, bool], str] = {}
        self.references: dict[Rule, str] = {}
        self._options: dict[Option, str] = {}
        self._named_patterns: dict[tuple[Regex, bool], str] = {}
        self._uses: Counter[tuple[Regex, bool]] = Counter()
        self._whole_patterns: dict[tuple[Regex, bool], str] = {}
        self._pending: deque[tuple[str, Callable[[], str]]] = deque()

    @abstractmethod
    def spell_name(self, name: str, *, token: bool) -> str: ...

    @abstractmethod
    def spell_text(self, text: str) -> str: ...

    @abstractmethod
    def char_class(self, chars: CharSet) -> str: ...

    @abstractmethod
    def mark(self, sign: str) -> str:
        """One of `{}[],:` with the white space that may go with it."""

    @abstractmethod
    def combination(self, node: Regex, spell: Callable[[Regex], str], *, quoted: bool) -> str:
        """An AND or a NOT."""

    @abstractmethod
    def free_key(self, keys: Regex, names: tuple[str, ...], rule: Rule) -> str:
        """A quoted key that is in `keys` and is none of `names`."""

    @abstractmethod
    def entries(self, signs: str, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        """Between brackets, `low` to `high` of two or more entries."""

    def parts(self, node: Regex) -> Iterable[Regex]:
        return node.parts

    def literal(self, text: str) -> str:
        self.regexes.budget.spend(1 + len(text) // 8)
        return self.spell_text(text)

    def reserve(self, hint: str, *, token: bool = False) -> str:
        """A new name. A `token` is regular, and is matched by the lexer where there is one."""
        words = re.findall("[A-Za-z0-9]+", hint[:60].lower())
        stem = "-".join(words if words and words[0][0].isalpha() else ["key", *words])
        while True:
            self._numbers[stem] += 1
            name = self.spell_name(stem if self._numbers[stem] == 1 else f"{stem}-{self._numbers[stem]}", token=token)
            if name not in self.bodies:
                self.bodies[name] = ""
                return name

    def define(self, hint: str, body: str, *, token: bool = False) -> str:
        if body in self.bodies:
            return body
        if (body, token) not in self._by_body:
            self.regexes.budget.spend(5 + len(body) // 32)
            name = self._by_body[body, token] = self.reserve(hint, token=token)
            self.bodies[name] = body
        return self._by_body[body, token]

    def later(self, hint: str, body: Callable[[], str], *, token: bool = False) -> str:
        """Name something now and print it afterwards, so that neither cycles nor depth reach the call stack."""
        name = self.reserve(hint, token=token)
        self._pending.append((name, body))
        return name

    def finish(self) -> None:
        while self._pending:
            name, body = self._pending.popleft()
            self.bodies[name] = body()

    def repeat(self, item: str, low: int, high: int | None) -> str:
        if high == 0 or not item:
            return ""
        if low == high == 1:
            return item
        counts = f"{{{low}}}" if low == high else f"{{{low},{high or ''}}}"
        return expression(bracket(item) + {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(counts, counts), 1)

    def reference(self, rule: Rule) -> str:
        if rule not in self.references:
            if len(rule.options) == 1 and isinstance(rule.options[0], Literals | Numeral | String):
                self.references[rule] = self.body(rule)
            else:
                self.references[rule] = self.later(rule.name, lambda: self.body(rule))
        return self.references[rule]

    def body(self, rule: Rule) -> str:
        try:
            for option in rule.options:
                if option not in self._options:
                    self._options[option] = self._option(option, rule)
            return either(self._options[option] for option in rule.options)
        except TooComplex as error:
            raise rule.place.too_complex(str(error)) from None

    def _option(self, option: Option, rule: Rule) -> str:
        self.regexes.budget.spend(8)
        match option:
            case Literals(texts):
                choices = either(map(self.literal, texts))
                hint = {("true", "false"): "boolean", ("true", "false", "null"): "boolean-or-null"}.get(
                    texts, rule.name
                )
                short = len(texts) == 1 and len(choices) <= _MAX_INLINE_LENGTH
                return choices if short else self.define(hint, choices, token=True)
            case Numeral(spelling):
                return self.numeral(spelling, rule)
            case String():
                return self.string(option, rule.name)
            case Items():
                return self._items(option, rule)
            case Containing(hit, miss, low, high):
                assert miss
                hit_item, miss_item, comma = self.reference(hit), self.reference(miss), self.mark(",")
                misses = self.repeat(sequence(comma, miss_item), 0, None)
                more = self.repeat(sequence(comma, hit_item, misses), max(low - 1, 0), high and high - 1)
                hits = sequence(self.repeat(sequence(miss_item, comma), 0, None), hit_item, misses, more)
                return self.enclose("[]", hits if low else either([hits, sequence(miss_item, misses)]), empty=not low)
            case Members():
                return self.members(option, rule)
            case Subset(texts, low, high):
                return self._entries("[]", [Entry(self.literal(text), False, False) for text in texts], low, high, rule)

    def members(self, option: Members, rule: Rule) -> str:
        entries = []
        for member in option.members:
            key = member.key
            spelled = self.literal(json_text(key)) if isinstance(key, str) else self.free_key(key, option.names, rule)
            text = sequence(spelled, self.mark(":"), self.reference(member.value))
            entries.append(Entry(text, member.required, not isinstance(key, str)))
        return self._entries("{}", entries, option.low, option.high, rule)

    def _entries(self, signs: str, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        self.regexes.budget.spend(25 * len(entries))
        if len(entries) > 1:
            spell = self.ordered_entries if self._strict and signs != "[]" else self.entries
            return spell(signs, entries, low, high, rule)
        text, required, repeats = entries[0] if entries else Entry("", False, False)
        more = self.repeat(sequence(self.mark(","), text), 0, high and high - 1) if repeats else ""
        return self.enclose(signs, sequence(text, more), empty=not (low or required))

    def ordered_entries(self, signs: str, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        required = sum(entry.required for entry in entries)
        if high is not None or low > required or not required:
            return self.enclose(signs, self._chain(entries, low, high, rule), empty=low == required == 0)
        # The first required entry is the one without a comma.
        comma, first = self.mark(","), next(index for index, entry in enumerate(entries) if entry.required)
        items = []
        for index, (text, needed, repeats) in enumerate(entries):
            with_comma = sequence(text, comma) if index < first else sequence(comma, text)
            if index == first:
                items.append(sequence(text, self.repeat(with_comma, 0, None if repeats else 0)))
            else:
                items.append(self.repeat(with_comma, int(needed), None if repeats else 1))
        return self.enclose(signs, sequence(*items), empty=False)

    def _chain(self, entries: list[Entry], low: int, high: int | None, rule: Rule) -> str:
        """A rule for each entry and count so far: write that entry or skip it, and go on."""
        comma = self.mark(",")
        required_from = [*accumulate((entry.required for entry in reversed(entries)), initial=0)][::-1]
        low = 0 if low == 1 else low  # the chain never matches nothing

        def can_write(index: int, count: int) -> bool:
            enough = index < len(entries) and count + len(entries) - index >= low
            return enough and (high is None or count + max(required_from[index], 1) <= high)

        @cache
        def start_at(index: int, count: int) -> str:
            return self.later(f"{rule.name}-from-{index + 1}", lambda: body(index, count))

        def body(index: int, count: int) -> str:
            self.regexes.budget.spend(30)
            text, required, repeats = entries[index]
            after = min(count + 1, low) if high is None else count + 1
            options = []
            if high is None or after + required_from[index + 1] <= high:
                if repeats and (high is None or index == len(entries) - 1):
                    text = sequence(text, self.repeat(sequence(comma, text), 0, high and high - after))
                more = sequence(comma, start_at(index + 1, after)) if can_write(index + 1, after) else ""
                options.append(sequence(text, self.repeat(more, int(after < low or required_from[index + 1] > 0), 1)))
            if not required and can_write(index + 1, count):
                options.append(start_at(index + 1, count))
            return either(options)

        return start_at(0, 0)

    def enclose(self, signs: str, inside: str, *, empty: bool) -> str:
        """Brackets around `inside`, or if they may be `empty` around nothing."""
        if not inside:
            return sequence(self.mark(signs[0]), self.literal(signs[1]))
        rest = sequence(inside, self.mark(signs[1]))
        return sequence(self.mark(signs[0]), either([rest, self.literal(signs[1])]) if empty else rest)

    def _items(self, option: Items, rule: Rule) -> str:
        comma = self.mark(",")
        items = [self.reference(item) for item in option.prefix or filter(None, [option.rest])]
        tail = ""
        if option.rest:
            more = sequence(comma, self.reference(option.rest))
            tail = self.repeat(more, max(option.low - len(items), 0), option.high and option.high - len(items))
        fixed = max(option.low, 1)
        for index in reversed(range(fixed, len(items))):
            tail = sequence(comma, items[index], tail)
            tail = self.repeat(self.define(f"{rule.name}-rest", tail) if index % 4 == 0 else tail, 0, 1)
        head = [part for item in items[:fixed] for part in (comma, item)][1:]
        return self.enclose("[]", sequence(*head, tail), empty=option.low == 0)

    def numeral(self, spelling: Regex, rule: Rule) -> str:
        """The usual two are named for what they are."""
        return self.define(self._usual_numeral(spelling) or rule.name, self.pattern(spelling, "digits"), token=True)

    def _usual_numeral(self, spelling: Regex) -> str | None:
        if self.regexes.matches(spelling, "-" + "9" * 20):
            return "number" if self.regexes.matches(spelling, "0.1") else "integer"
        return None

    def string(self, option: String, hint: str) -> str:
        language = option.language
        if language.kind is Kind.REPEAT and language.parts[0] is self.regexes.any_char:
            inside = self.repeat(self._any_spelling, language.low, language.high)
            hint = "string" if language is self.regexes.anything else hint
        else:
            hint = option.keyword.value if option.keyword and option.keyword.key == "format" else hint
            inside = self.pattern(language, f"{hint}-part", quoted=True)
        return self.define(hint, self.quote(inside), token=True)

    def quote(self, inside: str) -> str:
        return sequence(self.literal('"'), inside, self.literal('"'))

    @cached_property
    def _any_spelling(self) -> str:
        """Any character of a string, however JSON lets it be written."""
        hexadecimal = self.define("hex", self._chars_of("0123456789abcdefABCDEF"), token=True)
        two, three, d = self.repeat(hexadecimal, 2, 2), self.repeat(hexadecimal, 3, 3), self._chars_of("dD")
        first_half, second_half = (sequence(d, self._chars_of(top), two) for top in ("89abAB", "cdefCDEF"))
        codes = [
            sequence(self._chars_of("0123456789abcefABCEF"), three),
            sequence(d, self._chars_of("01234567"), two),
            sequence(first_half, self.literal("\\u"), second_half),
        ]
        code = self.define("code-point", either(codes), token=True)
        escape = either([self._chars_of('"\\/bfnrt'), sequence(self.literal("u"), code)])
        body = either([self.char_class(charsets.invert(_ESCAPED)), sequence(self.literal("\\"), escape)])
        return self.define("char", body, token=True)

    def _chars_of(self, text: str) -> str:
        return self._chars(charsets.of(text))

    def _chars(self, chars: CharSet) -> str:
        self.regexes.budget.spend(len(chars))
        return self.literal(chr(chars[0][0])) if charsets.size(chars) == 1 else self.char_class(chars)

    def _quoted_chars(self, chars: CharSet) -> str:
        """Each character has one spelling here, so the complement of a spelling is the spelling of the complement."""
        self.regexes.budget.spend(10 + 2 * len(chars))
        raw = charsets.minus(chars, _ESCAPED)
        if raw == chars:
            return self._chars(chars)
        endings: dict[str, str] = {}
        for low, high in charsets.minus(chars, raw):
            for point in range(low, high + 1):
                escape = json_text(chr(point))[1:-1]
                endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
        escapes = either(sequence(self.literal(start), self._chars_of(ends)) for start, ends in endings.items())
        return either([self._chars(raw), self.define("escape", escapes, token=True)]) if raw else escapes

    def pattern(self, root: Regex, hint: str, *, quoted: bool = False) -> str:
        """With `quoted`, as it is spelled inside a JSON string. Parts that are shared or deep get names."""
        if (root, quoted) not in self._whole_patterns:
            pending = [root]
            while pending:
                node = pending.pop()
                self.regexes.budget.spend(2)
                self._uses[node, quoted] += 1
                if self._uses[node, quoted] == 1:
                    pending += self.parts(node)
            self._whole_patterns[root, quoted] = self._part(root, hint, quoted, 0)
        return self._whole_patterns[root, quoted]

    def _is_shared(self, node: Regex, quoted: bool) -> bool:
        return self._uses[node, quoted] > 1 and (node.weight > _MAX_REPEATED_WEIGHT or not node.plain)

    def _part(self, node: Regex, hint: str, quoted: bool, depth: int) -> str:
        key = (node, quoted)
        if key not in self._named_patterns:
            if node.kind is Kind.CHARS:
                text = self._quoted_chars(node.chars) if quoted else self._chars(node.chars)
                long = len(text) > _MAX_INLINE_LENGTH or (
                    isinstance(text, Expression) and node is self.regexes.any_char
                )
                self._named_patterns[key] = self.define("chars", text, token=True) if long else text
            elif self._is_shared(node, quoted) or (depth > _MAX_INLINE_DEPTH and node.parts):
                self._named_patterns[key] = self.later(hint, lambda: self._inline(node, hint, quoted, 0), token=True)
            else:
                return self._inline(node, hint, quoted, depth)
        return self._named_patterns[key]

    def _inline(self, node: Regex, hint: str, quoted: bool, depth: int) -> str:
        def spell(part: Regex) -> str:
            return self._part(part, hint, quoted, depth + 1)

        self.regexes.budget.spend(4)
        match node.kind:
            case Kind.EMPTY:
                return ""
            case Kind.SEQ:
                items: list[Regex] = []
                while node.kind is Kind.SEQ and not (items and self._is_shared(node, quoted)):
                    items.append(node.parts[0])
                    node = node.parts[1]
                return sequence(*self._join_letters([*items, node], spell, quoted))
            case Kind.ALT:
                options = [spell(part) for part in node.parts if self._can_match(part)]
                return self.repeat(either(filter(None, options)), 0 if "" in options else 1, 1)
            case Kind.REPEAT:
                return self.repeat(spell(node.parts[0]), node.low, node.high) if self._can_match(node.parts[0]) else ""
        return self.combination(node, spell, quoted=quoted)

    def _can_match(self, node: Regex) -> bool:
        return node.plain or self.regexes.inhabited(node)

    def _join_letters(self, items: list[Regex], spell: Callable[[Regex], str], quoted: bool) -> list[str]:
        spelled, letters = [], ""
        for item in [*items, self.regexes.empty]:
            if len(item.chars) == 1 and item.chars[0][0] == item.chars[0][1]:
                letters += chr(item.chars[0][0])
                continue
            if letters:
                spelled.append(self.literal(json_text(letters)[1:-1] if quoted else letters))
            spelled.append(spell(item))
            letters = ""
        return spelled
