"""The fields that constrain a reply: a grammar, a JSON Schema or a regex. Each is checked before it is queued."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from bonsaiq.api.chat.model import ServedModel
from bonsaiq.api.http.body import Fields, Integer, JsonObject
from bonsaiq.grammar.gbnf.check import check_source
from bonsaiq.grammar.gbnf.triggers import MAX_TRIGGERS
from bonsaiq.grammar.schema.compile import regex_source, schema_source
from bonsaiq.protocol.constraint import ConstraintSource, GbnfSource, Trigger
from bonsaiq.protocol.errors import InvalidRequest

_TRIGGER_KINDS = ("token", "word", "pattern", "pattern_full")
_ANY_OBJECT = {"type": "object"}


def _schema(value: Any) -> Any:
    """As in llama-server, "" is no schema and {} is any object."""
    if value == "":
        return None
    if not isinstance(value, dict):
        raise ValueError("should be a JSON Schema, as an object")
    return value or _ANY_OBJECT


Schema = Annotated[JsonObject | None, BeforeValidator(_schema)]


class NamedSchema(Fields):
    schema_: Schema = Field(None, validation_alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    def answer_schema(self) -> JsonObject | None:
        return self.json_schema.schema_ or self.schema_ or (_ANY_OBJECT if self.type == "json_object" else None)

    def is_strict(self) -> bool:
        return self.strict or self.json_schema.strict

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and not self.answer_schema():
            raise ValueError("`json_schema.schema` is required")
        if self.type == "text" and self.answer_schema():
            raise ValueError('a schema needs `type` to be "json_schema" or "json_object"')
        return self


class GrammarTrigger(Fields):
    type: Integer = Field(ge=0, lt=len(_TRIGGER_KINDS))
    value: str = ""
    token: Integer | None = None

    def trigger(self, model: ServedModel) -> Trigger:
        value: int | str | None = self.value
        if _TRIGGER_KINDS[self.type] == "token":
            value = model.tokenizer.token_id(self.value) if self.token is None else self.token
            if value is None:
                raise InvalidRequest("grammar_triggers: type 0 needs a `token` id, or a `value` that is one token")
        return Trigger.model_validate({"kind": _TRIGGER_KINDS[self.type], "value": value})


class ConstraintFields(Fields):
    grammar: str = Field("", validation_alias=AliasChoices("grammar", "grammar_string"))
    grammar_root: str = "root"
    grammar_lazy: bool = False
    grammar_triggers: list[GrammarTrigger] = Field([], max_length=MAX_TRIGGERS)
    json_schema: Schema = None
    response_format: ResponseFormat = ResponseFormat()
    regex: str = ""

    def answer_schema(self) -> JsonObject | None:
        return self.json_schema or self.response_format.answer_schema()

    def given_constraints(self) -> list[str]:
        offered = {
            "grammar": self.grammar,
            "json_schema": self.json_schema,
            "response_format": self.response_format.answer_schema(),
            "regex": self.regex,
        }
        return [name for name, value in offered.items() if value]

    def constraint(self, model: ServedModel) -> ConstraintSource | None:
        given = self.given_constraints()
        if len(given) > 1:
            raise InvalidRequest(f"{' and '.join(given)}: a reply can have only one constraint")
        if "\0" in self.grammar_root:
            raise InvalidRequest("grammar_root: a rule's name cannot hold a NUL character")
        if self.grammar_lazy and not (self.grammar and self.grammar_triggers):
            raise InvalidRequest("grammar_lazy: needs a `grammar` and at least one of `grammar_triggers`")
        if not given:
            return None

        triggers = tuple(trigger.trigger(model) for trigger in self.grammar_triggers) if self.grammar_lazy else ()
        with _naming(given[0]):
            if self.grammar:
                source = GbnfSource(text=self.grammar, root=self.grammar_root or "root", triggers=triggers)
                check_source(source, model.tokenizer)
                return source
            if self.regex:
                return regex_source(self.regex)
            return schema_source(self.answer_schema(), strict=self.response_format.is_strict())


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(str(error) if str(error).startswith(field) else f"{field}: {error}") from None
