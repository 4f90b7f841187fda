"""What a way of writing a call's arguments must do, and the plainest one: a JSON object."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from bonsaiq.api.chat.tools.patterns import Spelling, literal
from bonsaiq.api.chat.tools.stream import Receiver, Step, Stream
from bonsaiq.api.http.body import JsonObject
from bonsaiq.grammar.schema.form import Form, Members, Option, Rule
from bonsaiq.grammar.schema.lark import print_schema

# Templates print values with Python's `str`, so models meet these spellings in their histories.
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}

_OUTSIDE_STRINGS, _INSIDE_STRING = re.compile(r'[^"{}[\]]*'), re.compile(r'[^"\\]*')


@dataclass(frozen=True)
class ValueKind:
    """How to read an argument where a string stands raw and any other value as JSON."""

    may_be_string: bool
    # Rules that match its values other than strings, starting from `rule`. Empty if there are none.
    json_rules: str
    rule: str


@dataclass(frozen=True)
class Arguments:
    # Lark rules, which start from the name that was asked for.
    rules: str
    # By key, if the text alone does not show a value's type. None stands for keys that the schema does not name.
    kinds: Mapping[str | None, ValueKind] = field(default_factory=dict)


class ArgumentSyntax(Protocol):
    def compile(self, form: Form, objects: list[Members], name: str, spelling: Spelling) -> Arguments:
        """`objects` are the options of the form's root that a call may take."""

    def read(self, stream: Stream, arguments: Arguments, emit: Receiver) -> Step:
        """Turns what the grammar admitted into the text of a JSON object, as it arrives."""

    def write(self, values: JsonObject) -> str: ...


def print_options(form: Form, like: Rule, options: list[Option], name: str) -> str:
    return print_schema(replace(form, root=replace(like, options=options)), name)


def pass_raw_string(stream: Stream, end: str, emit: Receiver) -> Step:
    emit('"')
    yield from stream.pass_until(end, lambda text: emit(literal(text)[1:-1]))
    emit('"')


def pass_json(bracket: str, stream: Stream, emit: Receiver) -> Step:
    """The object or array whose opening bracket was just taken."""
    emit(bracket)
    depth = 1
    while depth:
        emit(sign := (yield from stream.pass_while(_OUTSIDE_STRINGS, emit)))
        if sign != '"':
            depth += 1 if sign in "{[" else -1
            continue
        while (yield from stream.pass_while(_INSIDE_STRING, emit)) == "\\":
            emit("\\" + (yield from stream.take(1)))
        emit('"')


class JsonArguments:
    def compile(self, form: Form, objects: list[Members], name: str, spelling: Spelling) -> Arguments:
        return Arguments(print_options(form, form.root, [*objects], name))

    def read(self, stream: Stream, arguments: Arguments, emit: Receiver) -> Step:
        yield from stream.take_until("{")
        yield from pass_json("{", stream, emit)

    def write(self, values: JsonObject) -> str:
        return json.dumps(values, ensure_ascii=False)


JSON = JsonArguments()
