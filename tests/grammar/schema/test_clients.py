"""Schemas as client libraries write them. Whatever a walk ends in, the client must be able to parse."""

import datetime
import decimal
import enum
import json
import random
import uuid
from contextlib import closing
from typing import Annotated, Any, Literal

import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field, HttpUrl

from bonsaiq.grammar.schema.compile import lark_source, schema_gbnf, schema_rules
from bonsaiq.grammar.schema.engine import TextMatcher
from tests.support.schemas import PRINTERS, dumps, lark_constraint, matcher, oracle, walk


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=100)


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=40, description="In full")
    id: uuid.UUID
    born: datetime.date | None = None
    seen: datetime.datetime
    pets: list[Cat | Dog] = Field(max_length=3)
    favourite: Colour = Field(Colour.RED, description="A reference with siblings")
    friends: list["Owner"] = []


class Everything(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: set[Colour]
    counts: dict[Colour, int]
    by_id: dict[uuid.UUID, bool]
    point: tuple[int, float]
    price: decimal.Decimal = Field(max_digits=5, decimal_places=2)
    code: str = Field(pattern=r"^[A-Z]{3}-\d{2}$")
    extra: Any = None


OWNER = {"name": "Åsa", "id": str(uuid.UUID(int=5)), "born": None, "seen": "2024-05-01T10:00:00Z"}
OWNER |= {"pets": [{"kind": "dog", "weight": 3.5}], "favourite": "green", "friends": []}

ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
            r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "tags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        "link": {"type": "string", "allOf": [{"pattern": r"^https:\/\/.*"}, {"pattern": r".*\.org$"}]},
        "note": {"anyOf": [{"not": {}}, {"type": ["string", "null"]}]},
        "again": {"$ref": "#/properties/count"},
    },
    "required": ["email", "count"],
    "additionalProperties": False,
}
ZOD_VALUE = {"email": "a.b@example.org", "count": -9007199254740991, "tags": {"x": True}, "link": "https://a.org"}

CASES = {
    "pydantic": (Owner.model_json_schema(), OWNER, Owner.model_validate_json),
    "openai strict": (to_strict_json_schema(Owner), OWNER, Owner.model_validate_json),
    "pydantic's rarer types": (
        Everything.model_json_schema(),
        {"pet": {"kind": "cat", "lives": 9}, "colours": ["red", "green"], "counts": {"green": 2}, "by_id": {}}
        | {"point": [1, 2e-05], "price": "123.45", "code": "ABC-12"},
        lambda text: oracle(Everything.model_json_schema()).validate(json.loads(text)),
    ),
    "zod": (ZOD, ZOD_VALUE, lambda text: oracle(ZOD).validate(json.loads(text))),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("name", CASES)
def test_a_client_schema_takes_its_values_and_writes_only_what_the_client_parses(name, printer):
    schema, value, parse = CASES[name]
    assert matcher(schema, printer)(dumps(value, indent=2))
    rng = random.Random(name)
    with closing(PRINTERS[printer](schema)) as constraint:
        texts = list(filter(None, (walk(constraint, rng, limit=800) for _ in range(8))))
    assert len(texts) >= 4
    for text in texts:
        parse(text)


def test_a_url_with_a_length_limit():
    class Page(BaseModel):
        url: HttpUrl

    assert matcher(Page.model_json_schema())('{"url": "https://example.org/a?b=c"}')
    assert walk(lark_constraint(Page.model_json_schema()), random.Random(0))


def test_schemas_stand_inside_a_larger_grammar():
    rules = schema_rules(Cat.model_json_schema(), "cat") + schema_rules(Dog.model_json_schema(), "cat_2")
    texts = TextMatcher(lark_source('start: "<a>" cat "</a>\\n<b>" cat_2 "</b>"\n' + rules, "tools").text)
    assert texts.first_mismatch(b'<a>{"lives": 1, "kind": "cat"}</a>\n<b>{"weight": 2}</b>') is None
    assert texts.first_mismatch(b'<a>{"lives": 10') == 14
    assert texts.first_mismatch(b'<a>{"lives"') == 11


def test_printed_gbnf_reads_like_the_schema():
    assert schema_gbnf(Cat.model_json_schema()).splitlines() == [
        r'root ::= "{" ws "\"kind\"" ":" ws "\"cat\"" "," ws "\"lives\"" ":" ws lives ws "}"',
        "lives ::= [0-9]",
        r'ws ::= (" " | "\n"{1,2} [ \t]{0,40})?',
    ]
