"""Arguments that stand between tags of their own: a string raw, and any other value as JSON."""

import json
import re
from dataclasses import dataclass

from bonsaiq.api.chat.tools.arguments import (
    JSON_WORDS,
    PYTHON_WORDS,
    Arguments,
    ValueKind,
    pass_json,
    pass_raw_string,
    print_options,
)
from bonsaiq.api.chat.tools.notations import pass_notation, print_python
from bonsaiq.api.chat.tools.patterns import KEY, Spelling, as_regex, literal, text_without, written
from bonsaiq.api.chat.tools.stream import Receiver, Step, Stream
from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema.engine import HEADER, TextMatcher
from bonsaiq.grammar.schema.form import Form, Literals, Member, Members, Option, Rule, String
from bonsaiq.grammar.schema.lark import print_pattern
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.protocol.errors import InvalidRequest

# A rule's parameter has one bit for each argument that was written.
_MAX_PARAMETERS = 63
_STRING, _NOT_STRING = ValueKind(True, "", ""), ValueKind(False, "", "")


@dataclass(frozen=True)
class TaggedArguments:
    # Patterns: before each value, and after the last argument.
    key: str
    end: str
    # Plain text, whose first character comes only once in it.
    value_end: str
    # What follows `key`, if the markup says whether a value is a string.
    string_lead: str = ""
    json_lead: str = ""
    # Whether a list or an object may also stand as Python prints it.
    python: bool = False

    def compile(self, form: Form, objects: list[Members], name: str, spelling: Spelling) -> Arguments:
        """Each argument comes at most once, and in any order unless the form is strict."""
        kinds: dict[str | None, ValueKind] = {}
        starts, rules, end = [], [], spelling.lark(self.end)
        for number, option in enumerate(objects):
            members = option.members if form.strict else sorted(option.members, key=lambda member: not member.required)
            self._check(form.root, option)
            step = f"{name}_{number}"
            required = sum(member.required for member in members)
            choices = [f"{name}_end" + (f" %if is_ones([0:{required}])" if required else "")]
            in_order = []
            for bit, member in enumerate(members):
                rule = f"{step}_{bit}"
                kind, value_rules = self._value(form, member.value, f"{rule}_value", spelling)
                self._merge_kind(kinds, member.key if isinstance(member.key, str) else None, kind)
                rules += [self._key(form.regexes, member, option, f"{rule}_key", spelling), value_rules]
                once = f"set_bit({bit}) %if bit_clear({bit})" if isinstance(member.key, str) else "_"
                choices.append(f"{rule}_key {rule}_value {step}::{once}")
                counts = ("?", "") if isinstance(member.key, str) else ("*", "+")
                in_order.append(f"({rule}_key {rule}_value){counts[member.required]}")
            if form.strict:
                starts.append(" ".join([*in_order, f"{name}_end"]))
                continue
            # The last choice is never taken: llguidance 1.9.1 inlines a rule with only one, and loses its parameter.
            rules.append(f"{step}::_: " + "\n  | ".join([*choices, f"{step}::_ %if lt(_, 0)"]) + "\n")
            starts.append(f"{step}::0x0")
        return Arguments(f"{name}: {' | '.join(starts)}\n{name}_end: {end}\n" + "".join(rules), kinds)

    def read(self, stream: Stream, arguments: Arguments, emit: Receiver) -> Step:
        leads = f"(?P<lead>{re.escape(self.string_lead)}|{re.escape(self.json_lead)})"
        tag = re.compile(f"{as_regex(self.key.lstrip(), '(?P<key>.*?)')}{leads}|{as_regex(self.end.lstrip())}", re.S)
        emit("{")
        separator = ""
        while (key := (match := (yield from stream.find(tag)))["key"]) is not None:
            emit(f"{separator}{literal(key)}:")
            kind = arguments.kinds.get(key) or arguments.kinds.get(None, _STRING)
            if match["lead"]:
                kind = _STRING if match["lead"] == self.string_lead else _NOT_STRING
            yield from self._read_value(stream, kind, emit)
            separator = ","
        emit("}")

    def write(self, values: JsonObject) -> str:
        def spelled(value: object) -> str:
            if isinstance(value, str):
                return self.string_lead + value
            return self.json_lead + json.dumps(value, ensure_ascii=False)

        texts = (written(self.key, key) + spelled(value) + self.value_end for key, value in values.items())
        return "".join(texts) + written(self.end)

    def _read_value(self, stream: Stream, kind: ValueKind, emit: Receiver) -> Step:
        if kind.may_be_string and kind.json_rules:
            # Only the whole text shows which it is: 3 is a number if the schema allows that number.
            text = yield from stream.take_until(self.value_end)
            matcher = TextMatcher(f"{HEADER}start: {kind.rule}\n{kind.json_rules}")
            if matcher.first_mismatch(JSON_WORDS.get(text, text).encode()) is not None:
                emit(literal(text))
                return
            stream.buffer = text + self.value_end + stream.buffer
        elif kind.may_be_string:
            yield from pass_raw_string(stream, self.value_end, emit)
            return
        if (first := (yield from stream.peek())) in "[{":
            # Read by its brackets, since a string inside may hold the closing tag.
            yield from (
                pass_notation(stream, emit) if self.python else pass_json((yield from stream.take(1)), stream, emit)
            )
        if first.isupper():
            text = yield from stream.take_until(self.value_end)
            emit(JSON_WORDS.get(text, text))
        else:
            yield from stream.pass_until(self.value_end, emit)

    @property
    def _key_end(self) -> str:
        return self.key.partition(KEY)[2][0]

    def _check(self, root: Rule, option: Members) -> None:
        free = [member for member in option.members if not isinstance(member.key, str)]
        keywords: tuple[str, ...] = ()
        if option.high is not None or option.low > sum(member.required for member in option.members):
            problem, keywords = "`minProperties` or `maxProperties`", ("minProperties", "maxProperties")
        elif len(free) > 1 or any(member.required for member in free):
            problem, keywords = "`patternProperties`", ("patternProperties",)
        elif len(option.members) > _MAX_PARAMETERS:
            problem = f"more than {_MAX_PARAMETERS} `properties`"
        elif any(self._key_end in name for name in option.names):
            problem = f"`properties` whose names hold a {self._key_end}"
        else:
            return
        raise root.place.too_complex(f"this model's call syntax cannot say {problem} at the top", *keywords)

    def _merge_kind(self, kinds: dict[str | None, ValueKind], key: str | None, kind: ValueKind) -> None:
        """Branches of an `anyOf` may share a key, and the parser cannot know which branch a call is in."""
        known = kinds.setdefault(key, kind)
        is_string, is_json = kind.may_be_string or known.may_be_string, kind.json_rules or known.json_rules
        renamed = kind.json_rules.replace(kind.rule, known.rule).replace(kind.rule.upper(), known.rule.upper())
        is_alike = known.may_be_string == kind.may_be_string and known.json_rules == renamed
        if is_string and is_json and not is_alike and not self.string_lead:
            raise InvalidRequest(f"the branches of its `anyOf` or `oneOf` disagree on whether {key!r:.100} is a string")

    def _key(self, regexes: Regexes, member: Member, option: Members, name: str, spelling: Spelling) -> str:
        """Named keys and others are lexemes that begin and end at the same places, so that the lexer can choose."""
        lead, _, end = self.key.partition(KEY)
        if isinstance(member.key, str):
            return f"{name}: {spelling.lark(lead)} {literal(member.key)} {spelling.lark(end)}\n"
        taken = regexes.alt(regexes.text(key) for key in ("", *option.names))
        plain = (text_without(regexes, self._key_end), text_without(regexes, "\n"))
        keys = print_pattern(regexes, regexes.both(member.key, *plain, regexes.negate(taken)), f"{name}_text")
        return f"{name}: {spelling.lark(lead)} {name}_text {spelling.lark(end)}\n{keys}"

    def _value(self, form: Form, value: Rule, name: str, spelling: Spelling) -> tuple[ValueKind, str]:
        """Rules for the value and the tag that closes it."""
        regexes = form.regexes
        strings: list[Regex] = []
        others: list[Option] = []
        words: list[str] = []
        for option in value.options:
            if isinstance(option, String):
                strings.append(option.language)
            elif isinstance(option, Literals):
                strings += [regexes.text(json.loads(text)) for text in option.texts if text.startswith('"')]
                words += [literal(PYTHON_WORDS[text]) for text in option.texts if text in PYTHON_WORDS]
                if texts := tuple(text for text in option.texts if not text.startswith('"')):
                    others.append(Literals(texts))
            else:
                others.append(option)

        print_rules = print_python if self.python else print_options
        json_rules = print_rules(form, value, others, f"{name}_json") if others else ""
        kind = ValueKind(bool(strings), json_rules, f"{name}_json")
        choices, rules = [], ""
        language = regexes.alt(strings)
        # Otherwise the raw text already admits their JSON.
        if others and (self.string_lead or language is not regexes.anything):
            spellings = " | ".join([kind.rule, *words])
            choices.append(f"{spelling.lark(self.json_lead)} ({spellings}) {spelling.lark(self.value_end)}")
            rules += json_rules
        if strings:
            before, raw, after = spelling.around(regexes, self.string_lead, language, self.value_end)
            choices.append(f"{before} {name}_raw {after}")
            rules += print_pattern(regexes, raw, f"{name}_raw")
        return kind, f"{name}: {' | '.join(choices)}\n{rules}"
