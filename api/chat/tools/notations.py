"""Arguments in a notation that is nearly JSON: Gemma's, and Python's keyword arguments."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from bonsaiq.api.chat.tools.arguments import JSON_WORDS, PYTHON_WORDS, Arguments, pass_raw_string
from bonsaiq.api.chat.tools.patterns import Spelling, literal
from bonsaiq.api.chat.tools.stream import Receiver, Step, Stream
from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.form import Form, Literals, Members, Option, Rule, String, Subset
from bonsaiq.grammar.schema.lark import LarkPrinter
from bonsaiq.grammar.schema.printer import Entry, either, sequence
from bonsaiq.grammar.schema.regex import Regex

_QUOTE = '<|"|>'
# A key that holds one of these, or begins with a space, is written as a string.
_NOT_IN_BARE_KEY = "\"'<:=,(){}[]\r\n\t"
_SIGN = re.compile(r"\S")
_BARE_KEY, _WORD, _IN_QUOTES = re.compile("[^:=]*"), re.compile(r"[^\s,)}\]]*"), re.compile("[^\"'\\\\]*")
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""


def _is_bare(key: str) -> bool:
    return key[:1].strip() != "" and not set(key) & set(_NOT_IN_BARE_KEY)


class _NotationPrinter(LarkPrinter):
    """Spells strings by `strings`, and so keys and literals too."""

    def __init__(self, form: Form, name: str, spelling: Spelling) -> None:
        super().__init__(form.regexes, name, strict=form.strict)
        self.spelling = spelling

    def lexeme(self, language: Regex) -> str:
        body = self.pattern(language, "text")
        return body and self.define("text", body, token=True)

    def bare_members(self, signs: str, assign: str, option: Members, rule: Rule) -> str:
        regexes = self.regexes
        entries = []
        for member in option.members:
            if isinstance(member.key, str):
                key = self.literal(member.key) if _is_bare(member.key) else self._scalar(literal(member.key))
            else:
                plain = regexes.repeat(regexes.chars(charsets.invert(charsets.of(_NOT_IN_BARE_KEY))), 0, None)
                letter = regexes.chars(charsets.invert(charsets.union([(0, 0x20), (0x7F, 0xA0)])))
                keys = regexes.both(self._others(member.key, option), plain, regexes.seq(letter, regexes.anything))
                if not regexes.inhabited(keys):
                    raise rule.place.too_complex("this model's call syntax cannot write its keys", "patternProperties")
                key = self.lexeme(keys)
            text = sequence(key, assign, self.reference(member.value))
            entries.append(Entry(text, member.required, not isinstance(member.key, str)))
        return self._entries(signs, entries, option.low, option.high, rule)

    def _others(self, keys: Regex, option: Members) -> Regex:
        return self.regexes.both(keys, self.regexes.negate(self.regexes.alt(map(self.regexes.text, option.names))))

    def _option(self, option: Option, rule: Rule) -> str:
        match option:
            case Literals(texts):
                return self.define(rule.name, either(map(self._scalar, texts)))
            case Subset(texts, low, high):
                return self._entries("[]", [Entry(self._scalar(text), False, False) for text in texts], low, high, rule)
        return super()._option(option, rule)

    def _scalar(self, text: str) -> str:
        if text.startswith('"'):
            return self.string(String(self.regexes.text(json.loads(text)), None), "word")
        return self.define("word", either(map(self.literal, dict.fromkeys([text, PYTHON_WORDS.get(text, text)]))))


class _GemmaPrinter(_NotationPrinter):
    def string(self, option: String, hint: str) -> str:
        before, raw, after = self.spelling.around(self.regexes, _QUOTE, option.language, _QUOTE)
        return self.define(hint, sequence(before, self.lexeme(raw), after))

    def members(self, option: Members, rule: Rule) -> str:
        return self.bare_members("{}", self.mark(":"), option, rule)


class _PythonPrinter(_NotationPrinter):
    def mark(self, sign: str) -> str:
        return self.literal(sign) if sign in "()" else super().mark(sign)

    def string(self, option: String, hint: str) -> str:
        return self.define(hint, either([super().string(option, hint), *self._single_quoted(option.language)]))

    def members(self, option: Members, rule: Rule) -> str:
        entries = []
        for member in option.members:
            if isinstance(member.key, str):
                key = self._scalar(literal(member.key))
            else:
                others = self._single_quoted(self._others(member.key, option))
                key = self.define("key", either([self.free_key(member.key, option.names, rule), *others]))
            text = sequence(key, self.mark(":"), self.reference(member.value))
            entries.append(Entry(text, member.required, not isinstance(member.key, str)))
        return self._entries("{}", entries, option.low, option.high, rule)

    def _single_quoted(self, language: Regex) -> Iterable[str]:
        """A string that has to obey something takes no escapes in this form."""
        regexes = self.regexes
        if language is regexes.anything:
            return [self.define("quoted", _SINGLE_QUOTED, token=True)]
        plain = regexes.repeat(regexes.chars(charsets.invert(charsets.of("'\\"))), 0, None)
        inside, quote = regexes.both(language, plain), regexes.text("'")
        is_possible = language.shortest == 0 or regexes.inhabited(inside)
        return [self.lexeme(regexes.seq(quote, inside, quote))] if is_possible else []


def print_python(form: Form, like: Rule, options: list[Option], name: str) -> str:
    """Rules for a value as JSON or as Python prints it."""
    printer = _PythonPrinter(form, name, Spelling({}))
    return printer.text(printer.reference(replace(like, options=options)))


class _Notation:
    def read(self, stream: Stream, arguments: Arguments, emit: Receiver) -> Step:
        return pass_notation(stream, emit)


def pass_notation(stream: Stream, emit: Receiver) -> Step:
    """One bracketed value, as JSON. Both notations are read alike, since they differ only in what a grammar admits."""
    brackets: list[str] = []
    expects_key = False
    while True:
        sign = (yield from stream.find(_SIGN))[0]
        if sign in "{([":
            brackets.append(sign)
            emit("[" if sign == "[" else "{")
        elif sign in "})]":
            emit("]" if sign == "]" else "}")
            del brackets[-1:]
        elif sign in ",:=":
            emit("," if sign == "," else ":")
        elif sign == _QUOTE[0]:
            yield from stream.take(len(_QUOTE) - 1)
            yield from pass_raw_string(stream, _QUOTE, emit)
        elif sign in "'\"":
            yield from _pass_quoted(stream, sign, emit)
        else:
            parts = [sign]
            following = yield from stream.pass_while(_BARE_KEY if expects_key else _WORD, parts.append)
            stream.buffer, word = following + stream.buffer, "".join(parts)
            emit(literal(word) if expects_key else JSON_WORDS.get(word, word))
        if not brackets:
            return
        expects_key = sign in "{(," and brackets[-1] != "["


def _pass_quoted(stream: Stream, quote: str, emit: Receiver) -> Step:
    emit('"')
    while (sign := (yield from stream.pass_while(_IN_QUOTES, lambda text: emit(literal(text)[1:-1])))) != quote:
        if sign == "\\":
            escaped = yield from stream.take(1)
            emit("'" if escaped == "'" else sign + escaped)
        else:
            emit(literal(sign)[1:-1])
    emit('"')


def _spelled(value: Any, scalar: Callable[[Any], str], key: Callable[[str], str], comma: str) -> str:
    if isinstance(value, dict):
        return "{" + comma.join(key(name) + _spelled(item, scalar, key, comma) for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + comma.join(_spelled(item, scalar, key, comma) for item in value) + "]"
    return scalar(value)


class GemmaArguments(_Notation):
    """{city:<|"|>Oslo<|"|>,days:3}: keys are bare, and a string stands raw between two quote markers."""

    def compile(self, form: Form, objects: list[Members], name: str, spelling: Spelling) -> Arguments:
        printer = _GemmaPrinter(form, name, spelling)
        return Arguments(printer.text(printer.reference(replace(form.root, options=[*objects]))))

    def write(self, values: JsonObject) -> str:
        def scalar(value: Any) -> str:
            return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)

        return _spelled(values, scalar, lambda key: (key if _is_bare(key) else scalar(key)) + ":", ",")


class PythonArguments(_Notation):
    """(city="Oslo", exact=True)"""

    def compile(self, form: Form, objects: list[Members], name: str, spelling: Spelling) -> Arguments:
        printer = _PythonPrinter(form, name, spelling)
        options = (printer.bare_members("()", printer.literal("="), option, form.root) for option in objects)
        return Arguments(printer.text(printer.define("call", either(options))))

    def write(self, values: JsonObject) -> str:
        def scalar(value: Any) -> str:
            text = json.dumps(value, ensure_ascii=False)
            return PYTHON_WORDS.get(text, text)

        def argument(key: str, value: Any) -> str:
            spelled = _spelled(value, scalar, lambda inner: literal(inner) + ": ", ", ")
            return f"{key if _is_bare(key) else literal(key)}={spelled}"

        return f"({', '.join(argument(*pair) for pair in values.items())})"
