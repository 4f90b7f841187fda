"""Lark rules for one tool's arguments, in either syntax."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema import charsets
from bonsaiq.grammar.schema.form import Form, Literals, Member, Members, Option, Rule, String
from bonsaiq.grammar.schema.lark import print_pattern, print_schema
from bonsaiq.grammar.schema.limits import Budget
from bonsaiq.grammar.schema.normalise import normalise
from bonsaiq.grammar.schema.regex import Regex, Regexes
from bonsaiq.protocol.errors import InvalidRequest

KEY_START, VALUE_END, FUNCTION_END = "<parameter=", "\n</parameter>", "</function>"

# A rule's parameter has one bit for each argument that was written.
_MAX_XML_PARAMETERS = 63


@dataclass(frozen=True)
class ValueKind:
    """How to read an argument of the XML syntax, where a string stands raw and any other value as JSON."""

    may_be_string: bool
    # Rules that match its values other than strings, starting from `rule`. Empty if there are none.
    json_rules: str
    rule: str


@dataclass(frozen=True)
class Arguments:
    # They start from the name that was asked for.
    rules: str
    # For the XML syntax, by key. None stands for keys that the schema does not name.
    kinds: Mapping[str | None, ValueKind] = field(default_factory=dict)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(regexes: Regexes, marker: str) -> Regex:
    """For a marker whose first character comes only once in it.

    Spelled without a negation: beside a large `maxLength`, llguidance would run out of work proving one empty.
    """
    first = marker[0]

    def other_than(chars: str) -> Regex:
        return regexes.chars(charsets.invert(charsets.of(chars)))

    plain = regexes.repeat(other_than(first), 0, None)
    false_starts = regexes.alt(
        regexes.seq(
            regexes.text(marker[:length]), regexes.optional(regexes.seq(other_than(first + marker[length]), plain))
        )
        for length in range(1, len(marker))
    )
    return regexes.seq(plain, regexes.repeat(false_starts, 0, None))


def json_arguments(schema: JsonObject, name: str, budget: Budget, strict: bool) -> Arguments:
    form = normalise(schema, budget, strict=strict)
    return Arguments(_print(form, form.root, [*_objects(form, schema)], name))


def xml_arguments(schema: JsonObject, name: str, budget: Budget, strict: bool) -> Arguments:
    """Parameters, each at most once and in any order unless `strict`, and then the end of the function."""
    form = normalise(schema, budget, strict=strict)
    kinds: dict[str | None, ValueKind] = {}
    starts, rules = [], []
    for number, option in enumerate(_objects(form, schema)):
        members = option.members if strict else sorted(option.members, key=lambda member: not member.required)
        _check_xml(option)
        step = f"{name}_{number}"
        required = sum(member.required for member in members)
        choices = [literal(FUNCTION_END) + (f" %if is_ones([0:{required}])" if required else "")]
        in_order = []
        for bit, member in enumerate(members):
            rule = f"{step}_{bit}"
            kind, value_rules = _xml_value(form, member.value, f"{rule}_value")
            _merge_kind(kinds, member.key if isinstance(member.key, str) else None, kind)
            rules += [_xml_key(form.regexes, member, option, f"{rule}_key"), value_rules]
            once = f"set_bit({bit}) %if bit_clear({bit})" if isinstance(member.key, str) else "_"
            choices.append(f"{rule}_key {rule}_value {step}::{once}")
            counts = ("?", "") if isinstance(member.key, str) else ("*", "+")
            in_order.append(f"({rule}_key {rule}_value){counts[member.required]}")
        if strict:
            starts.append(" ".join([*in_order, literal(FUNCTION_END)]))
            continue
        # The last choice is never taken: llguidance 1.9.1 inlines a rule that has only one, and loses its parameter.
        rules.append(f"{step}::_: " + "\n  | ".join([*choices, f"{step}::_ %if lt(_, 0)"]) + "\n")
        starts.append(f"{step}::0x0")
    return Arguments(f"{name}: {' | '.join(starts)}\n" + "".join(rules), kinds)


def _objects(form: Form, schema: JsonObject) -> list[Members]:
    """JSON Schema allows undeclared keys unless it says otherwise, but a tool wants them only if it asks for them."""
    objects = [option for option in form.root.options if isinstance(option, Members)]
    if not objects:
        raise InvalidRequest("its schema must describe an object")
    if schema.get("additionalProperties", False) is not False or schema.get("patternProperties"):
        return objects

    def declared(option: Members) -> Members:
        members = tuple(member for member in option.members if isinstance(member.key, str) or member.required)
        is_enough = len(members) >= option.low and (members or "properties" in schema)
        return replace(option, members=members) if is_enough else option

    return [declared(option) for option in objects]


def _print(form: Form, like: Rule, options: list[Option], name: str) -> str:
    return print_schema(replace(form, root=replace(like, options=options)), name)


def _check_xml(option: Members) -> None:
    free = [member for member in option.members if not isinstance(member.key, str)]
    if option.high is not None or option.low > sum(member.required for member in option.members):
        problem = "`minProperties` or `maxProperties`"
    elif len(free) > 1 or any(member.required for member in free):
        problem = "`patternProperties`"
    elif len(option.members) > _MAX_XML_PARAMETERS:
        problem = f"more than {_MAX_XML_PARAMETERS} `properties`"
    elif any(">" in name for name in option.names):
        problem = "`properties` whose names hold a >"
    else:
        return
    raise InvalidRequest(f"{problem} at the top of its schema cannot be enforced in this model's call syntax")


def _merge_kind(kinds: dict[str | None, ValueKind], key: str | None, kind: ValueKind) -> None:
    """Branches of an `anyOf` may share a key, and the parser cannot know which branch a call is in."""
    known = kinds.setdefault(key, kind)
    is_string, is_json = kind.may_be_string or known.may_be_string, kind.json_rules or known.json_rules
    is_alike = known.may_be_string == kind.may_be_string and known.json_rules == _renamed(kind, known.rule)
    if is_string and is_json and not is_alike:
        raise InvalidRequest(f"the branches of its `anyOf` or `oneOf` disagree on whether {key!r:.100} is a string")


def _renamed(kind: ValueKind, rule: str) -> str:
    return kind.json_rules.replace(kind.rule, rule).replace(kind.rule.upper(), rule.upper())


def _xml_key(regexes: Regexes, member: Member, option: Members, name: str) -> str:
    if isinstance(member.key, str):
        return f"{name}: " + literal(f"{KEY_START}{member.key}>\n") + "\n"
    taken = regexes.alt(regexes.text(key) for key in ("", *option.names))
    keys = regexes.both(member.key, text_without(regexes, ">"), text_without(regexes, "\n"), regexes.negate(taken))
    return print_pattern(regexes, regexes.seq(regexes.text(KEY_START), keys, regexes.text(">\n")), name)


def _xml_value(form: Form, value: Rule, name: str) -> tuple[ValueKind, str]:
    """Rules for the value and the tag that closes it."""
    regexes = form.regexes
    strings: list[Regex] = []
    others: list[Option] = []
    for option in value.options:
        if isinstance(option, String):
            strings.append(option.language)
        elif isinstance(option, Literals):
            strings += [regexes.text(json.loads(text)) for text in option.texts if text.startswith('"')]
            if texts := tuple(text for text in option.texts if not text.startswith('"')):
                others.append(Literals(texts))
        else:
            others.append(option)

    kind = ValueKind(bool(strings), _print(form, value, others, f"{name}_json") if others else "", f"{name}_json")
    choices, rules = [], ""
    language = regexes.alt(strings)
    if others and language is not regexes.anything:  # Otherwise the raw text already admits their JSON.
        choices.append(f"{kind.rule} " + literal(VALUE_END + "\n"))
        rules += kind.json_rules
    if strings:
        # One lexeme with its closing tag, since the lexer is greedy and would never end the text otherwise.
        raw = regexes.both(language, text_without(regexes, VALUE_END))
        choices.append(f"{name}_raw")
        rules += print_pattern(regexes, regexes.seq(raw, regexes.text(VALUE_END + "\n")), f"{name}_raw")
    return kind, f"{name}: {' | '.join(choices)}\n{rules}"
